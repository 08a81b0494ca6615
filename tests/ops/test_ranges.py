"""Values at the edges of what a format holds, which random cases never reach."""

import math

import pytest
import torch

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, DECODE, E4M3, F16, MIXED, paged_attention, randn

pytestmark = [
    pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning"),
    pytest.mark.parametrize(
        "backend", ["host", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
    ),
]


def error(op, args, result):
    exact = {name: reference.exact(value) for name, value in args.items()}
    return reference.error(result, getattr(reference, op)(**exact))


def test_a_cache_write_rounds_every_bf16_to_the_nearest_fp8(backend):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16).view(256, 1, 256)
    k_cache, v_cache = torch.zeros(2, 1, 256, 1, 256).to(E4M3)
    args = {"k": every, "v": every, "k_cache": k_cache, "v_cache": v_cache, "v_scale": 4.0}
    backend("write_kv", args | {"slots": torch.arange(256)})
    for cache, scale in ((k_cache, 1), (v_cache, 4)):
        expected = (every.float() / scale).clamp(-448, 448).to(E4M3).float()
        torch.testing.assert_close(cache[0].float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_a_long_sum_of_bytes_is_kept_whole(backend, kind):
    """The activations are exact in their format, and all products have one sign."""
    top, dtype = (448, E4M3) if kind == "fp8" else (127, torch.int8)
    weight = km.quantize(torch.rand(8, 16384) / 2 + 0.5, kind)
    for rows in (1, 33):
        x = (torch.rand(rows, 16384) * top).to(dtype).to(F16)
        x[:, 0] = top
        args = {"x": x / 1024, "weight": weight, "act_quant": kind}
        assert error("linear", args, backend("linear", args)) < 5e-4


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_nan_spoils_its_own_row_and_no_other(backend, mode):
    weight = km.quantize(randn(F16, 24, 128), "int8")
    for rows in (3, 40):
        x = randn(F16, rows, 128)
        x[1, 5], x[2] = math.nan, 0
        result = backend("linear", {"x": x, "weight": weight, "act_quant": mode})
        assert result.isnan().sum(1).tolist() == [0, 24, *[0] * (rows - 2)]
        assert not result[2].any()


def test_scales_may_be_too_small_for_f16(backend):
    weight = km.quantize(torch.randn(24, 256) * 1e-7, "int4", group=64)
    for rows in (2, 40):
        args = {"x": randn(F16, rows, 256, scale=5000), "weight": weight}
        assert error("linear", args, backend("linear", args)) < reference.TOLERANCE[F16]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_queries_may_be_out_of_f16s_range_with_an_fp8_cache(backend, size):
    args = next(paged_attention(BF16, 4, 2, 64, 16, DECODE[2:], k_scale=0.5, scale=0.2 / size))
    args["q"] *= size
    result = backend("paged_attention", args)
    assert error("paged_attention", args, result) < reference.TOLERANCE[BF16]


def test_a_scale_may_be_negative(backend):
    args = next(paged_attention(BF16, 4, 1, 128, 16, MIXED[1:], scale=-0.2))
    result = backend("paged_attention", args)
    assert error("paged_attention", args, result) < reference.TOLERANCE[BF16]


def test_one_long_sequence_among_many_short_ones(backend):
    args = next(paged_attention(F16, 2, 1, 32, 64, [[3, 0, *[1] * 130, 1500, 200]]))
    result = backend("paged_attention", args)
    assert error("paged_attention", args, result) < reference.TOLERANCE[F16]
