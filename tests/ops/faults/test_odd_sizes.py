"""Sizes that real models have, and that kernels built for the usual ones refuse."""

import pytest
import torch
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


@on("host", "emulated")
def test_top_k_of_long_rows_that_a_sample_misjudges(backend):
    logits, indices = torch.randn(7, 41_003), torch.zeros(7, 100, dtype=torch.int32)
    logits[1] = (logits[1] * 4).round()  # Ties at the bar.
    logits[2] = logits[2].sort().values
    logits[3] = 1  # Too many reach the bar.
    logits[4, 1:].unfold(0, 8, 80)[:9] += 9  # Too few do: all of these are in a GPU's sample.
    logits[5, ::1000], logits[5, 1::2] = -torch.nan, -torch.inf
    logits[6] -= 9
    bounds = {"starts": torch.ones(7).int(), "ends": torch.full((7,), 41_003).int()}
    backend("_top_k_indices", {"logits": logits, "indices": indices, **bounds})
    best = logits[:, 1:].argsort(descending=True, stable=True)[:, :100]
    assert torch.equal(indices, best.sort().values.int())
