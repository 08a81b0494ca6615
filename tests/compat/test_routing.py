"""The engines' routers and sorts, against transformers' routers."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import kernmill as km
from kernmill import ops
from kernmill.compat import sglang, vllm


def ints(*shape):
    return torch.full(shape, -7, dtype=torch.int32)


def routed(router, logits, k, **settings):
    """By a router whose projection is the identity."""
    experts = logits.shape[1]
    sizes = {"top_k": k, "num_experts": experts, "hidden_dim": experts}
    settings = {"num_group": 1, "topk_group": 1, "routed_scaling_factor": 1} | settings
    return router.forward(SimpleNamespace(weight=torch.eye(experts), **sizes, **settings), logits)[
        1:
    ]


def assert_same_choice(actual, expected):
    def by_expert(weights, ids):
        return weights.gather(1, ids.long().argsort(1)), ids.long().sort(1).values

    assert_close(by_expert(*actual), by_expert(*expected))


def route(call, adapter, logits, k, *rest, dtype=torch.int32):
    tokens = len(logits)
    weights, ids, places = torch.zeros(tokens, k), ints(tokens, k).to(dtype), ints(tokens, k)
    call(adapter, weights, ids, places, logits, *rest)
    assert torch.equal(places, torch.arange(k * tokens).view(k, tokens).T)
    return weights, ids


def test_softmax_routers_are_mixtrals(call):
    logits = torch.randn(9, 8)[:, :4]
    expected = routed(MixtralTopKRouter, logits, 2)
    for dtype in torch.int32, torch.uint32:
        weights, ids = route(call, vllm.topk_softmax, logits, 2, True, dtype=dtype)
        assert_close((weights, ids.long()), expected)
    assert_same_choice(call(sglang.topk_softmax_cpu, logits, logits, 2, True), expected)


def test_sigmoid_routers_are_deepseeks(call):
    logits, bias = torch.randn(9, 256), torch.randn(256) / 4
    settings = {"e_score_correction_bias": bias, "norm_topk_prob": True}
    expected = routed(DeepseekV3TopkRouter, logits, 8, **settings)
    assert_same_choice(route(call, vllm.topk_sigmoid, logits, 8, True, bias), expected)
    weights, ids = routed(DeepseekV3TopkRouter, logits, 8, num_group=8, topk_group=4, **settings)
    for scores, function in (logits, 1), (logits.sigmoid(), 0):
        actual = call(vllm.grouped_topk, scores, 8, 4, 8, True, 2.5, bias, function)
        assert_same_choice(actual, (2.5 * weights, ids))
    actual = call(sglang.biased_grouped_topk_cpu, logits, logits, bias, 8, True, 8, 4, 0, 2.5, None)
    assert_same_choice(actual, (weights, ids))
    actual = call(sglang.topk_sigmoid_cpu, logits, logits, 1, False)
    assert_same_choice(actual, logits.sigmoid().max(1, keepdim=True))


def test_groups_rank_by_their_best_as_in_deepseek_v2(call):
    logits, settings = torch.randn(9, 32), {"num_group": 8, "topk_group": 3}
    expected = routed(
        DeepseekV2TopkRouter, logits, 6, topk_method="group_limited_greedy", **settings
    )
    actual = call(sglang.grouped_topk_cpu, logits, logits, 6, False, 8, 3, 0, None, None)
    assert_same_choice(actual, expected)
    with pytest.raises(km.UnsupportedError, match="routed_scaling_factor"):
        sglang.grouped_topk_cpu(logits, logits, 6, False, 8, 3, 0, 2.5, None)


def test_ties_go_to_the_lower_id_and_rows_of_nan_get_distinct_ones(call):
    logits = torch.tensor([[torch.nan] * 4, [1, 3, 3, 3], [torch.nan, 0, torch.nan, torch.nan]])
    weights, ids = route(call, vllm.topk_softmax, logits, 2, True)
    assert ids.tolist() == [[0, 1], [1, 2], [1, 0]] and weights[1].tolist() == [0.5, 0.5]
    logits = torch.tensor([[torch.nan], [1.0], [-torch.inf]]).repeat(1, 256)
    weights, ids = call(vllm.grouped_topk, logits, 8, 4, 8, True, 1.0, torch.zeros(256), 1)
    assert ids.tolist() == [[*range(8)]] * 3
    assert_close(weights[1:], torch.tensor([[0.125], [0]]).expand(2, 8))


@pytest.mark.parametrize(
    ("ids", "rows", "experts", "total"),
    [
        ([[1, 0], [1, 2]], [1, 4, 0, 2, 3, 4, 4], [0, 1, 2, 0], 6),
        ([[0, -1], [-1, -1]], [0, 4, 4, 4, 4, 4, 4], [0, 0, 0, 0], 2),
        ([[3, 2], [2, 2]], [1, 2, 3, 4, 4, 4, 4], [2, 2, 0, 0], 4),
    ],
)
def test_moe_align_block_size(call, ids, rows, experts, total):
    results, ids = (ints(7), ints(4), ints(1)), torch.tensor(ids, dtype=torch.int32)
    call(vllm.moe_align_block_size, ids, 3, 2, *results, None)
    assert [result.tolist() for result in results] == [rows, experts, [total]]
    with pytest.raises(km.Error, match="expected room for every block"):
        call(vllm.moe_align_block_size, ids, 3, 2, ints(total - 1), *results[1:], None)


def test_get_cutlass_moe_mm_data(call):
    ids = torch.tensor([[2, 0], [-1, 2]], dtype=torch.int32)
    results, scales = (ints(4), ints(3, 3), ints(3, 3), ints(4), ints(4)), ints(4)
    call(vllm.get_cutlass_moe_mm_data, ids, *results, 3, 5, 7, scales)
    assert [result.tolist() for result in (*results, scales)] == [
        [0, 1, 1, 3],
        [[1, 10, 7], [0, 10, 7], [2, 10, 7]],
        [[1, 7, 5], [0, 7, 5], [2, 7, 5]],
        [0, 0, 1, -7],
        [1, 0, 3, 2],
        [0, 128, 128, 256],
    ]


def test_moe_sum(call):
    x, out = torch.randn(5, 3, 1096).bfloat16(), torch.zeros(5, 1096).bfloat16()
    call(vllm.moe_sum, x, out)
    assert_close(out, x.float().sum(1).bfloat16())


@pytest.mark.parametrize(
    "options",
    [{"scoring": "tanh"}, {"groups": 3}, {"top_groups": 2}, {"group_k": 3}, {"k": 3, "groups": 4}],
)
def test_bad_options_are_named(options):
    with pytest.raises(km.ArgumentError, match=f"select_experts: {next(iter(options))}: expected"):
        ops.select_experts(torch.ones(1, 8), **{"k": 1} | options)


def test_where_sigmoids_round_to_one_each_router_ranks_as_its_engine_does(call):
    logits = torch.zeros(2, 16)
    logits[0, 2], logits[0, 9], logits[1] = 18, 30, torch.arange(16) - 200
    weights, ids = call(sglang.topk_sigmoid_cpu, logits, logits, 1, False)
    assert ids.tolist() == [[9], [15]] and weights[0] == 1
    assert route(call, vllm.topk_sigmoid, logits[:1], 1, False)[1].item() == 2
