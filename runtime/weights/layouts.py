"""How a quantized weight's arrays lie in memory.

A layout's name is stored in artifacts, so its meaning never changes: a new order gets a new name.
Codes are unsigned, and narrow ones fill a byte from its low end.

- "plain": each array is [E, N, entries].
- The others cut an array into panels of 16 rows, and panels into blocks along K, each in the order
  of a `Tiling`: [E, panels, blocks, entries of a block]. Both edges are padded.
"""

import math
from typing import Any

import numpy as np

from kernmill.errors import UnsupportedError
from kernmill.runtime.dtypes import DTYPES, Part, TensorType, WeightType
from kernmill.runtime.weights import mma16, panel16
from kernmill.runtime.weights.tiling import PANEL as PANEL
from kernmill.runtime.weights.tiling import Tiling

PLAIN = "plain"
TILINGS = {"panel16.v1": panel16.tiling, "mma16.v1": mma16.tiling}


def tiling(weight: WeightType, layout: str, part: str = "codes") -> Tiling:
    if layout not in TILINGS:
        raise UnsupportedError(f"this release does not know the weight layout {layout!r}")
    return TILINGS[layout](weight, weight.parts[part])


def buffer_types(weight: WeightType, layout: str) -> dict[str, TensorType]:
    experts, n = math.prod(weight.shape[:-2]), weight.shape[-2]
    types = {}
    for name, part in weight.parts.items():
        outer, entries = [n], weight.entries(part)
        if layout != PLAIN:
            depth = tiling(weight, layout, name).depth
            outer, entries = [-(-n // PANEL), -(-entries // depth)], PANEL * depth
        length = -(-entries * part.bits // (8 * DTYPES[part.dtype].size))
        types[name] = TensorType(_buffer_dtype(part), (experts, *outer, length))
    return types | weight.extras


def encode(weight: WeightType, layout: str, rows: dict[str, Any]) -> dict[str, Any]:
    """Lay out some rows. Each part but "high" is given as [rows, entries], with whole codes."""
    if weight.bits > weight.low_bits:
        codes, low = rows["codes"], weight.low_bits
        rows = rows | {"codes": codes & (1 << low) - 1, "high": codes >> low}
    return {name: encode_part(weight, layout, name, rows[name]) for name in weight.parts}


def encode_part(weight: WeightType, layout: str, name: str, entries: Any) -> Any:
    part = weight.parts[name]
    entries = entries.astype(entry_dtype(part), copy=False)
    if layout != PLAIN:
        block = tiling(weight, layout, name)
        entries = block.tile(_pad(entries, PANEL, block.depth, part.padding))
    return _join(entries, part)


def decode(weight: WeightType, layout: str, stored: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `encode`, but for the rows that pad the last panel."""
    rows = {}
    for name, part in weight.parts.items():
        entries = stored[name].view(entry_dtype(part))
        entries = split_bits(entries, part.bits) if part.bits < 8 else entries
        if layout != PLAIN:
            entries = tiling(weight, layout, name).untile(entries)
        rows[name] = entries[:, : weight.entries(part)]
    if "high" in rows:
        rows["codes"] = rows["codes"] | rows.pop("high") << weight.low_bits
    return rows


def height(layout: str) -> int:
    """The rows that share an index of a buffer's second axis."""
    return 1 if layout == PLAIN else PANEL


def rows_of(buffer: Any, layout: str, expert: int, rows: slice) -> Any:
    """The part of a buffer that holds some rows, the first of which starts a panel."""
    unit = height(layout)
    return buffer[expert, rows.start // unit : -(-rows.stop // unit)]


def split_bits(data: Any, bits: int) -> Any:
    """Bytes as their fields of 1, 2, 4 or 8 bits, the lowest first."""
    words, count = data.astype(f"<u{8 // bits}", order="C"), 8 // bits
    while count := count // 2:  # Each step moves the upper half of every run of fields up.
        words |= words << count * (8 - bits)
    return words.view(np.uint8) & (1 << bits) - 1


def _buffer_dtype(part: Part) -> str:
    """torch can neither unpickle nor compare a tensor of fp8."""
    return "u8" if part.dtype == "fp8" else part.dtype


def entry_dtype(part: Part) -> str:
    return "uint16" if (part.dtype, part.bits) == ("u8", 16) else DTYPES[part.dtype].long_name


def _pad(array: Any, rows: int, columns: int, value: int = 0) -> Any:
    padding = ((0, -array.shape[0] % rows), (0, -array.shape[1] % columns))
    return np.pad(array, padding, constant_values=value) if np.any(padding) else array


def _join(entries: Any, part: Part) -> Any:
    if part.bits >= 8:
        return np.ascontiguousarray(entries).view(DTYPES[_buffer_dtype(part)].long_name)
    count = 8 // part.bits
    if entries.shape[-1] % count:
        entries = _pad(entries, 1, count)
    words = np.ascontiguousarray(entries).view(f"<u{count}")
    while count := count // 2:
        words = words | words >> count * (8 - part.bits)
    return words.astype(np.uint8)
