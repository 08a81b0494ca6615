"""Launches the delta rule and its kin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import SMS, Call, Kernel, Launch, hopper, tensor_core_dtype
from kernmill.templates.ssm import sequences
from kernmill.templates.symbolic import Size, at_most, ceil_div, round_up

_FEW_TOKENS = 4  # A sequence, on average. For no more than these, chunks are mostly padding.
_CHUNK, _WARPGROUP = 16, 4
_SHORT_KEY = 128  # A longer one leaves a thread no registers for more columns, or for its decays.


@dataclass(frozen=True)
class DeltaConfig:
    """`delta`: the heads, the variant of the rule, and a unit's share of a state."""

    heads: int
    per_key: int  # Heads that share a key head.
    key_size: int
    value_size: int
    columns: int
    normalize: bool
    erase: bool
    by_channel: bool
    transposed: bool


@dataclass(frozen=True)
class Pipeline:
    """`pipeline`: the roles and stages of mma/chunked.cc.j2."""

    consumers: int
    producers: int
    stages: int
    padded_key: int
    wgmma: bool


def _config(call: Call, columns: int) -> DeltaConfig:
    (heads, value_size), (key_heads, key_size) = call["v"].shape[2:], call["k"].shape[2:]
    variant = call["normalize"], call["erase"], _by_channel(call), call["transposed_states"]
    return DeltaConfig(heads, heads // key_heads, key_size, value_size, columns, *variant)


def _by_channel(call: Call) -> bool:
    return len(call["g"].shape) == 4


def _units(call: Call, columns: int) -> Size:
    batch, tokens, heads, value_size = call["v"].shape
    return sequences.count(call, batch, tokens) * heads * ceil_div(value_size, columns)


def _launch(template: str, call: Call, columns: int, scratch: int, **constants: Any) -> Launch:
    return sequences.launch(
        f"ssm/delta/{template}.cc.j2",
        call,
        tokens=call["v"].shape[1],
        units=_units(call, columns),
        constants={"delta": _config(call, columns), **constants},
        work=2 * call["k"].shape[-1] * columns,
        team=128,
        scratch=scratch,
    )


def _on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    key_size, value_size = call["k"].shape[-1], call["v"].shape[-1]
    scratch = 4 * key_size * round_up(value_size, 2 * target.lanes)
    yield _launch("cpu", call, value_size, scratch, uneven=True)


def _steps(call: Call, columns: int, tile: int, **constants: Any) -> Launch:
    rows = (2 + _by_channel(call)) * round_up(call["k"].shape[-1], 32)
    return _launch(
        "steps", call, columns, 4 * tile * (rows + 2 * columns + 4), tile=tile, **constants
    )


def _chunks(call: Call, target: Target, consumers: int, wgmma: bool) -> Launch:
    """See mma/chunk.h.j2 for the bytes."""
    key_size, by_channel = call["k"].shape[-1], _by_channel(call)
    padded_key, columns = round_up(key_size, 64 if wgmma else 16), 16 * consumers
    keys = (2 + by_channel) * round_up(key_size, 64)
    squares = (_CHUNK + 8) * (3 if call["erase"] else 1)
    terms = 3 * _CHUNK + (padded_key if by_channel else 1)
    chunk = round_up(2 * _CHUNK * (keys + columns + 8 + squares) + 4 * terms, 1024)
    stages = 3 if target.device == "cuda" else 2  # AMD's copies are over before a chunk is solved.
    each = stages * chunk + 4 * _CHUNK**2
    producers = min(_WARPGROUP, (target.shared_bytes - 1024) // each)
    pipeline = Pipeline(consumers, producers, stages, padded_key, wgmma)
    constants = {"pipeline": pipeline, "uses_fragments": True, "resident": 1}
    launch = _launch("mma/chunked", call, columns, producers * each, **constants)
    return replace(launch, team=32 * consumers + target.warp * producers)


def _few_tokens(call: Call) -> tuple[Size, Launch]:
    """Whether a call is a decode step, and the launch for that, which only moves the states."""
    batch, tokens, _, key_size = call["k"].shape
    most = max(_FEW_TOKENS, sequences.drafts(call))
    few = at_most(batch * tokens, most * sequences.count(call, batch, tokens))
    columns = 64 if key_size <= _SHORT_KEY and call["v"].shape[-1] > 32 else 32
    launch = _steps(call, columns, tile=4, resident=3)
    return few, replace(launch, when=few, form=f"steps for up to {most} tokens a sequence")


def _in_steps(call: Call, target: Target) -> Iterator[Launch]:
    few, launch = _few_tokens(call)
    yield launch
    yield replace(_steps(call, columns=32, tile=16), when=1 - few, form="steps for more")


def _in_chunks(call: Call, target: Target, wgmma: bool = False) -> Iterator[Launch]:
    """Narrow blocks are the quicker through a sequence, and wide ones do more with an SM."""
    few, launch = _few_tokens(call)
    yield launch
    key_size, value_size = call["k"].shape[-1], call["v"].shape[-1]
    narrow = _chunks(call, target, _WARPGROUP if wgmma or value_size > 32 else 2, wgmma)
    has_registers = target.device == "cuda" and key_size <= _SHORT_KEY and not _by_channel(call)
    if not has_registers or value_size <= 16 * _WARPGROUP:
        yield replace(narrow, when=1 - few, form="chunks on tensor cores")
        return
    fit = at_most(_units(call, 16 * _WARPGROUP), SMS)
    yield replace(narrow, when=(1 - few) * fit, form="chunks on tensor cores, for one wave")
    wide = _chunks(call, target, 2 * _WARPGROUP, wgmma)
    yield replace(wide, when=(1 - few) * (1 - fit), form="chunks on tensor cores, in wide blocks")


def _unmet(call: Call, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(call["k"])
    if sequences.drafts(call) > 1:
        yield "needs one slot a sequence, since it has no state between the tokens of a chunk"
    if _by_channel(call) and call["k"].shape[-1] > _SHORT_KEY:
        yield f"needs keys of at most {_SHORT_KEY} for a decay in each channel"
    if _by_channel(call) and "wmma" in target.instructions:
        yield f"needs more registers than {target.name} has, for a decay in each channel"


def _unmet_for_wgmma(call: Call, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from _unmet(call, target)


_with_wgmma = partial(_in_chunks, wgmma=True)
KERNELS = (
    Kernel("gated_delta_rule", "vector", "tuned", _on_cpu, "cpu"),
    Kernel("gated_delta_rule", "wgmma", "tuned", _with_wgmma, "cuda", _unmet_for_wgmma),
    Kernel("gated_delta_rule", "mma", "tuned", _in_chunks, "gpu", _unmet),
    Kernel("gated_delta_rule", "steps", "tuned", _in_steps, "gpu"),
)
