"""`linear` on every encoding, with bf16 activations."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernmill as km
from benchmarks.cuda.timing import Row, Run
from kernmill import formats, ops
from kernmill._conformance.random_weights import random_weight

_N, _K, _SAMPLE = 28672, 8192, 64
# The encoding, what differs from the tests' form of it, and act_quant.
FORMATS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "gptq2": ("int2", {"group": 128}, None),
    "gptq3": ("int3", {"group": 128}, None),
    "awq": ("awq", {}, None),
    "act_order": ("act_order", {"group": 128}, None),
    "gptq8": ("gptq8", {"group": 128}, None),
    **{name: (name, {}, None) for name in ("q4_0", "q8_0", "q3_k", "q4_k", "q5_k", "q6_k")},
    **{name: (name, {}, None) for name in ("nvfp4", "mxfp4", "mxfp8", "block_fp8")},
    "w4a8": ("awq", {}, "int8"),
    "nvfp4_w4a4": ("nvfp4", {}, "nvfp4"),
    "int8_w8a8": ("w8", {}, "int8"),
    "int8_w8a8_azp": ("w8", {"inputs": "asymmetric"}, "int8"),
    "fp8_w8a8": ("block_fp8", {"group": None}, "fp8"),
    "group_fp8_w8a8": ("block_fp8", {}, "fp8"),  # Each row has its own scales.
    **{name: (name, {}, None) for name in ("sparse_bf16", "sparse_int8")},
    "sparse_int8_w8a8": ("sparse_int8", {}, "int8"),
    "sparse_fp8_w8a8": ("sparse_fp8", {}, "fp8"),
}


def _repeated(sample: km.Weight, n: int, device: str) -> km.Weight:
    """A weight that repeats a few rows, which is quick to make."""
    packed, times = sample.to(device), n // _SAMPLE
    buffers = [b.tile(times, *[1] * (b.ndim - 2)) if b.ndim > 2 else b for b in packed.buffers]
    return km.Weight(replace(sample._type, shape=(n, sample.shape[1])), packed.layout, buffers)


def _activations(m: int, k: int, mode: str | None, device: str) -> Tensor:
    """For FP4, which would round others by a tenth, numbers that it holds."""
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    if mode == "nvfp4":
        x = (2 * x).round().clamp(-4, 4)
        x[:, ::16] = 6
    return x


def _row(samples: dict[str, km.Weight], mode: str | None, m: int, n: int, device: str) -> Row:
    """The contenders' samples all hold the same values."""
    dense = samples["kernmill"].dequantize().to(device)
    weights = {name: _repeated(sample, n, device) for name, sample in samples.items()}
    x = _activations(m, dense.shape[1], mode, device)

    def call(weight: km.Weight) -> Run:
        return partial(ops.linear, x, copy.deepcopy(weight), act_quant=mode)

    def reference() -> Tensor:
        return (x.float() @ dense.T).repeat(1, n // _SAMPLE)

    contenders: dict[str, Callable[[], Run]] = {k: partial(call, w) for k, w in weights.items()}
    return Row(reference, contenders, weights["kernmill"].nbytes, 2 * x.numel() * n)


def _linear(name: str, m: int, n: int, k: int, device: str) -> Row:
    encoding, changes, mode = FORMATS[name]
    return _row({"kernmill": random_weight((_SAMPLE, k), encoding, **changes)}, mode, m, n, device)


def _block_fp8(m: int, n: int, k: int, device: str) -> Row:
    codes, scales = torch.randn(_SAMPLE, k).to(torch.float8_e4m3fn), torch.full((1, k // 128), 0.02)
    samples = {
        "kernmill": formats.from_fp8(codes, scales, block=(128, 128)),
        "kernmill, row-wise": formats.from_fp8(codes, torch.full((_SAMPLE, 1), 0.02)),
    }
    return _row(samples, "fp8", m, n, device)


_MAKERS: dict[str, Callable[[int, int, int, str], Row]] = {
    **{name: partial(_linear, name) for name in FORMATS},
    "block_fp8_w8a8": _block_fp8,
}
# The short rows come first, since the long ones leave the card's clock low for a while.
ROWS: dict[str, Callable[[str], Row]] = {
    **{
        f"format {name} M={m}": partial(make, m, _N, _K)
        for m in (1, 16, 1024)
        for name, make in _MAKERS.items()
    },
    **{
        f"format block_fp8_w8a8 M=4096 N={n}": partial(_block_fp8, 4096, n, 4096)
        for n in (4096, _N)
    },
}
