"""A call's operands as they lie on the device, where every array is dense."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy

from kernmill.compiler.graph import Graph
from kernmill.compiler.specs import OPS
from kernmill.compiler.specs.spec import Equality
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Storage, View, dense_strides
from kernmill.templates.symbolic import Size, plain


def flat(storage: Storage) -> View:
    return View(storage, (View.whole(storage).size,), (1,))


def on_device(call: Call, graph: Graph) -> Call:
    """Also gives one name to sizes that the runtime checks to be equal, as tracing needs."""
    strides = {
        stride: dense
        for view in graph.arguments.values()
        for stride, dense in zip(view.strides, dense_strides(view.shape), strict=True)
        if isinstance(stride, sympy.Symbol)
    }
    call = _restated(call, strides)
    while sizes := next(filter(None, map(_solved, equal_sizes(call))), None):
        call = _restated(call, sizes)
    return call


def equal_sizes(call: Call) -> list[Equality]:
    if call.op not in OPS:
        return []
    types = {k: v.type if isinstance(v, View | Packed) else v for k, v in call.args.items()}
    return OPS[call.op].infer(types).deferred


def _solved(equality: Equality) -> dict[Size, Size]:
    for a, b in ((equality.actual, equality.expected), (equality.expected, equality.actual)):
        if isinstance(a, sympy.Symbol) and not sympy.sympify(b).has(a):
            return {a: sympy.sympify(b)}
    return {}


def _restated(call: Call, sizes: Mapping[Size, Size]) -> Call:
    def restate(operand: Any) -> Any:
        if isinstance(operand, View):
            shape, strides = (tuple(map(restate, s)) for s in (operand.shape, operand.strides))
            return View(operand.storage, shape, strides, restate(operand.offset))
        return plain(operand.xreplace(sizes)) if isinstance(operand, sympy.Expr) else operand

    return replace(call, args={name: restate(operand) for name, operand in call.args.items()})
