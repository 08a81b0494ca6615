"""Turns Qwen3-Next's projections into the delta rule's arguments."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch, sole_kernels, team_for


def _delta_gates(call: Call, target: Target) -> Iterator[Launch]:
    tokens, heads = call["a"].shape
    template, team = "compat/ssm/gates.cc.j2", team_for(heads)
    yield call.launch(template, tokens, constants={"heads": heads}, work=8 * heads, team=team)


def _split_projections(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, key_heads, width), (_, heads, value_size) = call["qkvz"].shape, call["z"].shape
    sizes = {"key_heads": key_heads, "per_key": heads // key_heads}
    sizes |= {"key_size": call["key_size"], "value_size": value_size}
    template, units = "compat/ssm/split.cc.j2", tokens * key_heads
    yield call.launch(template, units, args={"key_size": None}, constants=sizes, work=width)


KERNELS = sole_kernels("rows", _delta_gates, _split_projections)
