"""Plain torch ops that run on microkernels of their own: products, attention, sorts and scans."""

import math
from functools import partial

import pytest
import torch
from selection import EVERYWHERE, selected, steps
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

import kernmill as km

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
sdpa = functional.scaled_dot_product_attention


def integers(*shape, dtype=F32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize(
    ("function", "on_cpu", "on_gpu"),
    [
        (lambda x, w: torch.addmm(w[0], x, w), ["matmul"], ["transpose", "linear"]),
        (lambda x, w: torch.addmm(w[0], x, w.T).relu(), ["fused_linear"], ["fused_linear"]),
        (lambda x, w: torch.einsum("tk,nk->tn", x, w), ["linear"], ["linear"]),
        (lambda x, w: x @ x.T, ["matmul"], ["matmul"]),
        (
            lambda x, w: x.view(-1, 4, 16).transpose(0, 1).bmm(w.view(4, 64, 16).mT),
            ["matmul"],
            ["batched_linear"],
        ),
    ],
)
def test_products_copy_nothing_that_a_kernel_can_read(function, on_cpu, on_gpu):
    values = integers(5, 64, dtype=BF16), integers(64, 64, dtype=BF16)
    assert steps(selected(function, *values)) == on_cpu
    assert steps(selected(function, *values, target="cuda-sm90")) == on_gpu
    assert torch.equal(km.jit(function)(*values), function(*values))


def products(x, w, bias):
    batches = x.unflatten(1, (3, -1)).transpose(0, 1)
    return torch.addmm(bias, x, w), (batches @ batches.mT).mT @ batches


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_products_of_every_size_are_exact(run, dtype, request):
    is_emulated = request.node.get_closest_marker("targets")
    k, n, counts = (39, 70, (2, 70)) if is_emulated else (213, 4200, (2, 1, 4, 5, 270))
    w, bias = integers(k, n, dtype=dtype), integers(n, dtype=dtype)
    calls = [(integers(m, k, dtype=dtype).sign(), w, bias) for m in counts]
    for (x, *_), (biased, chained) in zip(calls, run(products, calls), strict=True):
        batches = x.float().unflatten(1, (3, -1)).transpose(0, 1)
        squares = (batches @ batches.mT).to(dtype).float()
        assert torch.equal(biased, (x.float() @ w.float() + bias).to(dtype))
        assert torch.equal(chained, (squares @ batches).to(dtype))


def test_what_stays_slow_warns():
    with pytest.warns(km.SlowPathWarning, match="convolution"):
        km.jit(lambda x, w: functional.conv1d(x, w))(torch.ones(1, 2, 9), torch.ones(3, 2, 4))
    with pytest.warns(km.SlowPathWarning, match="only floats"):
        km.jit(lambda x: x @ x)(torch.ones(8, 8, dtype=torch.int32))
    gpt2 = selected(
        lambda x, w: x @ w,
        integers(5, 64, dtype=F16),
        integers(64, 32, dtype=F16),
        target="cuda-sm90",
    )
    assert [choice.call for choice in gpt2.choices if choice.slow] == [
        "a product's operand f16[1, 64, 32]"
    ]


def attention(q, k, v, mask):
    """Each comes as [tokens, batch, heads, size], and there are three more queries than keys."""
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    q, mask = torch.cat([q, q[:, :, :1].expand(-1, -1, 3, -1)], 2), mask[..., 0].T[:, None, None]
    return (
        sdpa(q, k, v, is_causal=True, enable_gqa=True),
        sdpa(q[:, :, :1], k, v, mask > -1, scale=0.3, enable_gqa=True),
        sdpa(q[:1], k[:1], v[:1], mask[-1:], enable_gqa=True),
    )


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
def test_sdpa_with_groups_masks_and_batches(run, request):
    def arguments(tokens):
        mask = torch.randn(tokens, 2, 1).masked_fill(torch.rand(tokens, 2, 1) < 0.2, -math.inf)
        mask[:, 1] = torch.finfo(BF16).min if tokens == 5 else mask[:, 1]  # As padding is written.
        return [x.to(BF16) for x in (*(torch.randn(tokens, 2, h, 64) for h in (4, 2, 2)), mask)]

    calls = [arguments(tokens) for tokens in (70, 5, 2)]
    assert steps(selected(attention, *calls[0])).count("_attention") == 3
    # For a GPU, torch 2.11 cannot export these calls with a dynamic length.
    options = {"static": True} if request.node.get_closest_marker("gpu") else {}
    for values, actual in zip(calls, run(attention, calls, **options), strict=True):
        expected = attention(*(value.float() for value in values))
        assert_close([each.float() for each in actual], [*expected], rtol=2e-2, atol=2e-2)


def padded(k, q, mask):
    q, k, mask = q[None, None], k[None, None], mask.T
    return sdpa(q[:, :, :1], k, k, mask[:1]), sdpa(q, k, k, mask, is_causal=True)


# On CUDA, torch itself refuses a mask beside `is_causal`.
@pytest.mark.parametrize("run", EVERYWHERE[:-1], indirect=True)
def test_sdpa_of_rows_that_are_all_padding(run):
    lowest, calls = torch.finfo(F32).min, []
    for most, others in ((-1e9, -1e9), (lowest, lowest), (lowest, -1e38), (lowest, 0.0)):
        mask = torch.full([330, 4], most)
        mask[2::7] = others
        calls.append((torch.randn(330, 32), torch.randn(4, 32), mask))
    for values, actual in zip(calls, run(padded, calls), strict=True):
        assert_close([*actual], [*padded(*values)])


@pytest.mark.parametrize(
    "shapes",
    [[(3, 9, 16)] * 3, [(9, 16), (5, 16), (5, 24)], [(2, 3, 4, 1, 8), (3, 1, 7, 8), (1, 1, 7, 8)]],
)
def test_sdpa_of_any_rank_is_one_kernel(shapes):
    values = [torch.randn(shape) for shape in shapes]
    assert_close(km.jit(lambda q, k, v: sdpa(q, k, v))(*values), sdpa(*values))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "route", [km.jit, partial(torch.compile, backend="kernmill", fullgraph=True)]
)
def test_flex_attention_keeps_its_hooks_and_its_blocks(route):
    document, bias = torch.arange(45) // 11, torch.randn(4, 90)
    packed = flex.create_block_mask(
        lambda b, h, i, j: document[i] == document[j], None, None, 45, 40, "cpu", 16
    )
    diagonal = flex.BlockMask.from_kv_blocks(
        torch.ones(1, 1, 3).int(),
        torch.arange(3).int().view(1, 1, 3, 1).expand(1, 1, 3, 3),
        BLOCK_SIZE=16,
        seq_lengths=(45, 40),
    )

    def biased(q, k, v):
        options = {"enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
        out, aux = flex.flex_attention(
            q, k, v, lambda s, b, h, i, j: s + bias[h, i - j], packed, **options
        )
        return out, aux.lse

    def function(q, k, v):
        return *biased(q, k, v), flex.flex_attention(q, k, v, block_mask=diagonal, enable_gqa=True)

    q, (k, v) = torch.randn(2, 4, 45, 16), torch.randn(2, 2, 2, 40, 16)
    in_block = torch.arange(45)[:, None] // 16 == torch.arange(40) // 16
    with torch.no_grad():
        assert_close(
            route(function)(q, k, v), (*biased(q, k, v), sdpa(q, k, v, in_block, enable_gqa=True))
        )


def ordered(x):
    values, indices = x.sort(stable=True, descending=True)
    return values, indices, x.topk(5).values, x.cumsum(1), x[:, :99].long().argsort(stable=True)


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
def test_rows_are_sorted_and_scanned(run, request):
    length = 4200 if request.node.get_closest_marker("targets") else 40_000
    x = torch.randint(-99, 99, (2, length)).float()
    x[1, 4000], x[0, 7] = 1000, -0.0
    assert_close(*run(ordered, [(x,)]), ordered(x), rtol=0, atol=0)


def test_the_top_of_a_rising_row():
    x = torch.arange(5000.0).repeat_interleave(2)
    values, indices = km.jit(lambda x: (*x.topk(300),))(x)
    assert torch.equal(values, x.topk(300).values)
    assert torch.equal(indices, x.argsort(stable=True, descending=True)[:300])
