"""Prints a region's elementwise primitives as C++, for a kernel's hook.

A float of any dtype is an `F`, and templates/common/elementwise.h.j2 has the functions.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from kernmill.compiler.graph import Ref, Region
from kernmill.runtime.dtypes import FLOATS

aten = torch.ops.aten
_FUNCTIONS = aten.abs, aten.erf, aten.exp, aten.sqrt, aten.tanh
_FORMS = {
    aten.add.Tensor: "{} + {}",
    aten.sub.Tensor: "{} - {}",
    aten.mul.Tensor: "{} * {}",
    aten.div.Tensor: "{} / {}",
    aten.neg.default: "-{}",
    aten.lt.Tensor: "{} < {}",
    aten.le.Tensor: "{} <= {}",
    aten.ne.Tensor: "{} != {}",
    aten.logical_not.default: "!{}",
    aten.bitwise_and.Tensor: "{} & {}",
    aten.bitwise_or.Tensor: "{} | {}",
    aten.bitwise_xor.Tensor: "{} ^ {}",
    aten.where.self: "{} ? {} : {}",
    **{op.default: f"aten_{op.__name__}({{}})" for op in _FUNCTIONS},
}
_CONVERSION, _CONSTANT = aten.to.dtype, aten.scalar_tensor.default


def obstacle(region: Region, value: Ref) -> str | None:
    """What keeps one instruction from being printed, given that its operands are."""
    function, dtype = region.instructions[value.number].function, region.types[value].dtype
    if dtype not in FLOATS and (dtype != "bool" or function not in _FORMS):
        return f"computes in {dtype}"
    is_known = function in _FORMS or function in (_CONVERSION, _CONSTANT)
    return None if is_known else "is no elementwise function that a hook has"


def statements(region: Region, values: Iterable[Ref], inputs: Mapping[Ref, str]) -> Iterator[str]:
    """Of some values, in order. They leave the last in `acc`."""
    names = dict(inputs)
    for number, value in enumerate(values):
        function, args, _ = region.instructions[value.number]
        dtype, operands = region.types[value].dtype, [names[a] for a in args if isinstance(a, Ref)]
        if function is _CONSTANT:
            names[value] = f"F({_literal(args[0])})"
        elif function is _CONVERSION and dtype == "f32":
            names[value] = operands[0]
        else:
            form = f"aten_to_{dtype}({{}})" if function is _CONVERSION else _FORMS[function]
            names[value], kind = f"v{number}", "auto" if dtype == "bool" else "F"
            yield f"const {kind} v{number} = {form.format(*operands)};  // {region.origins[value]}"
    yield f"acc = {names[value]};"


def _literal(number: float) -> str:
    with np.errstate(over="ignore"):
        rounded = np.float32(number)
    if math.isnan(rounded):
        return "as_float(0x7fc00000)"
    return f"{rounded!s}f".replace("inff", "INF")
