"""How a GPU's GEMMs share out their tiles."""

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
    for tokens in (60, 300, 900, 1400, 2500):
        x = gpu(torch.randn(tokens, 200).bfloat16())
        ids = gpu((torch.rand(tokens, 2) ** 4 * 19).int())
        result = ops.grouped_linear(x, weight, ids)
        gpu.compiled()
        every = torch.einsum("tk,enk->ten", x.double(), weight.double())
        assert error(result, every.take_along_dim(ids.long()[..., None], 1)) < 0.005
        assert torch.equal(result, ops.grouped_linear(x, weight, ids))


def layer(x, w13, w2, shares, ids):
    gate, up = torch.einsum("tk,enk->ten", x.double(), w13.double()).chunk(2, -1)
    every = torch.einsum("tek,enk->ten", torch.nn.functional.silu(gate) * up, w2.double())
    return (every.take_along_dim(ids.long()[..., None], 1) * shares[..., None]).sum(1)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "mode"), [("int4", None), ("fp8", "fp8")])
def test_each_form_of_the_layer_follows_new_routing_in_a_graph(format, mode, gpu):
    """Without a sort, with the sorted GEMV, and with two heights of wgmma's tile."""
    shapes = (64, 768, 1024), (64, 1024, 384)
    weights = [km.quantize(torch.randn(shape) / 32, format, group=128) for shape in shapes]
    dense, weights = [gpu(weight.dequantize()) for weight in weights], list(map(gpu, weights))

    def routing(tokens):
        return gpu(torch.rand(tokens, 64).topk(4).indices.int())

    for tokens in (1, 20, 200, 900):
        x, shares = gpu(torch.randn(tokens, 1024).bfloat16()), gpu(torch.rand(tokens, 4))
        call = partial(
            ops.fused_experts, x, *weights, shares, ids := routing(tokens), act_quant=mode
        )
        call()
        gpu.compiled()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()
        ids.copy_(routing(tokens))
        graph.replay()
        assert error(result, layer(x, *dense, shares, ids)) < (0.1 if mode else 0.02)
        assert torch.equal(result, call())


@pytest.mark.targets
def test_one_token_takes_no_sort_and_still_has_its_ids_checked():
    x, w13, w2 = (torch.randn(shape).half() / 4 for shape in [(1, 64), (4, 32, 64), (4, 64, 16)])
    shares, ids = torch.rand(1, 3), torch.tensor([[2, 0, 2]], dtype=torch.int32)
    args = {"x": x, "w13": w13, "w2": w2, "topk_weights": shares, "topk_ids": ids}
    artifact, values = backends.artifact_for("fused_experts", args, "cuda-sm80")
    launched = []

    def note(source):
        launched.append(source)
        return source

    result = emulator.run(artifact, "fused_experts", values, edit=note)
    assert len(launched) == 2
    assert error(result, layer(x, w13, w2, shares, ids)) < 0.005
    ids[0, 1] = 4
    with pytest.raises(km.ArgumentError, match="topk_ids: expected -1 or the id of an expert"):
        emulator.run(artifact, "fused_experts", values)


def test_the_rows_of_w13_must_suit_the_gate():
    routing = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)
    call = partial(ops.fused_experts, torch.ones(1, 8), w2=torch.ones(2, 8, 4))
    call = partial(call, topk_weights=routing[0], topk_ids=routing[1])
    with pytest.raises(km.ArgumentError, match=r"w13: expected 4 rows.*got 8"):
        call(torch.ones(2, 8, 8), gate=None)
    with pytest.raises(km.ArgumentError, match=r"w13: expected 8 rows.*got 4"):
        call(torch.ones(2, 4, 8))
    with pytest.raises(km.ArgumentError, match="swigluoai"):
        call(torch.ones(2, 4, 8), gate=None, activation="swigluoai")
