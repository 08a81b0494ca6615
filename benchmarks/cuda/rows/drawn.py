"""Rows that nothing was tuned to: published models' layers, at random sizes, lengths and skew."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from benchmarks.cuda.problems import Attention, DeltaRule, Experts, Linear, Moe, Problem
from benchmarks.cuda.problems.weights import GROUP
from benchmarks.cuda.rows.fixed import OSS_20B, OSS_120B, mla


class Dense(NamedTuple):
    model: str
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    size: int


DENSE = (
    Dense("llama-3.2-1b", 2048, 8192, 32, 8, 64),
    Dense("llama-3.2-3b", 3072, 8192, 24, 8, 128),
    Dense("llama-3.1-8b", 4096, 14336, 32, 8, 128),
    Dense("llama-3.3-70b", 8192, 28672, 64, 8, 128),
    Dense("qwen2.5-7b", 3584, 18944, 28, 4, 128),
    Dense("qwen2.5-14b", 5120, 13824, 40, 8, 128),
    Dense("qwen3-4b", 2560, 9728, 32, 8, 128),
    Dense("qwen3-14b", 5120, 17408, 40, 8, 128),
    Dense("mistral-small-24b", 5120, 32768, 32, 8, 128),
    Dense("phi-4", 5120, 17920, 40, 10, 128),
    Dense("gemma-3-12b", 3840, 15360, 16, 8, 256),
)
SPARSE = (
    Experts("olmoe", 64, 8, 2048, 1024),
    Experts("mixtral-8x7b", 8, 2, 4096, 14336),
    Experts("qwen3-235b", 128, 8, 4096, 1536),
    Experts("qwen3-next", 512, 10, 2048, 512),
    Experts("glm-4.5-air", 128, 8, 4096, 1408),
    Experts("kimi-k2", 384, 8, 7168, 2048),
)
_RANKS = 1, 2, 4, 8
_MOST_EXPERT_VALUES = 2.3e9  # Of one rank's layer.
_MOST_KEYS = 300_000


def _count(rng: Random, low: int, high: int) -> int:
    """Every doubling is as likely as the next."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _linear(rng: Random) -> Problem:
    _, hidden, inner, heads, kv_heads, size = rng.choice(DENSE)
    columns, rows = ((heads + 2 * kv_heads) * size, 2 * inner), (heads * size, inner)
    shapes = [(n // ranks, hidden) for n in columns for ranks in _RANKS if n % (ranks * GROUP) == 0]
    shapes += [(hidden, k // ranks) for k in rows for ranks in _RANKS if k % (ranks * GROUP) == 0]
    return Linear(rng.choice(("bf16", "int4", "fp8")), *rng.choice(shapes), _count(rng, 1, 4096))


def _one_rank(rng: Random, whole: Experts) -> Experts:
    values = 3 * whole.total * whole.hidden * whole.inner
    even = (ranks for ranks in _RANKS if whole.inner % (ranks * GROUP) == 0)
    ranks = rng.choice([ranks for ranks in even if values / ranks <= _MOST_EXPERT_VALUES])
    return whole._replace(model=f"{whole.model}-tp{ranks}", inner=whole.inner // ranks)


def _moe(rng: Random) -> Problem:
    format = rng.choice(("bf16", "fp8", "int4", "mxfp4"))
    is_oss = format == "mxfp4"
    experts = rng.choice((OSS_20B, OSS_120B)) if is_oss else _one_rank(rng, rng.choice(SPARSE))
    skew = round(rng.uniform(0, 1.5), 1)
    return Moe(format, experts, _count(rng, 1, 4096), skew, seed=rng.getrandbits(31))


def _lengths(rng: Random) -> list[int]:
    """Log-normal, as those of real requests roughly are."""
    seqs, spread = _count(rng, 1, 256), rng.uniform(0, 1.2)
    median = _count(rng, 256, min(32768, _MOST_KEYS // seqs))
    return [max(16, min(65536, round(median * rng.lognormvariate(0, spread)))) for _ in range(seqs)]


def _label(kind: str, model: str, batch: list[tuple[int, int]]) -> str:
    queries, keys = zip(*batch, strict=True)
    return f"{kind} {model}, {sum(queries)} queries on {len(keys)} of {min(keys)} to {max(keys)}"


def _attention(rng: Random) -> Problem:
    kind = rng.choice(("decode", "speculative", "mixed", "prefill"))
    queries = rng.randint(2, 5) if kind == "speculative" else 1
    batch = [] if kind == "prefill" else [(queries, keys) for keys in _lengths(rng)]
    for _ in range(rng.randint(1, 4) if kind in ("mixed", "prefill") else 0):
        chunk, cached = _count(rng, 32, 4096), rng.choice((0, _count(rng, 256, 16384)))
        batch.append((chunk, cached + chunk))
    model = rng.choice(DENSE)
    ranks = rng.choice([ranks for ranks in _RANKS if model.kv_heads % ranks == 0])
    label = _label(kind, f"{model.model}-tp{ranks}", batch)
    return Attention(label, batch, model.heads // ranks, model.kv_heads // ranks, model.size)


def _mla(rng: Random) -> Problem:
    queries, heads = rng.choice((1, 2)), rng.choice((16, 32, 64, 128))
    batch = [(queries, keys) for keys in _lengths(rng)]
    return mla(_label("mla", f"{heads} heads", batch), batch, heads)


def _delta_rule(rng: Random) -> Problem:
    seqs = _count(rng, 1, 16)
    return DeltaRule(seqs, _count(rng, 128, 8192 // seqs), rng.choice((8, 16, 32)))


# About the shares that the families have of the fixed rows.
_TURNS: tuple[Callable[[Random], Problem], ...] = (
    *(_linear, _moe, _attention) * 2,
    *(_linear, _moe, _mla),
    *(_linear, _moe, _attention, _linear, _moe, _linear, _delta_rule),
)


def problems(seed: int, count: int) -> list[Problem]:
    rng, found = Random(seed), dict[str, Problem]()
    while len(found) < count:
        problem = _TURNS[len(found) % len(_TURNS)](rng)
        found[problem.name] = problem
    return list(found.values())
