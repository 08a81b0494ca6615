"""Attention over a KV cache. The ops are layouts and options of the same kernels."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.attention import cpu, mma, sm90
from kernmill.templates.attention.config import Config, Problem, Schedule
from kernmill.templates.attention.launches import attention, problem_of
from kernmill.templates.attention.mma import hip
from kernmill.templates.kernel import (
    SMS,
    Call,
    Kernel,
    Launch,
    tensor_core_dtype,
    vector_isa,
)
from kernmill.templates.kv_cache import members_along
from kernmill.templates.operands import View
from kernmill.templates.symbolic import round_up


def _plain(problem: Problem, target: Target) -> Config:
    wanted = 64 if target.device == "cpu" else 64 + 16 * SMS
    return Config(schedule=Schedule(1, wanted))


def _for_simd(call: Call, target: Target) -> Iterator[str]:
    if (problem := problem_of(call)).layout == "split":
        yield from cpu.split_unmet(problem)


def _for_vector(call: Call, target: Target) -> Iterator[str]:
    yield from vector_isa(target)
    yield from _for_simd(call, target)


def _for_mma(call: Call, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(call["q"])
    yield from mma.unmet(problem_of(call), target)


def _for_hip(call: Call, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(call["q"])
    yield from hip.unmet(problem_of(call), target)


def _attention_kernels(op: str) -> Iterator[Kernel]:
    yield Kernel(op, "vector", "tuned", partial(attention, cpu.config), "cpu", _for_vector)
    yield Kernel(op, "wgmma", "tuned", partial(attention, sm90.config), "cuda", sm90.unmet)
    yield Kernel(op, "mma", "tuned", partial(attention, mma.config), "cuda", _for_mma)
    yield Kernel(op, "mma", "tuned", partial(attention, hip.config), "hip", _for_hip)
    yield Kernel(op, "simd", "portable", partial(attention, cpu.config), "cpu", _for_simd)
    yield Kernel(op, "plain", "portable", partial(attention, _plain))


def _merge(heads_first: bool, call: Call, target: Target) -> Iterator[Launch]:
    (tokens, heads, size), args = call["x"].shape, {name: call[name] for name in ("x", "y", "out")}
    for name in ("x_lse", "y_lse", "lse_out"):
        if (lse := call[name]) and heads_first:
            lse = View(lse.storage, lse.shape[::-1], lse.strides[::-1], lse.offset)
        args[name] = lse
    along, has_lse = members_along(size), call["lse_out"] is not None
    yield Launch(
        "attention/epilogue/merge_two.cc.j2",
        units=tokens,
        args=args,
        writes=call.writes,
        constants={"heads": heads, "value_size": size, "along": along, "has_lse": has_lse},
        work=3 * heads * size,
        team=round_up(min(along * heads, 256), 32),
    )


KERNELS = (
    *_attention_kernels("paged_attention"),
    *_attention_kernels("_attention"),
    *_attention_kernels("_split_attention"),
    Kernel("merge_attention", "rows", "tuned", partial(_merge, False)),
    Kernel("_merge_heads_first", "rows", "tuned", partial(_merge, True)),
)
