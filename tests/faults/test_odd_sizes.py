"""Sizes that real models have, and that kernels built for the usual ones refuse."""

import pytest
import torch
from harness import error_of, on
from placing import call  # noqa: F401

from kernmill._conformance import packers, reference
from kernmill._conformance.cases import BF16, DECODE, F16, MIXED, TOLERANCE, paged_attention
from kernmill.compat import vllm

# ruff: noqa: F811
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


def test_awq_takes_a_k_that_is_no_multiple_of_128(call):
    tensors, weight = packers.awq(8, 192, 64)
    for rows in (1, 40):
        x = torch.randn(rows, 192).half()
        y = call(vllm.awq_gemm, x, tensors["qweight"], tensors["scales"], tensors["qzeros"], 8)
        assert reference.error(y, x.double() @ weight.double().T) < TOLERANCE[F16]
