"""How definitions use indices that come from data, without a branch or a size that depends on them.

That keeps them traceable. While one is being compiled, its checks and stores go to `RECORDER`.
"""

from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from kernmill.errors import ArgumentError


class Recorder(Protocol):
    def expect(self, holds: Tensor, name: str, expected: str) -> None: ...

    def put(self, table: Tensor, slots: Tensor, rows: Tensor) -> None: ...


RECORDER: ContextVar[Recorder | None] = ContextVar("the call being compiled", default=None)


def expect(holds: Tensor, name: str, expected: str) -> Tensor:
    """Gives `holds`, because compiled code runs to its end before the call raises."""
    if recorder := RECORDER.get():
        recorder.expect(holds, name, expected)
    elif not holds.all():
        raise ArgumentError(f"{name}: expected {expected}, got a value out of that range")
    return holds


def checked(index: Tensor, limit: int, name: str, what: str) -> Tensor:
    """An index that is safe to look up. What -1 finds is to be masked."""
    index = index.long()
    return index.where(expect((index >= -1) & (index < limit), name, f"-1 or {what}"), -1)


def put(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Store rows in a view [blocks, block_size, ...] of a cache, but for those of slot -1."""
    blocks, block_size, *row = cache.shape
    slots = checked(slots, blocks * block_size, "slots", "a slot of the cache")
    rows = rows.view(rows.shape[0], *row)
    if recorder := RECORDER.get():
        recorder.put(cache, slots, rows)
    else:
        real = slots >= 0
        cache[slots[real] // block_size, slots[real] % block_size] = rows[real]


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
