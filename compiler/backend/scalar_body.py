"""Prints a region's elementwise primitives as C++, for a kernel's hook.

A float of any dtype is an `F`, and templates/common/elementwise.h.j2 has its functions. Code with
other dtypes also needs lanes.h.j2 there, and `I` for a 32-bit integer.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from kernmill.compiler.graph import Ref, Region
from kernmill.runtime.dtypes import FLOATS

aten = torch.ops.aten
SCALARS = {"f64": "double", "i64": "i64", **dict.fromkeys(FLOATS, "float")}  # Any other is an int.
_TYPES = {"float": "F", "int": "I", "i64": "Lanes<I, i64>", "double": "Lanes<I, double>"}
_FUNCTIONS = aten.abs, aten.sqrt, aten.floor, aten.ceil, aten.round  # These take an f64 too.
_FUNCTIONS_OF_F32 = aten.erf, aten.exp, aten.expm1, aten.log, aten.log1p, aten.tanh
TRANSCENDENTAL = {op.default for op in _FUNCTIONS_OF_F32}
_ARITHMETIC = {aten.add.Tensor: "+", aten.sub.Tensor: "-", aten.mul.Tensor: "*"}
_COMPARISONS = {aten.lt.Tensor: "<", aten.le.Tensor: "<=", aten.ne.Tensor: "!="}
_OPERATORS = {
    **_ARITHMETIC,
    **_COMPARISONS,
    aten.div.Tensor: "/",
    aten.div.Tensor_mode: "/",
    aten.bitwise_and.Tensor: "&",
    aten.bitwise_or.Tensor: "|",
    aten.bitwise_xor.Tensor: "^",
    aten.bitwise_left_shift.Tensor: "<<",
    aten.bitwise_right_shift.Tensor: ">>",
}
_FORMS = {
    **{op: f"{{}} {operator} {{}}" for op, operator in _OPERATORS.items()},
    **{op.default: f"aten_{op.__name__}({{}})" for op in (*_FUNCTIONS, *_FUNCTIONS_OF_F32)},
    aten.atan2.default: "aten_copysign({}, {})",  # See `_signbit` in passes/aten/arithmetic.py.
    aten.neg.default: "-{}",
    aten.logical_not.default: "!{}",
    aten.where.self: "{} ? {} : {}",
}
_WIDE_FORMS = {aten.where.self: "choose({}, {}, {})", aten.abs.default: "wide_abs({})"}
_UNFUSED = {aten.add.Tensor: "add_unfused({}, {})", aten.sub.Tensor: "add_unfused({}, -{})"}
_LOGISTIC = "sigmoid", "silu"  # They divide by a number from 1 to 2, which needs no special case.
_CONVERSION, _CONSTANT = aten.to.dtype, aten.scalar_tensor.default


def scalar_type(dtype: str) -> str:
    return SCALARS.get(dtype, "int")


def type_of(dtype: str) -> str:
    return "auto" if dtype == "bool" else _TYPES[scalar_type(dtype)]


def obstacle(region: Region, value: Ref, dtypes: Iterable[str] = FLOATS) -> str | None:
    """What keeps one instruction from being printed for a hook that computes in `dtypes`."""
    function, dtype = region.instructions[value.number].function, region.types[value].dtype
    is_function = _FORMS.get(function, "").startswith("aten_")
    is_truth = dtype == "bool" and function in _FORMS
    if not is_truth and (dtype not in dtypes or (is_function and dtype not in FLOATS)):
        return f"computes in {dtype}"
    is_known = function in _FORMS or function in (_CONVERSION, _CONSTANT)
    return None if is_known else "is no elementwise function that a hook has"


def result_as(dtype: str) -> str:
    """The first statement of a GEMM's hook, which rounds as the GEMM alone would have."""
    return f"const F result = {_conversion('acc', 'f32', dtype)};"


def statements(
    region: Region, values: Iterable[Ref], names: dict[Ref, str], contracts: bool = True
) -> Iterator[str]:
    """Of some values, in order. `names` has their operands, and gets them too.

    Unless it `contracts`, a GPU rounds each product before it adds it, as a CPU always does.
    """
    for value in values:
        function, dtype = region.instructions[value.number].function, region.types[value].dtype
        text = _expression(region, value, names, contracts)
        if function is _CONSTANT or text.isidentifier():
            names[value] = text
        else:
            name = names[value] = f"v{len(names)}"
            yield f"const {type_of(dtype)} {name} = {text};  // {region.origins[value]}"


def _expression(region: Region, value: Ref, names: Mapping[Ref, str], contracts: bool) -> str:
    (function, args, _), dtype = region.instructions[value.number], region.types[value].dtype
    refs = region.operands(value)
    operands, scalar = [names[ref] for ref in refs], scalar_type(dtype)
    if function is _CONSTANT:
        return f"{type_of(dtype)}({operands[0] if refs else _literal(args[0], scalar)})"
    source = region.dtype_of(refs[-1])
    if function is _CONVERSION:
        return _conversion(operands[0], source, dtype)
    if function is aten.div.Tensor and region.origins[value] in _LOGISTIC:
        return f"quick_quotient({', '.join(operands)})"
    if function in _ARITHMETIC and scalar in ("int", "i64"):
        unsigned = "u64" if scalar == "i64" else "u32"
        return f"wrapping_{function._opname}<{scalar}, {unsigned}>({', '.join(operands)})"
    if function in _UNFUSED and scalar == "float" and not contracts:
        return _UNFUSED[function].format(*operands)
    is_wide = scalar_type(source) in ("i64", "double")
    if is_wide and function in _WIDE_FORMS:
        return _WIDE_FORMS[function].format(*operands)
    text = _FORMS[function].format(*operands)
    return f"truth({text})" if is_wide and function in _COMPARISONS else text


def _conversion(operand: str, source: str, dtype: str) -> str:
    if dtype in ("f16", "bf16"):
        return f"aten_to_{dtype}({operand})"
    if source == "bool":
        return f"{operand} ? I(1) : I(0)"
    if dtype in ("i8", "u8", "i16"):  # It keeps its sign's bits. Widening a u8 drops them.
        return f"cast<int>(cast<{dtype.replace('u', 'i')}>({operand}))"
    is_same = scalar_type(source) == scalar_type(dtype)
    return operand if is_same else f"cast<{scalar_type(dtype)}>({operand})"


def _literal(number: Any, scalar: str) -> str:
    if scalar in ("int", "i64"):
        return str(number) if abs(number) < 2**31 else f"{scalar}({number % 2**64}ull)"
    with np.errstate(over="ignore"):
        rounded = np.float32(number) if scalar == "float" else number
    if math.isfinite(rounded):
        return f"{rounded!s}{'f' * (scalar == 'float')}"
    return "as_float(0x7fc00000)" if math.isnan(rounded) else str(rounded).upper()
