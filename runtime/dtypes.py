"""Element types, and the types of tensors and quantized weights."""

from dataclasses import dataclass
from typing import NamedTuple

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.runtime.expr import Expr


class DType(NamedTuple):
    long_name: str  # As torch and NumPy spell it.
    size: int
    dlpack_code: int


DTYPES = {
    "f32": DType("float32", 4, 2),
    "f16": DType("float16", 2, 2),
    "bf16": DType("bfloat16", 2, 4),
    "fp8": DType("float8_e4m3fn", 1, 10),
    "i8": DType("int8", 1, 0),
    "i16": DType("int16", 2, 0),
    "i32": DType("int32", 4, 0),
    "i64": DType("int64", 8, 0),
    "u8": DType("uint8", 1, 1),
    "bool": DType("bool", 1, 6),
}
FLOATS = ("f32", "f16", "bf16")
FP8_MAX = 448.0
_SHORT_NAMES = {dtype.long_name: name for name, dtype in DTYPES.items()}


def short_name(dtype: object) -> str:
    """Our name for a torch or NumPy dtype. One that we lack keeps its own."""
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


@dataclass(frozen=True)
class TensorType:
    """A size is a number, or the name of a dynamic size. A result's may be an expression."""

    dtype: str
    shape: tuple[Expr, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


_BITS = {"int4": 4, "int8": 8, "fp8": 8}
_PLANNED_FORMATS = ("nvfp4", "mxfp4", "mxfp8")


@dataclass(frozen=True)
class WeightType:
    """Integer or e4m3 codes. Each group has a bf16 scale and, unless symmetric, a zero point."""

    format: str
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    group: int | None = None  # None: one group a row.
    symmetric: bool = True

    def __post_init__(self) -> None:
        if self.format in _PLANNED_FORMATS:
            known = ", ".join(_BITS)
            raise UnsupportedError(f"format: {self.format} is not in this release; use {known}")
        if not isinstance(self.format, str) or self.format not in _BITS:
            raise ArgumentError(_unknown("format", self.format, _BITS))
        if len(self.shape) not in (2, 3) or not all(type(n) is int and n > 0 for n in self.shape):
            raise ArgumentError(
                f"weight: expected shape [N, K] or [E, N, K], got {list(self.shape)}"
            )
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise ArgumentError(f"group: expected a positive integer or None, got {self.group!r}")
        if not isinstance(self.symmetric, bool):
            raise ArgumentError(f"symmetric: expected True or False, got {self.symmetric!r}")
        if self.format == "fp8" and not self.symmetric:
            raise ArgumentError("symmetric: expected True, since fp8 has no zero point, got False")

    @property
    def bits(self) -> int:
        return _BITS[self.format]

    @property
    def group_size(self) -> int:
        return min(self.group or self.shape[-1], self.shape[-1])

    @property
    def groups(self) -> int:
        return -(-self.shape[-1] // self.group_size)

    def __str__(self) -> str:
        group = f" group={self.group}" if self.group else ""
        return f"{self.format}{list(self.shape)}{group}{'' if self.symmetric else ' asymmetric'}"
