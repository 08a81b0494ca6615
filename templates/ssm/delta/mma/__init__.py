"""Launches the delta rule's chunks on tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import SMS, Call, Launch, tensor_core_dtype
from kernmill.templates.operands import temporary
from kernmill.templates.ssm import sequences
from kernmill.templates.ssm.delta.config import SHORT_KEY, DeltaConfig, config_of, launch, seqs_of
from kernmill.templates.symbolic import Size, at_most, div, least, most, round_up

_CHUNK, _WARPGROUP = 16, 4
_NARROW, _WIDE = 64, 128  # The columns of a block: 16 for each consumer.
# Segments take twice the work, and two more launches.
_LEAST_SEGMENTS, _MOST_SEGMENTS, _SEGMENT_TOKENS = 4, 16, 384


@dataclass(frozen=True)
class Pipeline:
    """`pipeline`: the roles and stages of chunked.cc.j2."""

    consumers: int
    producers: int
    stages: int
    padded_key: int
    wgmma: bool


def unmet(call: Call, target: Target) -> Iterator[str]:
    delta = config_of(call)
    yield from tensor_core_dtype(call["k"])
    if sequences.drafts(call) > 1:
        yield "needs one slot a sequence, since it has no state between the tokens of a chunk"
    if delta.by_channel and delta.key_size > SHORT_KEY:
        yield f"needs keys of at most {SHORT_KEY} for a decay in each channel"
    if delta.by_channel and "wmma" in target.instructions:
        yield f"needs more registers than {target.name} has, for a decay in each channel"


def _chunked(
    call: Call, target: Target, delta: DeltaConfig, wgmma: bool, parts: Size = 1
) -> Launch:
    """See chunk.h.j2 for the bytes."""
    padded_key, consumers = round_up(delta.key_size, 64 if wgmma else 16), delta.columns // 16
    keys = (2 + delta.by_channel) * round_up(delta.key_size, 64)
    squares = (_CHUNK + 8) * (3 if delta.erase else 1)
    terms = 3 * _CHUNK + (padded_key if delta.by_channel else 1)
    chunk = round_up(2 * _CHUNK * (keys + delta.columns + 8 + squares) + 4 * terms, 1024)
    stages = 3 if target.device == "cuda" else 2  # AMD's copies are over before a chunk is solved.
    each = stages * chunk + 4 * _CHUNK**2
    producers = min(_WARPGROUP, (target.shared_bytes - 1024) // each)
    pipeline = Pipeline(consumers, producers, stages, padded_key, wgmma)
    team = 32 * consumers + target.warp * producers
    constants = {"pipeline": pipeline, "uses_fragments": True, "resident": 1}
    return launch("mma/chunked", call, delta, team, producers * each, parts, **constants)


def _widest(delta: DeltaConfig, target: Target) -> DeltaConfig:
    has_registers = target.device == "cuda" and delta.key_size <= SHORT_KEY and not delta.by_channel
    return replace(delta, columns=_WIDE) if has_registers and delta.value_size > _NARROW else delta


def _segments(call: Call, target: Target, delta: DeltaConfig) -> Size:
    """Of each sequence. See ../segments.h.j2."""
    is_possible = target.device == "cuda" and delta.erase and delta.key_size <= SHORT_KEY
    if not is_possible or _LEAST_SEGMENTS * delta.blocks > target.processors:
        return 1
    (batch, tokens, *_), seqs = call["k"].shape, most(seqs_of(call), 1)
    room = least(div(SMS, seqs * delta.blocks), _MOST_SEGMENTS)
    wanted = least(room, div(batch * tokens, seqs * _SEGMENT_TOKENS))
    return 1 + (wanted - 1) * at_most(_LEAST_SEGMENTS, wanted)


def _without(call: Call, *names: str) -> Call:
    return replace(call, args={**call.args, **dict.fromkeys(names)})


def _carrying(
    call: Call, target: Target, delta: DeltaConfig, wgmma: bool, segments: Size
) -> Iterator[Launch]:
    """Two launches that find the state before each segment, and one that goes on from there."""
    is_cut, both = at_most(2, segments), delta.value_size + delta.key_size
    carried = temporary("f32", is_cut * seqs_of(call), segments, delta.heads, both, delta.key_size)

    def with_segments(launch: Launch, **changes: Any) -> Launch:
        args = {**launch.args, "carried": carried, "segments": segments}
        return replace(launch, args=args, **changes)

    stateless = _without(call, "q", "D", "out", "states", "slots", "has_state", "accepted")
    extended = _widest(replace(delta, value_size=both), target)
    transitions = _chunked(stateless, target, extended, wgmma, segments - 1)
    yield with_segments(transitions, writes=("carried",), when=is_cut, form="segments' transitions")
    team, eights = round_up(delta.key_size, 32), replace(delta, columns=8)
    carry = launch("carry", _without(call, "out"), eights, team, scratch=32 * team)
    yield with_segments(carry, writes=("carried", "owners"), when=is_cut, form="segments' states")
    yield with_segments(_chunked(call, target, delta, wgmma, segments))


def launches(call: Call, target: Target, wgmma: bool) -> Iterator[Launch]:
    """Narrow blocks are the quicker through a sequence, and wide ones do more with an SM."""
    delta = config_of(call)
    narrow = replace(delta, columns=_NARROW if wgmma or delta.value_size > 32 else 32)
    fits, wide = 1, _widest(narrow, target)
    if wide != narrow:
        fits = at_most(seqs_of(call) * narrow.blocks, SMS)
        yield replace(
            _chunked(call, target, wide, wgmma), when=1 - fits, form="wide blocks of chunks"
        )
    if (segments := _segments(call, target, narrow)) == 1:
        last = _chunked(call, target, narrow, wgmma)
    else:
        *before, last = _carrying(call, target, narrow, wgmma, segments)
        yield from before
    yield replace(last, when=fits, form="chunks on tensor cores")
