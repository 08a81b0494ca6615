"""Launches the delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, tensor_core_dtype
from kernmill.templates.operands import temporary
from kernmill.templates.ssm import sequences
from kernmill.templates.symbolic import at_most, ceil_div, div, least, round_up

_COLUMNS, _TILE = 32, 16  # Of delta_steps.cc.j2.
_CHUNK, _WARPS, _STAGES = 16, 2, 4  # Of delta_mma.cc.j2.
_FEW_TOKENS = 4  # A sequence, on average. For no more than these, chunks are mostly padding.


@dataclass(frozen=True)
class DeltaConfig:
    """`delta`: the heads, and a unit's share of a state."""

    heads: int
    per_key: int  # Heads that share a key head.
    key_size: int
    value_size: int
    columns: int
    normalize: bool


@dataclass(frozen=True)
class Pipeline:
    """`pipeline`: the records that the chunked form copies to shared memory. See chunks.h.j2."""

    stages: int
    keys_bytes: int
    terms_bytes: int


def _launch(template: str, call: Call, columns: int, scratch: int, **constants: Any) -> Launch:
    (batch, tokens, heads, value_size), (_, _, key_heads, key) = call["v"].shape, call["k"].shape
    config = DeltaConfig(heads, heads // key_heads, key, value_size, columns, call["normalize"])
    return sequences.launch(
        template,
        call,
        tokens,
        units=sequences.count(call, batch, tokens) * heads * ceil_div(value_size, columns),
        constants={"delta": config, **constants},
        work=2 * key * columns,
        team=128,
        scratch=scratch,
    )


def _on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    key_size, value_size = call["k"].shape[-1], call["v"].shape[-1]
    scratch = 4 * key_size * round_up(value_size, 2 * target.lanes)
    yield _launch("ssm/delta_cpu.cc.j2", call, value_size, scratch, uneven=True)


def _in_steps(call: Call, target: Target) -> Iterator[Launch]:
    token = 4 * (2 * round_up(call["k"].shape[-1], 32) + 2 * _COLUMNS + 4)
    yield _launch("ssm/delta_steps.cc.j2", call, _COLUMNS, _TILE * token, tile=_TILE)


def _in_chunks(call: Call, target: Target) -> Iterator[Launch]:
    (batch, tokens, key_heads, key_size), heads = call["k"].shape, call["v"].shape[2]
    seqs = sequences.count(call, batch, tokens)
    few = at_most(batch * tokens, _FEW_TOKENS * seqs)
    for launch in _in_steps(call, target):
        yield replace(launch, when=few, form=f"steps for up to {_FEW_TOKENS} tokens a sequence")

    chunks = (div(batch * tokens, _CHUNK) + seqs) * least(seqs, 1) * (1 - few)
    keys = 4 * _CHUNK * (round_up(key_size, 16) + 8)
    terms = 6 * _CHUNK * (_CHUNK + 8) + 16 * _CHUNK
    records = {
        "keys": temporary("u8", chunks, key_heads, keys),
        "terms": temporary("u8", chunks, heads, terms),
    }
    columns = 16 * _WARPS
    stage = keys + terms + 2 * _CHUNK * (columns + 8)
    stages = min(_STAGES, target.shared_bytes // stage)  # At least three, for the longest keys.
    constants = {"pipeline": Pipeline(stages, keys, terms), "uses_fragments": True}
    launch = _launch("ssm/delta_mma.cc.j2", call, columns, stages * stage, **constants)
    args = {**launch.args, **records}
    yield replace(
        launch,
        template="ssm/delta_prepare.cc.j2",
        units=chunks * key_heads,
        args=args | {"v": None, "out": None, "owners": None},
        writes=tuple(records),
        team=target.warp,
        scratch=keys + 4 * _CHUNK * (_CHUNK + 2),
    )
    args |= dict.fromkeys(("q", "k", "g", "beta"))
    yield replace(launch, args=args, team=32 * _WARPS, when=1 - few, form="chunks on tensor cores")


def _tensor_cores(call: Call, target: Target) -> Iterator[str]:
    return tensor_core_dtype(call["k"])


KERNELS = (
    Kernel("gated_delta_rule", "vector", "tuned", _on_cpu, "cpu"),
    Kernel("gated_delta_rule", "mma", "tuned", _in_chunks, "gpu", _tensor_cores),
    Kernel("gated_delta_rule", "steps", "tuned", _in_steps, "gpu"),
)
