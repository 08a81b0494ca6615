"""What only the CPU kernels have: tiles and pieces with edges, integer limits, and many threads."""

import pytest
import torch
from backends import TIERS
from torch.testing import assert_close

import kernmill as km
from kernmill._conformance import cases, reference
from kernmill._conformance.cases import BF16, F16, F32

pytestmark = pytest.mark.parametrize("backend", TIERS, indirect=True)


def error_of(backend, op, args):
    expected = getattr(reference, op)(**{n: reference.exact(value) for n, value in args.items()})
    return reference.error(backend(op, args), expected)


@pytest.mark.parametrize(("bits", "k"), [(4, 2048), (7, 2048), (8, 2048), (8, 65536), (8, 140032)])
def test_integer_sums_are_exact_at_the_limits(backend, bits, k):
    """Every product is as large as it can be, and those of a row all have one sign."""
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    dense = torch.tensor([low, high] * 8, dtype=F32)[:, None].repeat(1, k)
    dense[:, 0] = low
    weight = km.quantize(dense, "int4" if bits == 4 else "int8", reduce_range=bits == 7)
    x = torch.tensor([127.0, -127.0] * 4)[:, None].repeat(1, k)
    assert torch.equal(weight.dequantize(), dense)
    y = backend("linear", {"x": x, "weight": weight, "act_quant": "int8"})
    assert reference.error(y, x.double() @ dense.double().T) < 1e-7

    x[0, 5], x[1, 2000] = torch.nan, torch.inf
    y = backend("linear", {"x": x, "weight": weight, "act_quant": "int8"})
    assert not y[:2].isfinite().any() and y[2:].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "k", "kind", "act_quant"),
    [(BF16, 1120, None, None), (F32, 2300, ("int4", 2048, False), "int8")],
)
def test_every_count_of_rows_in_a_tile(backend, dtype, k, kind, act_quant):
    limit = reference.INT8_ACTIVATIONS if act_quant else reference.TOLERANCE[dtype]
    for args in cases.linear(dtype, 90, k, kind, rows=(*range(1, 20), 401), act_quant=act_quant):
        assert error_of(backend, "linear", args) < limit


def test_fp8_codes_are_read_and_written_as_torch_does(backend):
    """Every f16 number goes into a cache, and every code comes out of one."""
    k = torch.arange(-(2**15), 2**15).short().view(F16).view(256, 1, 256)
    k_cache, v_cache = torch.zeros(2, 256, 1, 1, 256).to(cases.E4M3)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    backend("write_kv", {"k": k, "v": k, "slots": torch.arange(256), **caches})
    expected = k.float().clamp(-448, 448).to(cases.E4M3).float()
    assert_close(v_cache[:, 0].float(), expected, rtol=0, atol=0, equal_nan=True)

    k_cache.view(torch.uint8).zero_()
    v_cache.view(torch.uint8)[0] = torch.arange(256)
    one_key = {"block_table": torch.zeros(1, 1).int(), "seq_lens": torch.ones(1).int()}
    out = backend("paged_attention", {"q": torch.ones(1, 1, 256), **caches, **one_key})
    assert_close(out, v_cache[0].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("batches", [([5000], [3, 900]), ([(200, 450), (7, 90)],)])
def test_attention_splits_for_many_threads(backend, batches):
    km.set_num_threads(64)
    try:
        for args in cases.paged_attention(F16, 11, 1, 80, 16, batches):
            assert error_of(backend, "paged_attention", args) < reference.TOLERANCE[F16]
    finally:
        km.set_num_threads(None)


@pytest.mark.parametrize("head_major", [False, True])
def test_few_queries_of_a_mixed_batch_take_all_heads_at_once(backend, head_major):
    """With one thread, each of these batches has enough units for that."""
    decode, among_others = [(1, 1100)], [(1, 300), (40, 45), (1, 1), (0, 9), (2, 70), (8, 37)]
    km.set_num_threads(1)
    try:
        for args in cases.paged_attention(F16, 12, 4, 80, 16, (decode, among_others)):
            for name in ("k_cache", "v_cache") * head_major:
                args[name] = args[name].transpose(1, 2).contiguous().transpose(1, 2)
            assert error_of(backend, "paged_attention", args) < reference.TOLERANCE[F16]
    finally:
        km.set_num_threads(None)
