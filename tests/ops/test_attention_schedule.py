"""A GPU's scheduler gives every row all of its keys once, however it cuts a batch."""

import random
from functools import partial

import backends
import pytest
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, E4M3, TOLERANCE
from kernmill._conformance.cases.attention import paged_attention

# Each with counts of SMs for which it is split with a plan, and without one.
BATCHES = {
    "one long among short": ([2000, *[40] * 9], (2, 20)),
    "a thin last wave": ([520] * 7, (2,)),
    "speculative": ([(4, 90), (4, 1500), (0, 7), (4, 300)], (3, 40)),
    "a chunk on a long context": ([(1, 20), (40, 900)], (4, 40)),
    "more than one round of the plan": ([*[(1, 3)] * 140, *[(0, 0)] * 130, (2, 1300)], (40,)),
}


def error_of(result, args):
    expected = reference.paged_attention(**{n: reference.exact(v) for n, v in args.items()})
    return reference.error(result, expected)


def emulated(target, sms, args):
    artifact, values = backends.artifact_for("paged_attention", args, target)
    return emulator.run(artifact, "paged_attention", values, sms=sms)


@pytest.mark.targets
@pytest.mark.parametrize("target", ["cuda-sm80", "hip-gfx942"])
@pytest.mark.parametrize("name", BATCHES)
def test_uneven_batches(name, target):
    batch, counts = BATCHES[name]
    (args,) = paged_attention(BF16, 2, 1, 32, 16, [batch])
    for sms in counts:
        assert error_of(emulated(target, sms, args), args) < TOLERANCE[BF16], sms


@pytest.mark.targets
@pytest.mark.parametrize("sms", [1, 100])
def test_sequences_that_overlap_are_reported_and_overrun_no_list(sms):
    (args,) = paged_attention(BF16, 2, 1, 32, 16, [[(40, 300)] * 4])
    args["query_start"] = torch.tensor([0, 160, 0, 160, 160]).int()
    with pytest.raises(km.ArgumentError, match="query_start: expected a rise"):
        emulated("cuda-sm80", sms, args)


def draw_batch(draw, seqs, tokens):
    cuts = sorted(draw.choices(range(tokens + 1), k=seqs - 1)) if tokens > seqs else range(1, seqs)
    counts = [end - start for start, end in zip([0, *cuts], [*cuts, tokens], strict=True)]
    return [(count, count + int(2 ** draw.uniform(0, 11.5))) for count in counts]


@pytest.mark.gpu
@pytest.mark.parametrize(("seqs", "tokens"), [(3, 3), (3, 20), (150, 150), (40, 500)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "cached"),
    [(8, 2, 128, BF16), (8, 2, 128, E4M3), (40, 1, 576, BF16), (40, 1, 576, E4M3)],
    ids=str,
)
def test_a_graph_follows_new_lengths(heads, kv_heads, size, cached, seqs, tokens, gpu):
    """Against torch in f32 on the GPU, since the reference would take minutes."""
    draw, randn = random.Random(0), partial(torch.randn, device=gpu.device)
    q, (k, v) = randn(tokens, heads, size).to(BF16), randn(2, 300, 16, kv_heads, size).to(cached)
    table = torch.randint(300, (seqs, 220), device=gpu.device)
    lengths, starts = gpu(torch.zeros(seqs).long()), gpu(torch.zeros(seqs + 1).long())
    latent = {"v_cache": None, "value_size": 512} if size == 576 else {"v_cache": v}
    args = {"k_cache": k, **latent, "block_table": table, "seq_lens": lengths}
    call = partial(ops.paged_attention, q, **args, query_start=starts if tokens > seqs else None)
    call()
    gpu.compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    for _ in range(3):
        counts, keys = zip(*draw_batch(draw, seqs, tokens), strict=True)
        lengths.copy_(torch.tensor(keys)), starts.copy_(torch.tensor([0, *counts]).cumsum(0))
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, call())
        for seq, (rows, got) in enumerate(zip(q.split(counts), out.split(counts), strict=True)):
            own_k, own_v = (x.float()[table[seq]].flatten(0, 1)[: keys[seq]] for x in (k, v))
            own_v = own_k[..., :512] if size == 576 else own_v
            grouped = rows.float().unflatten(1, (kv_heads, heads // kv_heads))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, own_k)
            seen = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(keys[seq] - len(rows))
            p = (scores * size**-0.5).where(seen, -torch.inf).softmax(-1)
            expected = torch.einsum("hgqk,khd->qhgd", p, own_v).flatten(1, 2)
            assert (got - expected).norm() <= TOLERANCE[BF16] * expected.norm(), seq
    km.check_errors()
