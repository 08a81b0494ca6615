"""The types of GGUF's tensors."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.formats._floats import powers_of_two
from kernmill.formats._raw import Raw
from kernmill.runtime import arrays
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.weight import Weight


def _fields(data: Any, bits: int, run: int) -> Any:
    """In each run of bytes the lowest fields of all come first, then the next ones."""
    runs = data.reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _half(data: Any) -> Any:
    return np.ascontiguousarray(data).view(np.float16)


def _q4_0(d: Any, qs: Any) -> dict[str, Any]:
    return {"codes": _fields(qs, 4, 16), "scales": _half(d)}


def _q5_0(d: Any, qh: Any, qs: Any) -> dict[str, Any]:
    return {"codes": _fields(qs, 4, 16) | _fields(qh, 1, 1) << 4, "scales": _half(d)}


def _q8_0(d: Any, qs: Any) -> dict[str, Any]:
    return {"codes": qs ^ 0x80, "scales": _half(d)}


def _mxfp4(e: Any, qs: Any) -> dict[str, Any]:
    return {"codes": _fields(qs, 4, 16), "scales": powers_of_two(e)}


def _q3_k(hm: Any, qs: Any, low: Any, high: Any, d: Any) -> dict[str, Any]:
    scales = (_fields(low, 4, 8) | _fields(high, 2, 4) << 4).view(np.int8) - 32
    codes = _fields(qs, 2, 32) | _fields(hm, 1, 32) << 2
    return {"codes": codes, "scales": scales, "super_scales": _half(d)}


def _q4_k(d: Any, dmin: Any, scales: Any, mins: Any, rest: Any, qs: Any) -> dict[str, Any]:
    return {
        "codes": _fields(qs, 4, 32),
        "scales": np.hstack((scales & 63, rest & 15 | scales >> 6 << 4)),
        "mins": np.hstack((mins & 63, rest >> 4 | mins >> 6 << 4)),
        "super_scales": _half(d),
        "super_mins": _half(dmin),
    }


def _q5_k(*fields: Any) -> dict[str, Any]:
    *head, qh, qs = fields
    found = _q4_k(*head, qs)
    return found | {"codes": found["codes"] | _fields(qh, 1, 32) << 4}


def _q6_k(ql: Any, qh: Any, scales: Any, d: Any) -> dict[str, Any]:
    codes = _fields(ql, 4, 64) | _fields(qh, 2, 32) << 4
    return {"codes": codes, "scales": scales.view(np.int8), "super_scales": _half(d)}


class Block(NamedTuple):
    values: int
    fields: tuple[int, ...]  # Their bytes.
    unpack: Callable[..., dict[str, Any]]
    format: str
    options: dict[str, Any] = {}  # noqa: RUF012


_BY_32 = {"group": 32, "scale": "f16"}
BLOCKS = {
    "Q4_0": Block(32, (2, 16), _q4_0, "int4", _BY_32),
    "Q5_0": Block(32, (2, 4, 16), _q5_0, "int5", _BY_32),
    "Q8_0": Block(32, (2, 32), _q8_0, "int8", _BY_32),
    "Q3_K": Block(256, (32, 64, 8, 4, 2), _q3_k, "q3_k"),
    "Q4_K": Block(256, (2, 2, 4, 4, 4, 128), _q4_k, "q4_k"),
    "Q5_K": Block(256, (2, 2, 4, 4, 4, 32, 128), _q5_k, "q5_k"),
    "Q6_K": Block(256, (128, 64, 16, 2), _q6_k, "q6_k"),
    "MXFP4": Block(32, (1, 16), _mxfp4, "mxfp4"),
}
DENSE = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


def from_gguf(data: Any, type: str, shape: Sequence[int]) -> Any:
    """The bytes of a GGUF tensor as a `Weight` [N, K] or [E, N, K].

    `type` is a name such as "Q4_K". "F32", "F16" and "BF16" give a tensor that views `data`.
    """
    name = getattr(type, "name", type)  # The `gguf` package's own enum serves too.
    if not isinstance(name, str) or name not in (*DENSE, *BLOCKS):
        raise UnsupportedError("type: " + _unknown("GGUF type", name, (*DENSE, *BLOCKS)))
    family, facts = arrays.describe("data", data)
    if facts.dtype != "u8":
        raise ArgumentError(f"data: expected dtype u8, got {facts.dtype}")
    if np.ndim(shape) != 1 or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise ArgumentError(f"shape: expected positive sizes, got {shape!r}")
    shape = [int(size) for size in shape]
    if (size := math.prod(facts.shape)) != (due := size_of(name, shape)):
        raise ArgumentError(f"data: expected {due} bytes for {name} {shape}, got {size}")
    if name in BLOCKS:
        return _from_blocks(Raw("data", data.reshape(*shape[:-1], -1), "u8"), BLOCKS[name])
    dtype = DTYPES[DENSE[name]].long_name
    element = dtype if family is arrays.NUMPY else getattr(sys.modules["torch"], dtype)
    return data.reshape(-1).view(element).reshape(shape)


def size_of(name: str, shape: Sequence[int]) -> int:
    """In bytes."""
    if name in DENSE:
        return math.prod(shape) * DTYPES[DENSE[name]].size
    block = BLOCKS[name]
    if len(shape) not in (2, 3) or shape[-1] % block.values:
        raise ArgumentError(
            f"shape: expected [N, K] or [E, N, K], where K is a multiple of {block.values} for"
            f" {name}, got {list(shape)}"
        )
    return math.prod(shape) // block.values * sum(block.fields)


def _from_blocks(raw: Raw, block: Block) -> Weight:
    size = sum(block.fields)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        blocks = raw.first[expert, rows].reshape(-1, size)
        found = block.unpack(*np.split(blocks, np.cumsum(block.fields[:-1]), axis=1))
        return {name: array.reshape(rows.stop - rows.start, -1) for name, array in found.items()}

    k = raw.columns // size * block.values
    return raw.weight(raw.type(block.format, raw.rows, k, **block.options), source)
