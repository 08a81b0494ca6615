"""The blocks of GGUF's quantized types, and the arrays of a weight that they hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weights.decoding import powers_of_two
from kernmill.runtime.weights.formats import FORMATS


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


def _q4_1(d: Any, m: Any, qs: Any) -> dict[str, Any]:
    return _q4_0(d, qs) | {"mins": -_half(m)}


def _q5_1(d: Any, m: Any, qh: Any, qs: Any) -> dict[str, Any]:
    return _q5_0(d, qh, qs) | {"mins": -_half(m)}


def _q8_0(d: Any, qs: Any) -> dict[str, Any]:
    return {"codes": qs ^ 0x80, "scales": _half(d)}


def _mxfp4(e: Any, qs: Any) -> dict[str, Any]:
    return {"codes": _fields(qs, 4, 16), "scales": powers_of_two(e)}


def _nvfp4(e: Any, qs: Any) -> dict[str, Any]:
    scales = np.where(e == 0x7F, 0, e & 0x7F).view(ml_dtypes.float8_e4m3fn)  # Its NaN means 0.
    return {"codes": _fields(qs, 4, 8), "scales": scales}


def _q2_k(both: Any, qs: Any, d: Any, dmin: Any) -> dict[str, Any]:
    found = {"codes": _fields(qs, 2, 32), "scales": both & 15, "mins": both >> 4}
    return found | {"super_scales": _half(d), "super_mins": _half(dmin)}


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


def _q5_k(d: Any, dmin: Any, scales: Any, mins: Any, rest: Any, qh: Any, qs: Any) -> dict[str, Any]:
    found = _q4_k(d, dmin, scales, mins, rest, qs)
    return found | {"codes": found["codes"] | _fields(qh, 1, 32) << 4}


def _q6_k(ql: Any, qh: Any, scales: Any, d: Any) -> dict[str, Any]:
    codes = _fields(ql, 4, 64) | _fields(qh, 2, 32) << 4
    return {"codes": codes, "scales": scales.view(np.int8), "super_scales": _half(d)}


def _iq4_xs(d: Any, high: Any, low: Any, qs: Any) -> dict[str, Any]:
    scales = (_fields(low, 4, 1) | _fields(high, 2, 1) << 4).view(np.int8) - 32
    return {"codes": _fields(qs, 4, 16), "scales": scales, "super_scales": _half(d)}


class Block(NamedTuple):
    number: int  # In files, and in engines' calls.
    values: int
    fields: tuple[int, ...]  # Their bytes.
    unpack: Callable[..., dict[str, Any]]
    format: str

    @property
    def size(self) -> int:
        return sum(self.fields)

    def type(self, *shape: int) -> WeightType:
        plain: dict[str, Any] = {"group": self.values, "scale": "f16"}
        return WeightType(self.format, shape, **{} if FORMATS[self.format].group else plain)

    def arrays(self, rows: Any) -> dict[str, Any]:
        """From rows of bytes, as `layouts.encode` takes them."""
        fields = np.split(rows.reshape(-1, self.size), np.cumsum(self.fields[:-1]), axis=1)
        return {name: a.reshape(len(rows), -1) for name, a in self.unpack(*fields).items()}


# The engines' adapters also read these in place, by templates/compat/gemm/gguf.h.j2.
BLOCKS = {
    "Q4_0": Block(2, 32, (2, 16), _q4_0, "int4"),
    "Q5_0": Block(6, 32, (2, 4, 16), _q5_0, "int5"),
    "Q8_0": Block(8, 32, (2, 32), _q8_0, "int8"),
    "Q3_K": Block(11, 256, (32, 64, 8, 4, 2), _q3_k, "q3_k"),
    "Q4_K": Block(12, 256, (2, 2, 4, 4, 4, 128), _q4_k, "q4_k"),
    "Q5_K": Block(13, 256, (2, 2, 4, 4, 4, 32, 128), _q5_k, "q5_k"),
    "Q6_K": Block(14, 256, (128, 64, 16, 2), _q6_k, "q6_k"),
    "IQ4_NL": Block(20, 32, (2, 16), _q4_0, "iq4_nl"),
    "MXFP4": Block(39, 32, (1, 16), _mxfp4, "mxfp4"),
}
FILE_BLOCKS = BLOCKS | {
    "Q4_1": Block(3, 32, (2, 2, 16), _q4_1, "q4_1"),
    "Q5_1": Block(7, 32, (2, 2, 4, 16), _q5_1, "q5_1"),
    "Q2_K": Block(10, 256, (16, 64, 2, 2), _q2_k, "q2_k"),
    "IQ4_XS": Block(23, 256, (2, 2, 4, 128), _iq4_xs, "iq4_xs"),
    "NVFP4": Block(40, 64, (4, 32), _nvfp4, "nvfp4"),
}
