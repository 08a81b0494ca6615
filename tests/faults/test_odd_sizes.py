"""Sizes that real models have, and that kernels built for the usual ones refuse."""

import pytest
from harness import error_of, on

from kernmill._conformance.cases import BF16, DECODE, MIXED, TOLERANCE, paged_attention

pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


@on("host", "emulated")
@pytest.mark.parametrize(
    ("ratio", "size", "batches"),
    [(5, 40, DECODE), (6, 100, DECODE), (16, 72, DECODE), (7, 100, MIXED)],
    ids=str,
)
def test_tuned_attention_takes_any_head_size_and_ratio(backend, ratio, size, batches):
    for args in paged_attention(BF16, ratio, 1, size, 16, batches):
        assert error_of(backend, "paged_attention", args) < TOLERANCE[BF16]
