"""x86-amx and x86-avx512: on the processor if it has them, and otherwise through SIMDe."""

import backends
import pytest
import torch

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, LONG, MIXED, fused_experts, linear, paged_attention
from kernmill._conformance.cases.common import awkward
from kernmill._conformance.random_weights import random_weight
from kernmill._conformance.runner import runner_for
from kernmill.targets import TARGETS

pytestmark = pytest.mark.targets
ROWS = (2, 17, 32, 49, 300, 0)  # A few, and then half blocks, whole ones and several tiles.


def run(op, args, target="x86-amx"):
    if isinstance(runner := runner_for(TARGETS[target]), str):
        pytest.skip(runner)
    artifact, values = backends.artifact_for(op, args, target)
    return runner.run(artifact, op, values)


def error_of(op, args, target="x86-amx"):
    expected = getattr(reference, op)(**{n: reference.exact(value) for n, value in args.items()})
    return reference.error(run(op, args, target), expected)


def forms(op, args):
    return backends.artifact_for(op, args, "x86-amx")[0].manifest.entries[op].choices[0].forms


@pytest.mark.parametrize("target", ["x86-amx", "x86-avx512"])
def test_dense_products_of_small_integers_are_exact(target):
    weight = awkward(torch.randint(-1, 2, (75, 421)).to(BF16))
    for rows in ROWS:
        x = awkward(torch.randint(-2, 3, (rows, 421)).to(BF16))
        y = run("linear", {"x": x, "weight": weight}, target)
        assert torch.equal(y.double(), x.double() @ weight.double().T), rows


@pytest.mark.parametrize(
    ("encoding", "n", "k"), [("w8", 90, 1100), ("act_order", 40, 410), ("q4_k", 90, 512)]
)
def test_integer_products_have_the_precision_of_f32(encoding, n, k):
    """Tiles of 64 and of 32 bytes, whole and partial spans, zero points and minimums."""
    weight = random_weight((n, k), encoding)
    for rows in ROWS:
        x = torch.randint(-1, 2, (rows, k)) * 127 * 2.0 ** torch.randint(-8, -4, (rows, 1))
        args = {"x": x, "weight": weight, "act_quant": "int8"}
        assert error_of("linear", args) < 2e-6, rows
    assert "matrix products for many rows" in forms("linear", args)


@pytest.mark.parametrize(("kind", "n"), [(("int4", 96, False), 90), ("sparse_fp8", 20)])
def test_weights_are_decoded_to_bf16(kind, n):
    for args in linear(BF16, n, 430, kind, bias=True, rows=ROWS):
        assert error_of("linear", args) < reference.TOLERANCE[BF16]
    assert "matrix products for many rows" in forms("linear", args)


@pytest.mark.parametrize(("kind", "mode"), [(None, None), (("int4", 64, True), "int8")])
def test_experts_gather_their_rows(kind, mode):
    limit = reference.INT8_ACTIVATIONS if mode else 2 * reference.TOLERANCE[BF16]
    for args in fused_experts(BF16, 128, 44, kind, True, (3, 30, 140, 0), act_quant=mode):
        assert error_of("fused_experts", args) < limit


@pytest.mark.parametrize("target", ["x86-amx", "x86-avx512"])
def test_prefill_with_partial_blocks_of_rows_keys_and_columns(target):
    short = [[(new, prefix + new) for prefix in (1, 33) for new in (1, 17, 33)]]
    for args in paged_attention(BF16, 4, 1, 72, 16, [*MIXED, *LONG, *short], value_size=40):
        assert error_of("paged_attention", args, target) < reference.TOLERANCE[BF16]


def test_a_nan_spoils_only_its_own_row():
    weight, x = torch.ones(75, 421, dtype=BF16), torch.ones(40, 421, dtype=BF16)
    x[33, 420] = torch.nan
    spoiled = run("linear", {"x": x, "weight": weight}).isnan().sum(1)
    assert spoiled.tolist() == [75 * (row == 33) for row in range(40)]


def test_every_thread_configures_its_own_tiles():
    km.set_num_threads(7)
    try:
        for args in linear(BF16, 75, 421, rows=(600,)):
            assert error_of("linear", args) < reference.TOLERANCE[BF16]
    finally:
        km.set_num_threads(None)
