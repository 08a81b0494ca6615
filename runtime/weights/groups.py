"""Columns that each name their group, as GPTQ's `g_idx` has them, sorted into equal groups."""

import math
from typing import Any

import numpy as np

_TUNED_SIZES = (16, 32, 64, 128)
_SCALE_IN_CODES = 6  # A group's scale and zero point take as much room as so many codes.


class Grouping:
    """`of_column` is [experts, K]. Groups of unequal sizes are cut up, and repeat their scales."""

    def __init__(self, of_column: Any) -> None:
        k, order = of_column.shape[1], np.argsort(of_column, kind="stable")
        ordered = np.take_along_axis(of_column, order, -1)
        counts = np.stack([np.bincount(own, minlength=ordered.max() + 1) for own in ordered])
        size = math.gcd(*(np.nonzero(np.diff(ordered))[1] + 1).tolist())
        if size % _TUNED_SIZES[0] and size < counts.max():
            size, order, ordered = _padded(order, ordered, counts)
        self._picks, stored = ordered[:, :: size or k], order.shape[1]
        self.permutation = None if stored == k and (order == np.arange(k)).all() else order
        self.fields: dict[str, Any] = {  # Of the WeightType.
            "group": size or None,
            "permuted": self.permutation is not None,
            "padded_k": stored if stored > k else None,
        }

    def arranged(self, expert: int, rows: dict[str, Any]) -> dict[str, Any]:
        """From the codes of each column, and the other arrays' entries for each group."""
        columns = slice(None) if self.permutation is None else self.permutation[expert]
        picks = self._picks[expert]
        return {name: a[:, columns if name == "codes" else picks] for name, a in rows.items()}


def _padded(order: Any, ordered: Any, counts: Any) -> tuple[int, Any, Any]:
    """Fill groups up with gaps of -1, to multiples of a size that tuned kernels take.

    A layer that is cut along K needs this, since it has a random share of each group.
    """
    rooms = {size: -(-counts // size) * size for size in _TUNED_SIZES}
    size = min(rooms, key=lambda size: rooms[size].sum() * (1 + _SCALE_IN_CODES / size))
    shape = len(order), rooms[size].sum(1).max()
    columns, groups = np.full(shape, -1), np.zeros(shape, np.int64)
    for expert, (room, own) in enumerate(zip(rooms[size], ordered, strict=True)):
        gaps = room - counts[expert]
        places = np.arange(len(own)) + (gaps.cumsum() - gaps)[own]
        columns[expert, places], groups[expert, places] = order[expert], own
    return size, columns, groups


def places_of(permutation: Any, k: int) -> Any:
    """Where each column's code is stored. The gaps are -1, and so sort first."""
    return np.argsort(permutation)[..., -k:]
