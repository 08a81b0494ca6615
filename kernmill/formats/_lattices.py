"""GGUF's types whose codes stand for several values each: the lattices of IQ1 to IQ3, and ternary.

The `gguf` package has their codebooks. Given a block whose own scale is 1, it decodes small
integers times a group's scale, and from those each value gets a code of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernmill.runtime.weights.formats import FORMATS
from kernmill.runtime.weights.ggml import Block
from kernmill.runtime.weights.layouts import split_bits

_ONE = np.ones(1, np.float16).view(np.uint8)


def _decoded(name: str, blocks: Any) -> Any:
    import gguf

    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])


def _take_scale(blocks: Any, at: int) -> Any:
    """Leaves 1 in its place."""
    scale = blocks[:, at : at + 2].copy().view(np.float16)
    blocks[:, at : at + 2] = _ONE
    return scale


def _take_scattered_scale(blocks: Any) -> Any:
    """IQ1_M's lies in the top nibbles of its last four words."""
    tops = blocks[:, 49::2]
    scale = (tops[:, ::2] >> 4 | tops[:, 1::2] & 0xF0).view(np.float16)
    tops[:] = tops & 15 | split_bits(_ONE, 4) << 4
    return scale


def _iq1_m_levels(blocks: Any) -> Any:
    words = np.ascontiguousarray(blocks[:, 48:]).view(np.uint16)
    return (words[..., None] >> np.arange(0, 12, 3) & 7).reshape(len(blocks), -1)


def _lattice(name: str, number: int, size: int, format: str, levels: Callable[..., Any]) -> Block:
    """A group's scale is twice its level, plus 1."""
    spec = FORMATS[format]
    assert spec.group and spec.element.unit
    group, unit, codes = spec.group, spec.element.unit, np.zeros(256, np.uint8)
    codes[np.int8(np.array(spec.element.table) / unit)] = np.arange(16)

    def unpack(stored: Any) -> dict[str, Any]:
        blocks, scales = stored.copy(), 2 * levels(stored).astype(np.int8) + 1
        scales = scales.repeat(256 // group // scales.shape[1], axis=1)
        overall = _take_scattered_scale(blocks) if name == "IQ1_M" else _take_scale(blocks, 0)
        units = _decoded(name, blocks).reshape(*scales.shape, group) / unit / scales[..., None]
        return {"codes": codes[units.astype(np.int8)], "scales": scales, "super_scales": overall}

    return Block(number, 256, (size,), unpack, format)


def _ternary(name: str, number: int, size: int) -> Block:
    """Its values reach from -1 to 2, which int2 holds with their signs turned."""

    def unpack(stored: Any) -> dict[str, Any]:
        scales = -_take_scale(blocks := stored.copy(), size - 2)
        return {"codes": (2 - _decoded(name, blocks)).astype(np.uint8), "scales": scales}

    return Block(number, 256, (size,), unpack, "int2")


_LATTICES: dict[str, tuple[int, int, str, Callable[..., Any]]] = {
    "IQ1_S": (19, 50, "iq2", lambda blocks: blocks[:, 35::2] >> 4 & 7),
    "IQ1_M": (29, 56, "iq2", _iq1_m_levels),
    "IQ2_XXS": (16, 66, "iq2", lambda blocks: blocks[:, 9::8] >> 4),
    "IQ2_XS": (17, 74, "iq2", lambda blocks: split_bits(blocks[:, 66:], 4)),
    "IQ2_S": (22, 82, "iq2", lambda blocks: split_bits(blocks[:, 74:], 4)),
    "IQ3_XXS": (18, 98, "iq3_xxs", lambda blocks: blocks[:, 69::4] >> 4),
    "IQ3_S": (21, 110, "iq3_s", lambda blocks: split_bits(blocks[:, 106:], 4)),
}
WIDENED = {name: _lattice(name, *fields) for name, fields in _LATTICES.items()}
WIDENED |= {"TQ1_0": _ternary("TQ1_0", 34, 54), "TQ2_0": _ternary("TQ2_0", 35, 66)}
