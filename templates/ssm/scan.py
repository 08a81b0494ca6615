"""Launches Mamba's scan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.ssm import sequences
from kernmill.templates.symbolic import ceil_div, round_up

_TEAM = 128


@dataclass(frozen=True)
class ScanConfig:
    """`scan`: the channels, and a unit's share of them."""

    state_size: int
    groups: int
    per_group: int
    channels: int
    softplus: bool


def _launch(call: Call, target: Target, channels: int, scratch: int, **constants: Any) -> Launch:
    (batch, dim, tokens), (_, groups, state_size, _) = call["u"].shape, call["B"].shape
    config = ScanConfig(state_size, groups, dim // groups, channels, call["softplus"])
    return sequences.launch(
        f"ssm/scan_{'cpu' if target.is_cpu else 'gpu'}.cc.j2",
        call,
        tokens,
        units=sequences.count(call, batch, tokens) * groups * ceil_div(dim // groups, channels),
        constants={"scan": config, **constants},
        work=16 * channels * state_size,
        team=_TEAM,
        scratch=scratch,
    )


def _on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    vectors = 4 * round_up(call["A"].shape[1], target.lanes) + 2 * target.lanes
    yield _launch(call, target, target.lanes, scratch=4 * target.lanes * vectors)


def _on_gpu(call: Call, target: Target) -> Iterator[Launch]:
    """Two numbers of the state a lane give a single sequence enough warps to hide their latency."""
    state_size = call["A"].shape[1]
    parts = min(32, max(4, 1 << (ceil_div(state_size, 2) - 1).bit_length()))
    channels, each = _TEAM // parts, ceil_div(state_size, parts)
    tile = 64 if state_size <= 16 else 32 if state_size <= 64 else 16
    scratch = 4 * (3 * channels + 2 * each * parts) * (tile + 4)
    yield _launch(call, target, channels, scratch, each=each, tile=tile, resident=3)


KERNELS = tuple(
    Kernel(op, name, "tuned", launches, device)
    for op in ("selective_scan", "_scan_in_place")
    for name, launches, device in (("vector", _on_cpu, "cpu"), ("lanes", _on_gpu, "gpu"))
)
