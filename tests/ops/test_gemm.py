"""The tile scheduler that a GPU's GEMMs share."""

import itertools
from functools import partial

import backends
import pytest
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill.templates import policy


def error(result, expected):
    return float((result.double() - expected).norm(dim=-1).div(expected.norm(dim=-1)).max())


def test_stream_k_leaves_no_worker_idle_and_none_more_than_a_tile():
    for k_blocks, splits, stagger in itertools.product((1, 2, 7, 64), (2, 3, 8), (0, 5, None)):
        rule = policy.StreamK.of(k_blocks, splits, stagger, grouped=False)
        for available in (1, 2, 7, 66, 132):
            for tiles in range(available):
                assert tiles <= rule.workers(tiles, available) <= min(available, tiles * k_blocks)


def test_an_experts_sums_are_never_split():
    assert policy.StreamK.of(64, 4, 0, grouped=True).workers(3, 132) == 3


@pytest.mark.targets
@pytest.mark.parametrize("target", ["cuda-sm80", "hip-gfx942"])
def test_integer_sums_are_the_same_however_stream_k_cuts_them(target):
    """Of its tiles none, some or all are cut, in two to five parts."""
    weight = km.quantize(torch.randn(300, 2560), "int8", symmetric=False)
    args = {"x": torch.randn(70, 2560).half(), "weight": weight, "act_quant": "int8"}
    artifact, values = backends.artifact_for("linear", args, target)
    whole, *cut = (emulator.run(artifact, "linear", values, sms=sms) for sms in (3, 2, 4, 5, 7, 40))
    assert error(whole, args["x"].double() @ weight.dequantize().double().T) < 0.02
    assert all(torch.equal(result, whole) for result in cut)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_stream_k_repeats_on_busy_streams_and_in_a_graph(format, gpu):
    dense = torch.randn(1160, 4096).bfloat16()
    weight = km.quantize(dense, format, group=128) if format else dense
    exact = (weight.dequantize() if format else dense).double()
    linear = partial(ops.linear, weight=gpu(weight))
    linear(gpu(torch.randn(40, 4096).bfloat16()))
    gpu.compiled()
    for rows in (17, 50, 130, 333, 700, 1100, 1900, 2100):
        x = gpu(torch.randn(rows, 4096).bfloat16())
        first, results, graph = linear(x), [], torch.cuda.CUDAGraph()
        assert error(first, x.double() @ gpu(exact).T) < 0.005
        with torch.cuda.graph(graph):
            results.append(linear(x))
        for stream in [torch.cuda.Stream() for _ in range(3)] * 10:
            with torch.cuda.stream(stream):
                torch.randint(1 << 30, (1 << 21,), device="cuda")  # Where the counters will lie.
                results.append(linear(x))
            graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(result, first) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [264, 4096])
def test_each_expert_gets_tiles_for_its_own_rows(n, gpu):
    """Some experts have no rows, and one has most. The wider GEMM has x sorted beforehand."""
    weight = gpu(torch.randn(20, n, 200).bfloat16())
    for tokens in (60, 300, 900, 2500):
        x = gpu(torch.randn(tokens, 200).bfloat16())
        ids = gpu((torch.rand(tokens, 2) ** 4 * 19).int())
        result = ops.grouped_linear(x, weight, ids)
        gpu.compiled()
        every = torch.einsum("tk,enk->ten", x.double(), weight.double())
        assert error(result, every.take_along_dim(ids.long()[..., None], 1)) < 0.005
        assert torch.equal(result, ops.grouped_linear(x, weight, ids))
