"""Launches the delta rule, its gates, and the split of its projections."""

from collections.abc import Iterator
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.recurrent import sequences
from kernmill.templates.symbolic import ceil_div, round_up

_COLUMNS, _TILE = 32, 16


def _launch(template: str, call: Call, columns: int, scratch: int, **constants: Any) -> Launch:
    (batch, tokens, heads, value_size), (_, _, key_heads, key) = call["v"].shape, call["k"].shape
    return sequences.launch(
        template,
        call,
        tokens,
        units=sequences.count(call, batch, tokens) * heads * ceil_div(value_size, columns),
        constants={
            "heads": heads,
            "per_key": heads // key_heads,
            "key_size": key,
            "value_size": value_size,
            "columns": columns,
            "normalize": call["normalize"],
            **constants,
        },
        work=2 * key * columns,
        team=128,
        scratch=scratch,
    )


def _on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    key_size, value_size = call["k"].shape[-1], call["v"].shape[-1]
    scratch = 4 * key_size * round_up(value_size, 2 * target.lanes)
    yield _launch("recurrent/delta_cpu.cc.j2", call, value_size, scratch, uneven=True)


def _on_gpu(call: Call, target: Target) -> Iterator[Launch]:
    token = 4 * (2 * round_up(call["k"].shape[-1], 32) + 2 * _COLUMNS + 4)
    yield _launch("recurrent/delta_gpu.cc.j2", call, _COLUMNS, _TILE * token, tile=_TILE)


def _gates(call: Call, target: Target) -> Iterator[Launch]:
    tokens, heads = call["a"].shape
    yield Launch(
        "recurrent/gates.cc.j2",
        units=tokens,
        args=call.args,
        writes=call.writes,
        constants={"heads": heads},
        work=8 * heads,
        team=team_for(heads),
    )


def _split(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, key_heads, width), (_, heads, value_size) = call["qkvz"].shape, call["z"].shape
    yield Launch(
        "recurrent/split.cc.j2",
        units=tokens * key_heads,
        args={name: value for name, value in call.args.items() if name != "key_size"},
        writes=call.writes,
        constants={
            "key_heads": key_heads,
            "per_key": heads // key_heads,
            "key_size": call["key_size"],
            "value_size": value_size,
        },
        work=width,
    )


KERNELS = (
    Kernel("gated_delta_rule", "vector", "tuned", _on_cpu, "cpu"),
    Kernel("gated_delta_rule", "steps", "tuned", _on_gpu, "cuda"),
    Kernel("_delta_gates", "rows", "tuned", _gates),
    Kernel("_split_projections", "rows", "tuned", _split),
)
