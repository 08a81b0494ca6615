"""Turns Qwen3-Next's projections into the delta rule's arguments."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for


def _gates(call: Call, target: Target) -> Iterator[Launch]:
    tokens, heads = call["a"].shape
    yield Launch(
        "compat/ssm/gates.cc.j2",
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
        "compat/ssm/split.cc.j2",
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
    Kernel("_delta_gates", "rows", "tuned", _gates),
    Kernel("_split_projections", "rows", "tuned", _split),
)
