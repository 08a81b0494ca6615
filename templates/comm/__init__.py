"""Collectives among the ranks of one host. Each is one template for CPUs and GPUs alike."""

from collections.abc import Iterator
from typing import NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import SMS, Call, Kernel, Launch
from kernmill.templates.symbolic import ceil_div, least, most

MOST_RANKS = 16
_OPS = ("_all_reduce", "_all_gather", "_broadcast")
_FAULTS = {
    "MISMATCH": "collective: the ranks differ in the operation, the dtype or the size",
    "LATE": "collective: a rank did not arrive within the timeout",
    "ENDED": "collective: the process of a rank has ended",
}


class Geometry(NamedTuple):
    """All of a GPU's channels must run at once, since each waits for the same one on other GPUs."""

    channels: int
    slot_bytes: int
    channel_bytes: int  # The least work that is worth another channel.
    one_shot_bytes: int  # The most that a rank reads from its peers to sum in one step.

    @property
    def region_bytes(self) -> int:
        return 4096 + self.channels * (4096 + 2 * self.slot_bytes)


_OF_A_GPU = Geometry(32, slot_bytes=128 << 10, channel_bytes=8 << 10, one_shot_bytes=1 << 20)
GEOMETRY = {
    "cpu": Geometry(16, slot_bytes=64 << 10, channel_bytes=256 << 10, one_shot_bytes=64 << 10),
    "cuda": _OF_A_GPU,
    "hip": _OF_A_GPU,
}


def _launches(call: Call, target: Target) -> Iterator[Launch]:
    x, geometry = call["x"], GEOMETRY[target.device]
    wanted = ceil_div(x.size * DTYPES[x.dtype].size, geometry.channel_bytes)
    channels = most(1, least(wanted, geometry.channels))
    if target.device != "cpu":  # With an SM each, they all run at once.
        channels = least(channels, SMS)
    yield call.launch(
        f"comm/{call.op.lstrip('_')}.cc.j2",
        channels,
        args={"channels": channels},
        constants={
            "geometry": geometry,
            "most_ranks": MOST_RANKS,
            "ranks": call["link"].shape[0] - 1,
            "kind": _OPS.index(call.op) << 8 | list(DTYPES).index(x.dtype),
            "uneven": True,  # Threads take channels one by one, as their peers' threads do.
        },
        faults=_FAULTS,
        team=512,
    )


KERNELS = tuple(Kernel(op, "exchange", "tuned", _launches) for op in _OPS)
