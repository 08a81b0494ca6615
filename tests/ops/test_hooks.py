"""Attention's `score_mod` and `mask_mod`, against one explicit softmax for each query."""

import math

import attention_hooks as examples
import backends
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill.compiler.specs import OPS
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.dtypes import short_name

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 64, 16
MIXED, DECODE = [(70, 70), (1, 300), (0, 9), (5, 40)], [(1, 300), (1, 1), (1, 37)]
LONGEST = 300


def batch(sequences, dtype=torch.float32):
    """For pairs of a count of queries and of keys."""
    queries, lengths = torch.tensor(sequences, dtype=torch.int32).T.contiguous()
    pages = -(-LONGEST // BLOCK)
    k, v = torch.randn(2, len(sequences) * pages, BLOCK, KV_HEADS, SIZE).to(dtype)
    table = torch.randperm(len(k), dtype=torch.int32).view(-1, pages)
    starts = torch.cat([queries[:1] * 0, queries.cumsum(0).int()])
    q = torch.randn(int(queries.sum()), HEADS, SIZE).to(dtype)
    return (q, k, v, table, lengths, starts)[: 5 if set(queries.tolist()) == {1} else 6]


def explicit(q, k, v, table, lengths, starts=None, *, causal=True, **options):
    """It leaves out `window`, which must then hide nothing that the mask shows."""
    score_mod, mask_mod = options.get("score_mod"), options.get("mask_mod")
    starts, rows = range(len(q) + 1) if starts is None else starts.tolist(), []
    for seq, length in enumerate(lengths.tolist()):
        keys, values = (
            x[table[seq]].flatten(0, 1).repeat_interleave(HEADS // KV_HEADS, 1).float()
            for x in (k, v)
        )
        for token in range(starts[seq], starts[seq + 1]):
            position = length - starts[seq + 1] + token
            seen = position + 1 if causal else length
            scores = torch.einsum("hd,khd->hk", q[token].float(), keys[:seen]) / math.sqrt(SIZE)
            indices = seq, torch.arange(HEADS)[:, None], position, torch.arange(seen)
            indices = [torch.as_tensor(i).int().expand_as(scores) for i in indices]
            scores = score_mod(scores, *indices) if score_mod else scores
            scores = scores.where(mask_mod(*indices), -math.inf) if mask_mod else scores
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(1).nan_to_num(), values[:seen]))
    return torch.stack(rows).to(q.dtype)


def tables():
    return {
        "prefix": torch.tensor([20, 100, 0, 38]),
        "documents": torch.randint(0, 9, (4, LONGEST)).sort().values,
        "bias": torch.randn(50, HEADS).bfloat16().T,
        "tree": torch.rand(LONGEST, LONGEST) < 0.5,
    }


def variants(prefix, documents, bias, tree):
    def alibi_and_softcap(score, seq, head, q_index, kv_index):
        slope = torch.exp2(-(head + 1) * 8.0 / HEADS)
        return 3 * torch.tanh(score / 3) + slope * (kv_index - q_index)

    def in_some_heads(seq, head, q_index, kv_index):
        return (head != 1) & (kv_index % 3 != -seq % 3)

    return {
        "prefix": {"score_mod": alibi_and_softcap} | examples.prefix_lm(prefix),
        "packed": examples.relative_bias(bias) | examples.packed_documents(documents),
        "tree": examples.speculation_tree(tree, prefix),
        "chunked": examples.chunked(48),
        "heads": {"mask_mod": in_some_heads},
    }


def close(actual, expected):
    bound = 1e-5 if actual.dtype == torch.float32 else 1e-2
    assert (actual - expected).float().norm() < bound * expected.float().norm()


