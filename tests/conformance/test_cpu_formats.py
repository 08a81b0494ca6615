"""The CPU's decoders, to the precision of f32: whole strips, several pieces, and ragged edges."""

import backends
import pytest
import reference
import torch
from random_weights import random_weight

from kernmill.targets import TARGETS, host

TIERS = [name for name, target in TARGETS.items() if host.cpu_features() >= set(target.features)]
ROWS = (1, 2, 3, 4, 5, 7, 8, 11, 17, 100)

# Each way of unpacking codes and of scaling sums, at least once.
DECODERS = [
    ("int2", None, 1100),
    ("int3", "int8", 1100),
    ("q3_k", "int8", 1040),
    ("q4_k", None, 1024),
    ("q5_k", "int8", 1024),
    ("q6_k", "int8", 1024),
    ("gptq8", "int8", 1100),
    ("nvfp4", None, 1040),
    ("mxfp4", "int8", 1100),
    ("sparse_f16", None, 1100),
    ("sparse_fp8", None, 1102),
    ("sparse_int8", "int8", 1100),
]


def whole_steps(rows, k, group):
    """Activations that int8 holds exactly, with another scale in each group."""
    steps = torch.randint(-127, 128, (rows, k)).float()
    steps[:, ::group] = 127
    return steps * 2.0 ** torch.randint(-8, -4, (rows, k))[:, torch.arange(k) // group]


@pytest.mark.parametrize("backend", TIERS, indirect=True)
@pytest.mark.parametrize(("encoding", "act_quant", "k"), DECODERS)
def test_decoder(backend, encoding, act_quant, k):
    weight = random_weight((90, k), encoding)
    dense = reference.exact(weight)
    for rows in ROWS:
        x = whole_steps(rows, k, weight._type.act_group)
        y = backend("linear", {"x": x, "weight": weight, "act_quant": act_quant})
        assert reference.error(y, reference.exact(x) @ dense.T) < 2e-6, rows


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("x86-avx512")][:1])
@pytest.mark.parametrize(("encoding", "act_quant"), [("q6_k", "int8"), ("sparse_bf16", None)])
def test_the_best_tier_builds_on_any_host(target, encoding, act_quant):
    x, weight = torch.ones(1, 256).bfloat16(), random_weight((64, 256), encoding)
    args = {"x": x, "weight": weight, "act_quant": act_quant}
    artifact, _ = backends.artifact_for("linear", args, target)
    assert artifact.manifest.entries["linear"].choices[0].kernel == "vector"
