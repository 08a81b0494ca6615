"""Element types, and the types of tensors and quantized weights."""

import math
import sys
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from kernmill.errors import ArgumentError, _unknown
from kernmill.runtime.expr import Expr
from kernmill.runtime.weights.formats import FORMATS, SUPER_GROUP, Element, Format


class DType(NamedTuple):
    long_name: str  # As torch and NumPy spell it.
    size: int
    dlpack_code: int


DTYPES = {
    "f32": DType("float32", 4, 2),
    "f16": DType("float16", 2, 2),
    "bf16": DType("bfloat16", 2, 4),
    "fp8": DType("float8_e4m3fn", 1, 10),
    "e5m2": DType("float8_e5m2", 1, 12),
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


def viewed(array: Any, dtype: str) -> Any:
    """The bytes of a torch tensor or a NumPy array as another dtype."""
    name, is_numpy = DTYPES[dtype].long_name, hasattr(array, "astype")
    return array.view(name if is_numpy else getattr(sys.modules["torch"], name))


@dataclass(frozen=True)
class TensorType:
    """A size is a number, or the name of a dynamic size. A result's may be an expression."""

    dtype: str
    shape: tuple[Expr, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


# How `act_quant` scales activations, if not symmetrically and for each token and group.
INPUTS = ("token", "tensor", "static", "asymmetric", "tensor_asymmetric", "static_asymmetric")
_FLOAT_INPUTS = ("token", "tensor", "static", "power_of_two")


class Part(NamedTuple):
    """An array that has, in each row of a weight, an entry for every `step` columns."""

    name: str
    dtype: str
    bits: int
    step: int
    padding: int = 0

    @property
    def per(self) -> Literal["column", "group", "row"]:
        """What its entries belong to. Those of a row are applied by a GEMM's epilogue."""
        if self.name in ("codes", "high", "positions"):
            return "column"
        return "row" if self.name.startswith("row_") else "group"


@dataclass(frozen=True)
class WeightType:
    """A format of weights/formats.py, a shape, and what the format leaves to the weight."""

    format: str
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    group: int | None = None  # None: one group a row.
    symmetric: bool = True
    scale: str = "bf16"  # The dtype of a group's scale.
    sparse: bool = False  # Only two of every four columns have a code.
    permuted: bool = False  # The codes lie in another order than the columns that they stand for.
    zero_bias: int = 0  # Added to the stored zero points, so that one may be 256.
    inputs: str | None = None
    reduce_range: bool = False  # Its int8 values are -64 to 63.
    padded_k: int | None = None  # The stored columns, if a permutation has gaps that pad groups.

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise ArgumentError(_unknown("format", self.format, FORMATS))
        if len(self.shape) not in (2, 3) or not all(type(n) is int and n > 0 for n in self.shape):
            raise ArgumentError(
                f"weight: expected shape [N, K] or [E, N, K], got {list(self.shape)}"
            )
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise ArgumentError(f"group: expected a positive integer or None, got {self.group!r}")
        for name in ("symmetric", "sparse", "permuted", "reduce_range"):
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentError(f"{name}: expected True or False, got {value!r}")
        if self.padded_k is not None and not (
            self.permuted and type(self.padded_k) is int and self.padded_k > self.shape[-1]
        ):
            raise ArgumentError(
                f"padded_k: expected None, or more than K if permuted, got {self.padded_k!r}"
            )
        self._check_options(fixed := self.spec)
        if fixed.group:
            found = {"group": fixed.group, "scale": fixed.scale, "symmetric": not fixed.mins}
            for name, value in found.items():
                object.__setattr__(self, name, value)

    def _check_options(self, fixed: Format) -> None:
        def expect(name: str, *allowed: object) -> None:
            if (value := getattr(self, name)) not in allowed:
                listed = " or ".join(map(repr, allowed))
                raise ArgumentError(f"{name}: expected {listed} for {self.format}, got {value!r}")

        is_free = fixed.group is None
        is_int8 = is_free and fixed.element == Element(8)
        if not self.symmetric and not ((is_free and self.element.is_integer) or fixed.mins):
            raise ArgumentError(
                f"symmetric: expected True, since {self.format} has no zero point, got False"
            )
        if fixed.group:
            expect("group", fixed.group, None)
            expect("scale", *dict.fromkeys((fixed.scale, "bf16")))
        else:
            expect("scale", *FLOATS)
        if not (is_free and self.bits == 8):  # Dense floats of 16 bits are tensors.
            expect("sparse", self.bits == 16)
        if self.sparse and (self.group or not self.symmetric or self.permuted):
            raise ArgumentError(
                "sparse: expected one scale a row, and no zero point or permutation"
            )
        expect("zero_bias", *range(1 + (is_int8 and not self.symmetric)))
        if self.reduce_range and (not is_int8 or self.sparse or not self.symmetric):
            raise ArgumentError("reduce_range: expected False, unless for dense, symmetric int8")
        usable = INPUTS if self.element.is_integer else _FLOAT_INPUTS if self.bits <= 8 else ()
        expect("inputs", None, *usable)

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def element(self) -> Element:
        return self.spec.element

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def low_bits(self) -> int:
        """Those that the part "codes" holds. The part "high" has the others."""
        return 1 << self.bits.bit_length() - 1

    @property
    def zero(self) -> int:
        """The zero point, where the groups have none of their own."""
        return 1 << self.bits - 1 if self.element.is_integer and not self.spec.mins else 0

    @property
    def stored_k(self) -> int:
        return self.padded_k or self.shape[-1]

    @property
    def as_stored(self) -> "WeightType":
        """What activations meet once they are permuted."""
        return replace(self, shape=(*self.shape[:-1], self.stored_k), padded_k=None)

    @property
    def group_size(self) -> int:
        return min(self.group or self.stored_k, self.stored_k)

    @property
    def groups(self) -> int:
        return -(-self.stored_k // self.group_size)

    @property
    def act_group(self) -> int:
        """The columns of a quantized activation that share a scale."""
        k = self.stored_k
        if self.ungrouped_inputs:
            return k
        return min(SUPER_GROUP, k) if self.spec.super_scales else self.group_size

    @property
    def ungrouped_inputs(self) -> bool:
        return self.inputs not in (None, "power_of_two")

    @property
    def static_inputs(self) -> bool:
        return "static" in (self.inputs or "")

    @property
    def asymmetric_inputs(self) -> bool:
        return "asymmetric" in (self.inputs or "")

    @property
    def parts(self) -> dict[str, Part]:
        """The arrays that have a row for each of the weight's, in the order of its buffers."""

        def array(name: str, dtype: str, step: int) -> Part:
            return Part(name, dtype, 8 * DTYPES[dtype].size, step)

        k, group, mins = self.stored_k, self.group_size, self.spec.mins
        scales = array("scales", self.scale, group)
        scales = scales._replace(bits=4) if self.spec.paired else scales
        zero_bits = 4 if self.bits < 4 and group <= 16 else 8  # Where a byte would be much.
        candidates = (
            (True, Part("codes", "u8", self.low_bits, 2 if self.sparse else 1)),
            (True, scales),
            (not self.symmetric and not mins, Part("zeros", "u8", zero_bits, group)),
            (self.bits > self.low_bits, Part("high", "u8", self.bits - self.low_bits, 1)),
            (self.sparse, Part("positions", "u8", 4, 4, padding=0b0100)),
            (mins, scales._replace(name="mins")),
            (self.spec.super_scales, array("super_scales", "f16", SUPER_GROUP)),
            (mins and self.spec.super_scales, array("super_mins", "f16", SUPER_GROUP)),
            (self.spec.row_scales, array("row_scales", "f32", k)),  # A negative one divides.
            (self.asymmetric_inputs, array("row_sums", "f32", k)),
        )
        return {part.name: part for present, part in candidates if present}

    def entries(self, part: Part) -> int:
        """In a row. A sparse weight's last four columns may be partly padding."""
        k = self.stored_k
        return -(-k // 4) * 2 if self.sparse and part.name == "codes" else -(-k // part.step)

    def field_bits(self, part: Part) -> int:
        """An entry's width on disk, where codes are whole and zero points are as narrow."""
        return self.bits if part.name in ("codes", "high", "zeros") else part.bits

    @property
    def extras(self) -> dict[str, TensorType]:
        """The buffers after the parts, which are the same in every layout."""
        experts = math.prod(self.shape[:-2])
        candidates = (
            (self.permuted, "permutation", TensorType("i32", (experts, self.stored_k))),
            (self.static_inputs, "input_scale", TensorType("f32", (experts,))),
            (self.inputs == "static_asymmetric", "input_zero", TensorType("i32", (experts,))),
        )
        return {name: kind for present, name, kind in candidates if present}

    @property
    def options(self) -> dict[str, Any]:
        """The fields after `symmetric`, where they say more than the format does."""
        usual = {field.name: field.default for field in fields(self)[4:]}
        usual["scale"] = self.spec.scale or usual["scale"]
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

    def __str__(self) -> str:
        words = [f"{self.format}{list(self.shape)}"]
        if not self.spec.group:
            words += [f"group={self.group}"] * bool(self.group) + ["asymmetric"] * (
                not self.symmetric
            )
        words += [k if v is True else f"{k}={v}" for k, v in self.options.items()]
        return " ".join(words)
