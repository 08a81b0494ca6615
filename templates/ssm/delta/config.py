"""What all launches of the delta rule share: see common.h.j2."""

from dataclasses import dataclass
from typing import Any

from kernmill.templates.kernel import Call, Launch
from kernmill.templates.ssm import sequences
from kernmill.templates.symbolic import Size, ceil_div

SHORT_KEY = 128  # A longer one leaves a GPU's thread no registers for more columns, or for decays.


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

    @property
    def blocks(self) -> int:
        """The units that a sequence takes."""
        return self.heads * ceil_div(self.value_size, self.columns)


def config_of(call: Call) -> DeltaConfig:
    """With all of a head's columns in one unit."""
    (heads, value_size), (key_heads, key_size) = call["v"].shape[2:], call["k"].shape[2:]
    sizes = heads, heads // key_heads, key_size, value_size, value_size
    by_channel = len(call["g"].shape) == 4
    return DeltaConfig(
        *sizes, call["normalize"], call["erase"], by_channel, call["transposed_states"]
    )


def seqs_of(call: Call) -> Size:
    return sequences.count(call, *call["k"].shape[:2])


def launch(
    template: str,
    call: Call,
    delta: DeltaConfig,
    team: int,
    scratch: int,
    parts: Size = 1,
    **constants: Any,
) -> Launch:
    """Each sequence is cut into so many `parts`."""
    return sequences.launch(
        f"ssm/delta/{template}.cc.j2",
        call,
        tokens=call["k"].shape[1],
        units=seqs_of(call) * delta.blocks * parts,
        constants={"delta": delta, **constants},
        work=2 * delta.key_size * delta.columns,
        team=team,
        scratch=scratch,
    )
