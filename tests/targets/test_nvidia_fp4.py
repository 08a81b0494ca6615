"""The block-scaled FP4 instructions, against products of activations rounded in float64."""

import math

import backends
import numpy as np
import pytest
import torch
from ops.test_inputs import activations, rounded

from kernmill import _emulator as emulator
from kernmill import formats
from kernmill._conformance import reference
from kernmill._conformance.cases import E4M3, F16, randn
from kernmill._conformance.random_weights import random_weight

pytestmark = pytest.mark.targets


def emulated(op, args):
    artifact, values = backends.artifact_for(op, args, "cuda-sm120")
    steps = artifact.manifest.entries[op].plan.steps
    products = [step.kernel for step in steps if "mma_gem" in step.kernel]
    assert products
    assert all(b"mma_fp4<BLOCK>(" in artifact.member(f"kernmill/{name}.cc") for name in products)
    return emulator.run(artifact, op, values)


def nvfp4_with_signed_scales(n, k):
    codes, scales = torch.randint(256, (n, k // 2), dtype=torch.uint8), randn(E4M3, n, k // 16)
    return formats.from_nvfp4(codes, scales, weight_scale_2=torch.tensor(0.02))


def with_exact_scales(x):
    """Each row's peak becomes 6 * 448 times a power of two, so that f32 sees float64's ties."""
    x[:, 0] = 10.5 * x.any(1)
    return x.clamp(-10.5, 10.5) / 2 ** (torch.arange(len(x))[:, None] % 3)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4"])
def test_linear(mode):
    """K has an odd count of blocks, the last of them partial, and the GEMM splits it."""
    n, k = 40, 1072
    weight = nvfp4_with_signed_scales(n, k) if mode == "nvfp4" else random_weight((n, k), mode)
    args = {"weight": weight, "bias": randn(F16, n), "act_quant": mode}
    for rows in (1, 20, 70):
        x = with_exact_scales(activations(rows, k))
        x[5:6, 77], x[6:7, 3] = math.nan, math.inf
        result, is_finite = emulated("linear", args | {"x": x}), x.isfinite().all(1)
        assert result[~is_finite].isnan().all()
        expected = rounded(reference.exact(x[is_finite]), weight, mode) @ reference.exact(weight).T
        error = reference.error(result[is_finite], expected + args["bias"].numpy())
        assert error < reference.TOLERANCE[F16]
    assert emulated("linear", args | {"x": activations(0, k)}).shape == (0, n)


def test_experts_with_static_scales():
    """The second product's input is rounded to 16 bits first, so a few of its codes differ."""
    w13, w2 = (random_weight(s, "nvfp4", inputs="static") for s in ((3, 128, 144), (3, 144, 64)))
    first, second = reference.exact(w13), reference.exact(w2)
    for tokens in (2, 40):
        x, shares = activations(tokens, 144) / 2, torch.rand(tokens, 2)
        ids = torch.rand(tokens, 4).argsort(1)[:, :2].int() - 1
        args = {"x": x, "w13": w13, "w2": w2, "topk_weights": shares, "topk_ids": ids}
        expected = 0
        for e in range(3):
            gate, up = np.split(rounded(reference.exact(x), w13, "nvfp4", e) @ first[e].T, 2, -1)
            inner = rounded(gate / (1 + np.exp(-gate)) * up, w2, "nvfp4", e)
            expected += (shares * (ids == e)).sum(1, keepdim=True).numpy() * (inner @ second[e].T)
        result = emulated("fused_experts", args | {"act_quant": "nvfp4"})
        assert reference.error(result, expected) < 3e-2