@pytest.mark.parametrize(
    ("variant", "sequences"),
    [("prefix", MIXED), ("packed", MIXED), ("tree", MIXED), ("chunked", DECODE), ("heads", DECODE)],
)
def test_hooks_give_the_explicit_softmax(variant, sequences, monkeypatch):
    for fewer in (sequences, sequences[:2]):
        args, options = batch(fewer), variants(**tables())[variant]
        expected = explicit(*args, **options)
        close(ops.paged_attention(*args, **options), expected)
        close(OPS["paged_attention"].definition(*args, **options), expected)
        monkeypatch.setenv("KERNMILL_JIT", "0")  # Other values and sizes must not compile.


def with_tables(variant):
    def function(q, k, v, table, lengths, starts, prefix, documents, bias, tree):
        options = variants(prefix, documents, bias.T, tree)[variant]
        return ops.paged_attention(q, k, v, table, lengths, starts, **options)

    return function


@pytest.mark.targets
@pytest.mark.parametrize("target", [*backends.TIERS[1:], "cuda-sm80", "hip-gfx942"])
def test_a_library_has_them_on_other_targets(target, tmp_path):
    variant = ("prefix", "packed", "tree")[len(target) % 3]
    args, captured = batch(MIXED, torch.bfloat16), tables()
    expected = explicit(*args, **variants(**captured)[variant])
    values = [*args, *(captured | {"bias": captured["bias"].T}).values()]
    names = ["q", "k", "v", "table", "lengths", "starts", *captured]
    kinds = {n: f"{short_name(v.dtype)}{list(v.shape)}" for n, v in zip(names, values, strict=True)}
    spec = {"kernels": {"f": {"op": with_tables(variant), **kinds}}}
    (path,) = km.compile(spec, targets=[target], out=tmp_path)
    if target in backends.TIERS:
        close(km.load(path).f(*values), expected)
    else:
        close(emulator.run(Artifact.read(path), "f", values), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("variant", ["prefix", "packed", "tree", "heads"])
def test_on_a_gpu(gpu, variant, sequences):
    args, captured = batch(sequences, torch.bfloat16), tables()
    options = variants(**{name: gpu(table) for name, table in captured.items()})[variant]
    actual = ops.paged_attention(*map(gpu, args), **options)
    gpu.compiled()
    km.check_errors()
    close(actual.cpu(), explicit(*args, **variants(**captured)[variant]))


def test_they_follow_closures_and_arguments_under_jit_and_the_backend():
    def attend(q, k, v, table, lengths, gain, bias):
        def score_mod(score, seq, head, q_index, kv_index):
            return torch.where(kv_index > 5, score * gain + (bias * 2)[head][1], -math.inf)

        return attention(q, k, v, table, lengths, score_mod=score_mod) * 2

    args = *batch(DECODE), 0.5, torch.randn(HEADS, 2)
    attention = OPS["paged_attention"].definition
    expected = attend(*args)
    attention = ops.paged_attention
    close(km.jit(attend)(*args), expected)
    close(torch.compile(attend, backend="kernmill", fullgraph=True)(*args), expected)
    with pytest.raises(km.UnsupportedError, match='backend="kernmill"'):
        torch.compile(attend, backend="eager", fullgraph=True)(*args)


def test_a_table_that_is_an_argument_may_have_a_dynamic_size(monkeypatch):
    def options(bias):
        return {"score_mod": lambda x, seq, h, q, k: x + bias[-1 - (q - k) % bias.shape[0]]}

    def attend(args, bias):
        return ops.paged_attention(*args, **options(bias))

    args, compiled = batch(DECODE), km.jit(attend, dynamic={"bias": {0: "period"}})
    for bias in (torch.randn(7), torch.randn(1), torch.randn(40)):
        close(compiled(args, bias), explicit(*args, **options(bias)))
        monkeypatch.setenv("KERNMILL_JIT", "0")


def test_a_hook_indexes_by_whole_tensors_as_torch_does():
    def score_mod(score, seq, head, q_index, kv_index):
        return score * gains[order, order][head]

    args, gains, order = batch(DECODE), torch.randn(HEADS, HEADS), torch.tensor([2, 0, 3, 1])
    close(ops.paged_attention(*args, score_mod=score_mod), explicit(*args, score_mod=score_mod))


def test_an_index_is_checked_only_where_a_key_is_visible():
    def attend(by_key, by_query):
        def mask_mod(seq, head, q_index, kv_index):
            return kv_index >= by_key[q_index - kv_index] + by_query[seq] // divisor

        return ops.paged_attention(*args, window=8, mask_mod=mask_mod)

    args, divisor = batch(DECODE), torch.tensor(1)
    assert_close(attend(torch.zeros(8), torch.zeros(3).int()), ops.paged_attention(*args, window=8))
    for sizes in ((7, 3), (8, 2)):
        with pytest.raises(km.ArgumentError, match="mask_mod: expected an index within"):
            attend(torch.zeros(sizes[0]), torch.zeros(sizes[1]).int())
    divisor.zero_()
    with pytest.raises(km.ArgumentError, match="mask_mod: integer division"):
        attend(torch.zeros(8), torch.zeros(3).int())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": torch.ones(())}, "score_mod: expected a function"),
        ({"mask_mod": lambda s, h, q, k: q - k}, "mask_mod: expected it to return one bool"),
        ({"score_mod": lambda x, *_: x.lgamma()}, r"cannot use lgamma.*test_hooks.py, line \d"),
        ({"score_mod": lambda x, *_: x.add_(1)}, "a hook cannot use aten.add_.*, line"),
        ({"score_mod": lambda x, s, *_: x + torch.ones(9, 9)[s].sum()}, "sum needs a whole.*line"),
        ({"score_mod": lambda x, s, h, q, k: x if q > k else -x}, "needs the value"),
    ],
)
def test_what_cannot_be_a_hook_is_refused_by_name(options, message):
    with pytest.raises(km.Error, match=message):
        ops.paged_attention(*batch(DECODE), **options)


