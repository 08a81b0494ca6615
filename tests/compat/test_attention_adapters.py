"""The engines' attention, against torch's in float64 on gathered keys with an explicit mask."""

import itertools
import math

import pytest
import torch
from tensors import ints
from torch.nn.functional import scaled_dot_product_attention

import kernmill as km
from kernmill._conformance import cases, reference
from kernmill._conformance.cases import BF16, F16, randn
from kernmill.compat import sglang, vllm

pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")
ONE = torch.tensor(1.0)


def attend(q, k, v, bias=0.0, scale=None, softcap=None):
    """Each is [tokens, heads, size]. `bias` broadcasts to [heads, queries, keys]."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    logits = q @ k.mT * (scale or q.shape[2] ** -0.5)
    bias = bias + (softcap * torch.tanh(logits / softcap) - logits if softcap else 0 * logits)
    return scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(0, 1)


def hide(is_hidden):
    return torch.where(is_hidden, -math.inf, 0.0)


def assert_close(actual, rows):
    assert reference.error(actual, torch.cat(rows)) < reference.TOLERANCE[actual.dtype]


def paged(lengths, block_size=16):
    """A table whose unused entries are far out of range, and each sequence's slots."""
    pages = max(-(-length // block_size) for length in lengths)
    table = torch.randperm(len(lengths) * pages).view(-1, pages).int()
    slots = (table[..., None] * block_size + torch.arange(block_size)).flatten(1)
    table[torch.arange(pages) * block_size >= torch.tensor(lengths)[:, None]] = 2**30
    return table, [own[:length] for own, length in zip(slots, lengths, strict=True)]


def split_caches(call, kind, blocks, k, v, slots, scale):
    """NaN, but for what is written."""
    dtype, fill = (k.dtype, math.nan) if kind == "auto" else (torch.uint8, 0x7F)
    (_, heads, size), piece = k.shape, 16 // dtype.itemsize
    shapes = (blocks, heads, size // piece, 16, piece), (blocks, heads, size, 16)
    caches = [torch.full(shape, fill, dtype=dtype) for shape in shapes]
    call(vllm.reshape_and_cache, k, v, *caches, slots, kind, scale, scale)
    return caches


@pytest.mark.parametrize(("kind", "sparse"), [("auto", False), ("fp8_e5m2", True)])
def test_paged_attention_v1_and_v2(call, kind, sparse):
    lengths, scale = [1, 17, 0, 600], ONE * 0.25
    (table, slots), q = paged(lengths), randn(BF16, 4, 12, 128)[:, :8]
    k, v = randn(BF16, 2, sum(lengths), 2, 128).to(torch.float8_e5m2).to(BF16)
    caches = split_caches(call, kind, table.numel(), k, v, torch.cat(slots), scale)
    slopes, expected = torch.rand(8) / 50 if sparse else None, []
    for seq, keys in enumerate(torch.arange(len(k)).split(lengths)):
        key, bias = torch.arange(len(keys)), 0.0
        if sparse:
            is_strided = (key // 64 + (8 + torch.arange(8)[:, None, None]) * 2 + 1) % 4 == 0
            is_local = key // 64 > (len(keys) - 1) // 64 - 2
            bias = hide(~is_strided & ~is_local) + slopes[:, None, None] * (key - len(keys) + 1)
        expected.append(attend(q[seq, None], k[keys], v[keys], bias, 0.1))

    def arguments(seqs):
        batch = 2, 0.1, table[:seqs], ints(*lengths)[:seqs], 16, 600, slopes
        return q[:seqs], *caches, *batch, kind, scale, scale, 1, 2, 4 * sparse, 64, 2

    first, second = randn(BF16, 2, 4, 8, 128)
    scratch = torch.empty(4, 8, 2), torch.empty(4, 8, 2), torch.empty(4, 8, 2, 128, dtype=BF16)
    call(vllm.paged_attention_v1, first[:0], *arguments(0))
    call(vllm.paged_attention_v1, first, *arguments(4))
    call(vllm.paged_attention_v2, second, *scratch, *arguments(4))
    assert_close(first, expected)
    assert torch.equal(first, second) and not first[2].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_x_split_block_beyond_32_bit_offsets(device, gpu):
    if device == "cuda":
        gpu.compiled()
    last, q = 2**17, randn(BF16, 1, 8, 128).to(device)
    keys, values = torch.empty(2, last + 1, 8, 16 * 128, dtype=BF16, device=device)[:, :, :2]
    caches = keys.unflatten(2, (16, 16, 8)), values.unflatten(2, (128, 16))
    keys[0], values[0], out, v = 0, 0, torch.empty_like(q), q[:, 2:4]
    vllm.reshape_and_cache(v, v, *caches, torch.tensor([last * 16]).to(device), "auto", ONE, ONE)
    batch = ints(last)[None].to(device), ints(1).to(device)
    vllm.paged_attention_v1(out, q, *caches, 2, 0.1, *batch, 16, 1, None, "auto", ONE, ONE)
    assert torch.equal(out, v.repeat_interleave(4, 1)) and not (keys[0].any() or values[0].any())


def test_merge_attn_states(call):
    q, (k, v) = randn(BF16, 5, 40, 128), randn(BF16, 2, 30, 40, 128)
    sides = []
    for keys in (slice(0, 9), slice(9, 30)):
        logits = torch.einsum("qhd,khd->hqk", q.float(), k[keys].float()) * 128**-0.5
        sides += attend(q, k[keys], v[keys]).to(BF16), logits.logsumexp(2)
    out, lse = torch.empty_like(q), torch.empty(40, 5)
    call(vllm.merge_attn_states, out, lse, *sides)
    assert_close(out, [attend(q, k, v)])
    torch.testing.assert_close(lse, torch.logaddexp(sides[1], sides[3]))

    call(vllm.merge_attn_states, *[out[:0], lse[:, :0]] * 3)
    for empty in (-math.inf, math.inf):
        call(vllm.merge_attn_states, out, lse, *[0 * q, torch.full_like(lse, empty)] * 2)
        assert not out.any() and (lse == -math.inf).all()
    call(vllm.merge_attn_states, sides[0], None, *sides)
    assert_close(sides[0], [attend(q, k, v)])


@pytest.mark.parametrize(
    ("causal", "left", "right"), [(True, -1, 5), (False, 8, 20), (False, 8, -1)]
)
def test_cpu_attention_with_kv_cache(call, causal, left, right):
    counts, lengths, is_fancy = [1, 40, 0, 70], [300, 40, 3, 130], right < 0
    (table, slots), q = paged(lengths), randn(F16, sum(counts), 4, 64)
    k, v = randn(F16, 2, sum(lengths), 2, 64)
    caches = torch.full((2, table.numel(), 2, 16, 64), math.nan, dtype=F16)
    call(vllm.cpu_attn_reshape_and_cache, k, v, *caches, torch.cat(slots), "amx")
    slopes, sinks, cap = (torch.rand(4) / 8, randn(BF16, 4), 3.0) if is_fancy else (None, None, 0.0)
    expected = []
    for own, keys, values in zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True):
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(own), len(keys))[:, None]
        reach = 0 if causal else right if right >= 0 else math.inf
        bias = hide((ahead > reach) | (ahead < -left) & (left >= 0))
        if is_fancy:  # A sink is a key and a value of zeros, with its logit as the bias.
            bias = bias + slopes[:, None, None] * ahead
            bias = torch.cat([bias, sinks[:, None, None].expand(4, len(own), 1)], 2)
            keys, values = (torch.cat([x, 0 * x[:1]]) for x in (keys, values))
        expected.append(attend(own, keys, values, bias, 0.2, cap))
    starts, lengths, out = (
        ints(0, *itertools.accumulate(counts)),
        ints(*lengths),
        torch.empty_like(q),
    )
    plan = vllm.get_scheduler_metadata(4, 4, 2, 64, lengths, F16, starts, causal, -1, "amx", True)
    options = 0.2, causal, slopes, left, right, table, cap, plan, sinks
    call(vllm.cpu_attention_with_kv_cache, q[:0], *caches, out[:0], 0 * starts, lengths, *options)
    call(vllm.cpu_attention_with_kv_cache, q, *caches, out, starts, lengths, *options)
    assert_close(out, expected)


def test_mla_decode(call):
    lengths = [700, 0, 19]
    (table, slots), q = paged(lengths), randn(BF16, 3, 16, 576)
    cache, k = torch.full((table.numel(), 16, 576), math.nan, dtype=BF16), randn(BF16, 719, 1, 576)
    cache.flatten(0, 1)[torch.cat(slots)] = k[:, 0]
    expected = [
        attend(q[s, None], x, x[..., :512], scale=0.07) for s, x in enumerate(k.split(lengths))
    ]
    for seqs in (0, 1, 3):
        (first, second), batch = (
            randn(BF16, 2, seqs, 16, 512),
            (table[:seqs], ints(*lengths)[:seqs]),
        )
        call(vllm.mla_decode_kvcache, first, q[:seqs], cache, 0.07, *batch)
        call(vllm.cutlass_mla_decode, second, *q[:seqs].split(512, 2), cache, *batch[::-1], 0.07)
        assert torch.equal(first, second)
    assert_close(first, expected)


def pool(lengths, kv_heads, size, value_size):
    """MLA's values are views of its keys. Sequence s has the table's row `len(lengths) - s`."""
    table, slots = paged([0, *lengths[::-1]], 1)
    keys = randn(BF16, table.numel(), kv_heads, size)
    values = keys[..., :512] if size == 576 else randn(BF16, table.numel(), kv_heads, value_size)
    rows = len(lengths) - torch.arange(len(lengths))
    return keys, values, slots[:0:-1], (table, rows, torch.tensor(lengths))


@pytest.mark.parametrize(
    ("heads", "shape", "cap"), [(6, (2, 96, 64), 2.0), (16, (1, 576, 512), 0.0)]
)
def test_decode_attention(call, heads, shape, cap):
    keys, values, slots, batch = pool([300, 1, 18], *shape)
    q, key = randn(BF16, 3, heads, shape[1]), randn(BF16, 3, *keys.shape[1:])
    value, out = key[..., : shape[2]], randn(BF16, 3, heads, shape[2])
    loc, scratch = torch.stack([own[-1] for own in slots]), torch.empty(3, heads, 8, shape[2] + 1)
    keys[loc], values[loc] = math.nan, math.nan
    for seqs in (0, 3):
        own = [x[:seqs] for x in (out, key, value, loc, scratch)], [x[:seqs] for x in batch[1:]]
        call(
            sglang.decode_attention_cpu,
            q[:seqs],
            keys,
            values,
            *own[0],
            batch[0],
            *own[1],
            0.1,
            cap,
        )
    assert torch.equal(keys[loc], key) and torch.equal(values[loc], value)
    rows = zip(q.split(1), slots, strict=True)
    assert_close(out, [attend(x, keys[own], values[own], 0, 0.1, cap) for x, own in rows])


@pytest.mark.parametrize(("shape", "cap"), [((1, 64, 64), 2.0), ((1, 576, 512), 0.0)])
def test_extend_attention(call, shape, cap):
    prefixes, counts = zip(*itertools.product((0, 1, 33), (1, 17, 33)), strict=True)
    keys, values, slots, batch = pool(
        [p + n for p, n in zip(prefixes, counts, strict=True)], *shape
    )
    q, k = randn(BF16, sum(counts), 5, shape[1]).split(4, 1)
    v, out, expected = k[..., : shape[2]], randn(BF16, len(q), 4, shape[2]), []
    for rows, own, prefix in zip(torch.arange(len(q)).split(counts), slots, prefixes, strict=True):
        keys[own[prefix:]], values[own[prefix:]] = math.nan, math.nan
        seen = [torch.cat([old[own[:prefix]], new[rows]]) for old, new in ((keys, k), (values, v))]
        bias = hide(torch.arange(len(own)) > prefix + torch.arange(len(rows))[:, None])
        expected.append(attend(q[rows], *seen, bias, 0.1, cap))
    rows = ints(*counts), ints(0, *itertools.accumulate(counts))[:-1]
    for tokens, seqs in ((0, 0), (None, None)):
        new, own = [x[:tokens] for x in (q, k, v, out)], [x[:seqs] for x in (*batch[1:], *rows)]
        call(sglang.extend_attention_cpu, *new, keys, values, batch[0], *own, 33, 0.1, cap)
    assert_close(out, expected)


def test_extend_attention_beside_a_latent_pool_that_it_does_not_read(call):
    (q, k), v, out = randn(BF16, 2, 7, 4, 192), randn(BF16, 7, 4, 128), randn(BF16, 7, 4, 128)
    latent, table = torch.full((8, 1, 576), math.nan, dtype=BF16), torch.arange(8).int().view(1, 8)
    given = q, k, v, out, latent, latent[..., :512], table, torch.tensor([0, 0])
    rest = ints(5, 2), ints(0, 5), 5, 0.1, 0.0
    call(sglang.extend_attention_cpu, *given, torch.tensor([5, 2]), *rest)
    later = hide(torch.arange(5) > torch.arange(5)[:, None])
    parts = slice(5), slice(5, 7)
    assert_close(
        out, [attend(q[s], k[s], v[s], later[: len(q[s]), : len(q[s])], 0.1) for s in parts]
    )
    with pytest.raises(km.ArgumentError, match="seq_lens: expected"):
        call(sglang.extend_attention_cpu, *given, torch.tensor([5, 3]), *rest)


@pytest.mark.parametrize("causal", [True, False])
def test_flash_attn_varlen_func(call, causal):
    counts, lengths = [70, 5, 0, 3, 150], [20, 300, 4, 0, 150]
    q, (k, v) = randn(BF16, sum(counts), 4, 72), randn(BF16, sum(lengths), 2, 112).split(72, 2)
    expected = []
    for own, keys, values in zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True):
        is_later = torch.arange(len(keys)) > torch.arange(len(own))[:, None]
        expected.append(attend(own, keys, values, hide(is_later & causal)))
    starts = [ints(0, *itertools.accumulate(sizes)) for sizes in (counts, lengths)]
    assert_close(call(sglang.flash_attn_varlen_func, q, k, v, *starts, 150, 300, causal), expected)
    none = call(sglang.flash_attn_varlen_func, q[:0], k[:0], v[:0], ints(0), ints(0), 0, 0, causal)
    assert none.shape == (0, 4, 40)


def vertical_slash_arguments(length, size):
    rows, order = length // size, torch.rand(2, 2, 3, length).argsort().int()
    verticals, slashes = (
        order[0, ..., :9].sort().values,
        order[1, ..., :6].sort(descending=True).values,
    )
    lists = [torch.zeros(2, 3, rows, *more, dtype=torch.int32) for more in ((), [6], (), [9])]
    return *lists, ints(length, length), ints(length, length), verticals, slashes


@pytest.mark.parametrize("counts", [None, (ints(9, 0, 4), ints(1, 6, 3))], ids=["all", "mergehead"])
def test_vertical_slash_lists_cover_the_dense_mask_once(call, counts):
    args = vertical_slash_arguments(96, 8)
    convert = getattr(vllm, "convert_vertical_slash_indexes" + "_mergehead" * bool(counts))
    call(convert, *args, *(counts or ()), 96, 8, 8, True)
    block_count, block_offset, column_count, column_index, _, _, verticals, slashes = args
    for place in itertools.product(*map(range, block_count.shape)):
        (_, head, row), covered = place, torch.zeros(200)
        for first in block_offset[place][: block_count[place]]:
            covered[first : first + 8] += 1
        covered[column_index[place][: column_count[place]]] += 1
        columns, distances = (
            x[place[:2]][: counts[n][head] if counts else None]
            for n, x in enumerate((verticals, slashes))
        )
        diagonals = (8 * row + torch.arange(8)[:, None] - distances).flatten()
        last = diagonals.max() if diagonals.max() >= 0 else 8 * row + 7  # The walk ends there.
        assert covered.max() <= 1 and block_count[place] <= len(distances)
        assert covered[diagonals[diagonals >= 0]].all() and covered[columns[columns <= last]].all()


def test_padding_is_skipped_and_bad_indices_are_reported():
    keys, values, _, (table, rows, lengths) = pool([3, 5], 1, 64, 64)
    q, k = randn(BF16, 4, 5, 64).split(4, 1)
    out = torch.empty_like(q)

    def extend(rows=rows, starts=(0, 2)):
        batch = table, rows, lengths, ints(2, 2), ints(*starts), 2
        sglang.extend_attention_cpu(q, k, k, out, keys, values, *batch, 0.1, 2.0)

    extend(rows=torch.tensor([-1, 1]))
    assert not out[:2].any() and out[2:].all()
    with pytest.raises(km.ArgumentError, match="table_rows: expected -1 or a row"):
        extend(rows=rows + 1)
    for starts in ((2, 0), (0, 1), (0, 3), (-1, 2)):
        with pytest.raises(km.ArgumentError, match="query_start: expected a rise"):
            extend(starts=starts)
    q, (k, v) = randn(BF16, 2, 4, 72), randn(BF16, 9, 2, 112).split(72, 2)
    for ends, name in (((0, 4, 10), "seq_lens"), ((0, 5, 4), "first_key")):
        with pytest.raises(km.ArgumentError, match=f"{name}: expected 0 to"):
            sglang.flash_attn_varlen_func(q, k, v, ints(0, 1, 2), ints(*ends), 1, 9, True)
    with pytest.raises(km.ArgumentError, match="block_offset: expected room"):
        vllm.convert_vertical_slash_indexes(*vertical_slash_arguments(96, 8), 96, 8, 1, True)


def test_an_odd_x_split_block_size_is_a_reported_slow_path():
    q, (k, v) = randn(BF16, 1, 1, 8), randn(BF16, 2, 1, 5, 1, 8)
    out, batch = torch.empty_like(q), (ints(0)[None], ints(4), 5, 4, None, "auto", ONE, ONE)
    with pytest.warns(km.SlowPathWarning, match="needs blocks of 8, 16, 32 or 64 keys, not 5"):
        vllm.paged_attention_v1(out, q, *cases.to_split(k, v), 1, 0.3, *batch)
    assert_close(out, [attend(q, k[0, :4], v[0, :4], scale=0.3)])
