"""The GPU's tuned products, for each way of decoding and at counts of rows that take every form."""

import warnings

import backends
import pytest
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import formats
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, E4M3, F16, randn
from kernmill._conformance.random_weights import random_weight
from kernmill.runtime.program import Program

# Each has partial tiles, and all but the K-quants' a partial step or group.
PRODUCTS = [
    (BF16, 448, "int2", {}, None),
    (BF16, 200, "int2_fine", {}, None),
    (F16, 200, "int3", {}, None),
    (BF16, 330, "awq", {}, None),
    (F16, 200, "awq", {"group": 16, "scale": "f32"}, None),
    (BF16, 400, "gptq8", {"group": 48}, None),
    (F16, 330, "block_fp8", {}, None),
    (BF16, 208, "nvfp4", {}, None),
    (F16, 224, "mxfp4", {}, None),
    (F16, 224, "iq4_nl", {}, None),
    (BF16, 330, "nf4", {}, None),
    (BF16, 512, "q3_k", {}, None),
    (BF16, 512, "q4_k", {}, None),
    (F16, 768, "q5_k", {}, None),
    (BF16, 512, "q6_k", {}, "int8"),
    (BF16, 330, "block_fp8", {}, "fp8"),
    (F16, 330, "w8", {"inputs": "asymmetric"}, "int8"),
    (BF16, 200, "awq", {"inputs": "static_asymmetric"}, "int8"),
    (BF16, 200, "sparse_bf16", {}, None),
    (F16, 330, "sparse_int8", {}, None),
    (BF16, 330, "sparse_int8", {}, "int8"),
    (F16, 200, "sparse_fp8", {}, "fp8"),
]
EXPERTS = [
    (BF16, "q4_k", None),
    (BF16, "iq4_nl", None),
    (F16, "nf4", None),
    (BF16, "block_fp8", "fp8"),
    (F16, "sparse_fp8", "fp8"),
]


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.targets),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def where(request):
    is_precompiling = request.param == "cuda" and request.config.getoption("precompile")
    return "precompiled" if is_precompiling else request.param


def name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else str(value)


def run(where, op, args, kernel):
    if where == "cuda":
        args = {key: backends.move(value, "cuda") for key, value in args.items()}
    artifact, values = backends.artifact_for(op, args, "cuda-sm90", kernel)
    if where == "emulated":
        return emulator.run(artifact, op, values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.SlowPathWarning)
        return Program(artifact, "cuda").check(op, values)(values).cpu()


def check(where, op, args, factor=1):
    """Rounded activations are compared with those of the portable kernel, which rounds alike."""
    if where == "precompiled":
        for kernel in ("mma", "wgmma", *["plain"] * bool(args["act_quant"])):
            backends.artifact_for(op, args, "cuda-sm90", kernel)
        pytest.skip("only precompiled")
    if args["act_quant"]:
        expected = reference.exact(run(where, op, args, "plain"))
    else:
        expected = getattr(reference, op)(**{n: reference.exact(v) for n, v in args.items()})
    for kernel in ("mma", "wgmma") if where == "cuda" else ("mma",):
        error = reference.error(run(where, op, args, kernel), expected)
        assert error < factor * reference.TOLERANCE[args["x"].dtype], (kernel, len(args["x"]))


@pytest.mark.parametrize(("dtype", "k", "encoding", "changes", "mode"), PRODUCTS, ids=name)
def test_linear(where, dtype, k, encoding, changes, mode):
    n, counts = (40, (1, 13, 35)) if where == "emulated" else (150, (1, 13, 30, 100, 300, 2100))
    args = {"weight": random_weight((n, k), encoding, **changes), "bias": randn(dtype, n)}
    for rows in counts:
        check(where, "linear", args | {"x": randn(dtype, rows, k), "act_quant": mode})


def test_fp8_in_blocks_that_share_a_scale(where):
    """K is long enough to be split among blocks."""
    n, k, counts = (40, 300, (13,)) if where == "emulated" else (300, 4200, (30, 100, 300, 2100))
    codes, scales = randn(E4M3, n, k), torch.rand(-(-n // 128), -(-k // 128)) * k**-0.5
    args = {"weight": formats.from_fp8(codes, scales, block=(128, 128)), "bias": randn(BF16, n)}
    for rows in counts:
        check(where, "linear", args | {"x": randn(BF16, rows, k), "act_quant": "fp8"})


@pytest.mark.parametrize(("dtype", "encoding", "mode"), EXPERTS, ids=name)
def test_experts(where, dtype, encoding, mode):
    weights = {"w13": random_weight((3, 512, 256), encoding)}
    weights["w2"] = random_weight((3, 256, 256), encoding)
    for tokens in (2, 19, 50, 301) if where == "cuda" else (2,):
        shares, ids = torch.rand(tokens, 3).topk(2)
        routing = {"topk_weights": shares, "topk_ids": ids.int(), "act_quant": mode}
        # The second product's codes may differ by a step.
        check(where, "fused_experts", {"x": randn(dtype, tokens, 256)} | weights | routing, 5)