def drawn_mask(seed):
    """Rectangles that hide or show whole tiles, and stray keys, for some heads or for all."""
    draw = torch.Generator().manual_seed(seed)
    coarse = torch.rand(4, HEADS, 6, 3, generator=draw) < 0.5
    shown = coarse.repeat_interleave(50, 2).repeat_interleave(128, 3)[..., :LONGEST]
    shown = shown ^ (torch.rand(shown.shape, generator=draw) < 2e-5 * (seed % 3))
    return shown if seed % 2 else shown[:, :1].expand_as(shown).contiguous()


def with_mask(by_head):
    def function(q, k, v, table, lengths, starts, shown):
        def mask_mod(seq, head, q_index, kv_index):
            return shown[seq, head if by_head else 0, q_index, kv_index]

        return ops.paged_attention(q, k, v, table, lengths, starts, causal=False, mask_mod=mask_mod)

    return function


def under_mask(args, shown):
    return explicit(*args, causal=False, mask_mod=lambda *indices: shown[indices])


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_drawn_masks(where, by_head, request):
    gpu = request.getfixturevalue("gpu") if where == "gpu" else None
    args = batch([(140, 300), (1, 300), (0, 9), (5, 140)], torch.bfloat16)
    for seed in range(by_head, 12, 2):
        shown = drawn_mask(seed)
        actual = with_mask(by_head)(*map(gpu or torch.clone, (*args, shown)))
        if gpu:
            gpu.compiled()
        close(actual.cpu(), under_mask(args, shown))


def test_keys_that_a_mask_hides_whole_are_not_read():
    def mask_mod(seq, head, q_index, kv_index):
        return (kv_index < 64) | (kv_index >= 256)

    q, k, v, table, *rest = args = batch([(40, 300)])
    expected = explicit(*args, mask_mod=mask_mod)
    table[:, 64 // BLOCK : 256 // BLOCK] = 2**30  # To look at one is an error.
    close(ops.paged_attention(q, k, v, table, *rest, mask_mod=mask_mod), expected)


def test_a_row_of_huge_equal_scores_averages_its_keys_however_they_are_split():
    args, options = batch([(1, 70)]), {"score_mod": lambda score, *_: score * 0 - 1e9}
    close(ops.paged_attention(*args, **options), explicit(*args, **options))
