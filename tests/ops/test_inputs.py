"""What a weight asks of its activations, against products of activations rounded in float64."""

from functools import partial

import backends
import ml_dtypes
import numpy as np
import pytest
import torch

from kernmill._conformance import reference
from kernmill._conformance.random_weights import random_weight

F16 = torch.float16


def on_backends(emulated, others):
    """Emulating is slow, so it gets one scheme for each template."""
    runs = [(name, *scheme) for name in ("host", "cuda") for scheme in (*emulated, *others)]
    runs += [("emulated", *scheme) for scheme in emulated]
    marked = [pytest.param(*run, marks=[pytest.mark.gpu] * (run[0] == "cuda")) for run in runs]
    names = "backend", "encoding", "inputs", "mode"
    return pytest.mark.parametrize(names, marked, indirect=["backend"])


def nearest(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-top, top).astype(np.float32).astype(dtype).astype(np.float64)


def as_bytes(x, mode, inputs, input_scale=None, input_zero=0, **_):
    if inputs == "power_of_two":
        blocks = np.split(x, range(128, x.shape[1], 128), 1)
        scales = (2 ** np.ceil(np.log2(abs(b).max(1, keepdims=True) / 448 + 1e-30)) for b in blocks)
        pairs = zip(blocks, scales, strict=True)
        return np.hstack([as_bytes(block, mode, "static", scale) for block, scale in pairs])
    axes = None if "tensor" in inputs else 1
    low, high = x.min(axes, keepdims=True).clip(max=0), x.max(axes, keepdims=True).clip(min=0)
    scale, zero = np.maximum(high, -low) / (448 if mode == "fp8" else 127), input_zero
    if "static" in inputs:
        scale = input_scale
    elif "asymmetric" in inputs:
        scale = (high - low) / 255
        zero = np.rint(-128 - low / (scale + 1e-300))
    steps = x / (scale + np.float64(1e-300))
    if mode == "fp8":
        return nearest(steps, ml_dtypes.float8_e4m3fn) * scale
    return (np.rint(steps + zero).clip(-128, 127) - zero) * scale


def as_block_floats(x, mode, inputs, input_scale=None, **_):
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32 >> (mode == "nvfp4"))
    peaks = np.abs(blocks).max(-1, keepdims=True) + 1e-30
    if mode == "nvfp4":
        overall = input_scale if inputs else peaks.max(1, keepdims=True) / (6 * 448)
        scales = nearest(peaks / 6 / overall, ml_dtypes.float8_e4m3fn) * overall + 1e-30
    else:
        scales = 2 ** np.floor(np.log2(peaks)) / (4 if mode == "mxfp4" else 256)
    element = ml_dtypes.float8_e4m3fn if mode == "mxfp8" else ml_dtypes.float4_e2m1fn
    return (nearest(blocks / scales, element) * scales).reshape(len(x), -1)[:, : x.shape[1]]


def rounded(x, weight, mode, expert=0):
    if mode is None:
        return x
    own = {name: array[expert] for name, array in weight._extras().items()}
    return (as_bytes if mode in ("int8", "fp8") else as_block_floats)(
        x, mode, weight._type.inputs, **own
    )


def activations(rows, k):
    """Lopsided, of many sizes, beyond any static range in places, and with a row of zeros."""
    x = (torch.randn(rows, k) + 1) * torch.rand(rows, 1).add(0.2) * 1.5
    x[1:2] = 0
    return x.half()


@on_backends(
    emulated=[("w8", "tensor_asymmetric", "int8"), ("nvfp4", None, "nvfp4")],
    others=[
        ("w8", "static", "int8"),
        ("w8", "asymmetric", "int8"),
        ("awq", "static_asymmetric", "int8"),
        ("awq", "token", "int8"),
        ("block_fp8", "static", "fp8"),
        ("block_fp8", "power_of_two", "fp8"),
        ("sparse_fp8", "tensor", "fp8"),
        ("mxfp4", None, "mxfp4"),
        ("mxfp8", None, "mxfp8"),
    ],
)
def test_linear(backend, encoding, inputs, mode):
    weight = random_weight((40, 200), encoding, inputs=inputs)
    values, bias = reference.exact(weight), torch.randn(40).half()
    for rows in (1, 70):
        args = {"x": activations(rows, 200), "weight": weight, "bias": bias, "act_quant": mode}
        expected = rounded(reference.exact(args["x"]), weight, mode) @ values.T + bias.numpy()
        assert reference.error(backend("linear", args), expected) < reference.TOLERANCE[F16]
    assert backend("linear", args | {"x": activations(0, 200)}).shape == (0, 40)


@on_backends(
    emulated=[("w8", "static_asymmetric", "int8"), ("block_fp8", "power_of_two", "fp8")],
    others=[
        ("act_order", None, None),
        ("w8", "tensor_asymmetric", "int8"),
        ("nvfp4", "static", "nvfp4"),
        ("q6_k", None, None),
        ("sparse_f16", None, None),
    ],
)
def test_experts_each_have_their_own(backend, encoding, inputs, mode):
    """On a GPU the intermediates have 16 bits. At a tie, one of their codes may still differ."""
    stored = (lambda x: x) if backend is backends.host else partial(nearest, dtype=np.float16)
    shapes = (3, 128, 256), (3, 256, 64)
    w13, w2 = (random_weight(shape, encoding, inputs=inputs) for shape in shapes)
    first, second = reference.exact(w13), reference.exact(w2)
    for tokens in (2, 90):
        x, shares = activations(tokens, 256) / 2, torch.rand(tokens, 2)
        ids = torch.rand(tokens, 4).argsort(1)[:, :2].int() - 1
        args = {"x": x, "w13": w13, "w2": w2, "topk_weights": shares, "topk_ids": ids}
        result = backend("fused_experts", args | {"act_quant": mode})

        chosen = np.stack([(shares * (ids == e)).sum(1, keepdim=True) for e in range(3)])
        inner = np.stack([rounded(reference.exact(x), w13, mode, e) @ first[e].T for e in range(3)])
        gate, up = np.split(stored(inner), 2, -1)
        inner = stored(gate / (1 + np.exp(-gate)) * up) * (chosen > 0)
        rows = inner.reshape(-1, 64)  # A scale for the whole tensor spans all experts.
        inner = [rounded(rows, w2, mode, e).reshape(inner.shape)[e] for e in range(3)]
        expected = (chosen * (np.stack(inner) @ second.swapaxes(1, 2))).sum(0)
        limit = {None: 2 * reference.TOLERANCE[F16], "int8": 1e-2, "fp8": 1e-2, "nvfp4": 3e-2}[mode]
        assert reference.error(result, expected) < limit
