"""Sizes and values at which kernels tend to break, on the host. test_gpu.py has the GPU's."""

import numpy as np
import torch

from kernmill import ops
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, F32, randn


def test_attention_reaches_a_block_beyond_32_bit_offsets():
    k, v, q = (np.random.default_rng(n).random((1, 8, 128)).astype(np.float16) for n in range(3))
    cache = np.zeros((65_537, 2, 16, 8, 128), np.float16)  # 4 GiB, of which few pages are touched.
    caches, last = (cache[:, 0], cache[:, 1]), len(cache) - 1
    ops.write_kv(k, v, *caches, np.array([16 * last]))
    out = ops.paged_attention(q, *caches, np.array([[last]]), np.array([1]))
    assert np.array_equal(out, v) and not cache[0].any()


def test_more_rows_and_sequences_than_16_bits_count():
    count = 2**16 + 1
    x, gain = randn(BF16, count, 1, 8), randn(BF16, 8)
    expected = reference.rms_norm(*map(reference.exact, (x, gain)))
    assert reference.error(ops.rms_norm(x, gain), expected) < reference.TOLERANCE[BF16]
    cache, table = x[:, None], torch.arange(count).flip(0)[:, None]
    out = ops.paged_attention(x, cache, cache, table, torch.ones(count, dtype=torch.int64))
    assert torch.equal(out, x.flip(0))


def test_a_row_of_nan_gets_distinct_experts_and_spoils_no_other():
    logits = torch.tensor([[torch.nan] * 4, [0.0, 2.0, 1.0, -1.0]], dtype=F32)
    weights, ids = ops.topk_softmax(logits, 2)
    assert ids.tolist() == [[0, 1], [1, 2]]
    torch.testing.assert_close(weights[1], torch.tensor([2.0, 1.0]).softmax(0))
