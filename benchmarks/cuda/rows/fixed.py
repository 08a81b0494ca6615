"""The fixed rows: real models' shapes, at sizes chosen to find cliffs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.cuda.problems import Attention, DeltaRule, Experts, Linear, Moe, Problem
from benchmarks.cuda.problems.attention import MLA_SIZE, MLA_VALUE_SIZE

QWEN3 = Experts("qwen3-30b", 128, 8, 2048, 768)
DEEPSEEK = Experts("deepseek-tp8", 256, 8, 7168, 256)
MIXTRAL = Experts("mixtral-tp2", 8, 2, 4096, 7168)
OSS_20B = Experts("gpt-oss-20b", 32, 4, 2880, 2880)
OSS_120B = Experts("gpt-oss-120b", 128, 4, 2880, 2880)

mla = partial(Attention, kv_heads=1, size=MLA_SIZE, value_size=MLA_VALUE_SIZE, page=64)
_oss = partial(Attention, size=64, has_sinks=True)
_one_rank = partial(Attention, heads=8, kv_heads=1)

_DECODE, _PREFILL, _DRAFTS = [(1, 4096)] * 64, [(4096, 4096)], [(4, 4096)] * 32
_SPREAD = [(1, 200 + 127 * (i * 37 % 63)) for i in range(63)]
_ONE_LONG = [(1, 65536)] + [(1, 512)] * 63
_WIDE = 131072


def _linear() -> Iterator[Problem]:
    # Llama-70B's qkv and down, and Qwen3-32B's gate_up and o.
    for n, k in (10240, 8192), (8192, 28672), (51200, 5120), (5120, 8192):
        yield from (Linear("int4", n, k, m) for m in (1, 8, 16, 17, 32, 64, 128, 256, 512, 4096))
    # DeepSeek-V3's.
    for n, k in (7168, 2048), (24576, 1536), (4096, 7168):
        yield from (Linear("fp8", n, k, m) for m in (1, 16, 64, 128, 512, 4096))
    # Llama-8B's qkv and down, Qwen3-32B's o, and Llama-70B's qkv on one of 8 ranks.
    counts = 1, 24, 48, 96, 160, 320, 700, 1024, 1100, 1500
    for n, k in (6144, 4096), (4096, 14336), (5120, 8192), (1280, 8192):
        yield from (Linear("bf16", n, k, m) for m in counts)


def _moe() -> Iterator[Problem]:
    layers = [(f, experts) for f in ("bf16", "fp8", "int4") for experts in (QWEN3, DEEPSEEK)]
    for layer in *layers, ("bf16", MIXTRAL), ("mxfp4", OSS_20B), ("mxfp4", OSS_120B):
        yield from (Moe(*layer, tokens) for tokens in (1, 8, 32, 128, 256, 1024, 4096))
    yield from (Moe(format, QWEN3, 264) for format in ("bf16", "int4"))  # Past 16 rows an expert.
    for layer in ("bf16", QWEN3), ("fp8", DEEPSEEK), ("int4", QWEN3), ("mxfp4", OSS_120B):
        yield from (Moe(*layer, tokens, skew=1) for tokens in (64, 128, 256))


def _both_ways(problem: Attention) -> Iterator[Problem]:
    """On an fp8 cache: as exact as on any other, and with `act_quant`."""
    label = f"{problem.label}, fp8 cache"
    yield replace(problem, label=label, fp8=True)
    yield replace(problem, label=f"{label} and queries", fp8=True, rounds_q=True)


def _decode() -> Iterator[Problem]:
    for label, batch in {
        "64x4096": _DECODE,
        "63 of 200 to 8074": _SPREAD,
        "1x65536 + 63x512": _ONE_LONG,
    }.items():
        yield Attention(f"decode {label}", batch)
        yield Attention(f"decode {label}, query_start", batch, with_starts=True)
    yield _one_rank("decode 64x4096, 8 on 1", _DECODE)
    yield Attention("decode 256x512", [(1, 512)] * 256)
    yield Attention("decode 1x65536", [(1, 65536)])
    yield Attention("decode 16x1024", [(1, 1024)] * 16)
    yield Attention("decode 16x1024, wide table", [(1, 1024)] * 16, table_keys=_WIDE)
    yield Attention("decode 1x512, wide table", [(1, 512)], table_keys=_WIDE)
    yield from _both_ways(Attention("decode 64x4096", _DECODE))
    yield Attention("head 256 decode 64x4096, 16 on 2", _DECODE, heads=16, kv_heads=2, size=256)
    yield _oss("gpt-oss decode 64x4096", _DECODE)
    yield _oss("gpt-oss decode 64x4096, window 128", _DECODE, window=128)
    yield Attention("shared prefix 8192 + 64x256", [(1, 8448)] * 64, shared=8192)


def _speculative() -> Iterator[Problem]:
    yield Attention("speculative 32x4096, 4 queries", _DRAFTS)
    yield Attention("speculative 32x4096, 4 queries, 32 on 8", _DRAFTS, heads=32)
    yield _one_rank("speculative 32x4096, 4 queries, 8 on 1", _DRAFTS)
    yield from _both_ways(Attention("speculative 32x4096, 4 queries", _DRAFTS))
    yield Attention("speculative 4x16384, 4 queries", [(4, 16384)] * 4)
    yield Attention("speculative 1x32768 + 31x1024, 4 queries", [(4, 32768)] + [(4, 1024)] * 31)
    yield Attention("speculative 63 of 200 to 8074, 4 queries", [(4, n) for _, n in _SPREAD])


def _prefill() -> Iterator[Problem]:
    yield Attention("mixed 2048 + 63x4096", [(1, 4096)] * 63 + [(2048, 2048)])
    for chunk, long in (512, 65536), (256, 32768):
        batch = [(1, long), *[(1, 2048)] * 30, (chunk, chunk)]
        yield Attention(f"mixed {chunk} + 1x{long} + 30x2048", batch)
    yield Attention("prefill 1x4096", _PREFILL)
    yield from _both_ways(Attention("prefill 1x4096", _PREFILL))
    yield Attention("prefill 32x200", [(200, 200)] * 32)
    yield Attention("prefill 1x128, wide table", [(128, 128)], table_keys=_WIDE)
    yield Attention("prefill 64 on 32768", [(64, 32768)])
    yield _one_rank("prefill 512 on 32768, 8 on 1", [(512, 32768)])
    yield Attention("head 256 prefill 1x4096, 16 on 8", _PREFILL, heads=16, size=256)
    yield _oss("gpt-oss prefill 1x4096", _PREFILL)
    yield _oss("gpt-oss prefill 1x4096, window 128", _PREFILL, window=128)
    expanded = partial(Attention, heads=16, kv_heads=16, size=192, value_size=128, page=64)
    yield expanded("mla prefill 192/128, 4x4096, 16 heads", _PREFILL * 4)


def _mla() -> Iterator[Problem]:
    for heads in 16, 64, 128:
        yield mla(f"mla decode 64x4096, {heads} heads", _DECODE, heads)
        yield mla(f"mla decode 4x16384, {heads} heads", [(1, 16384)] * 4, heads)
    for heads in 16, 128:
        yield from _both_ways(mla(f"mla decode 64x4096, {heads} heads", _DECODE, heads))
        yield mla(f"mla speculative 64x4096, 2 queries, {heads} heads", [(2, 4096)] * 64, heads)


def _delta_rule() -> Iterator[Problem]:
    for sizes in (1, 8192, 32), (8, 1024, 32), (1, 8192, 8), (128, 1, 32):
        yield DeltaRule(*sizes)


def problems() -> list[Problem]:
    families = _linear, _moe, _decode, _speculative, _prefill, _mla, _delta_rule
    return [problem for family in families for problem in family()]
