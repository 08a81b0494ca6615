"""Makes the `Call` of a kernmill op: checks it, and gives its kernels operands they can take."""

from collections.abc import Mapping
from typing import Any

from kernmill.compiler.frontend.indexing import copy
from kernmill.compiler.graph import Graph
from kernmill.compiler.specs import Op
from kernmill.errors import ArgumentError
from kernmill.runtime.artifact.manifest import Check
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Real, View, temporary
from kernmill.templates.symbolic import to_expr


def append_call(graph: Graph, op: Op, given: Mapping[str, Any], results: list[View]) -> None:
    """`results` are the op's results in order, but for outputs that are among the arguments."""
    args = {name: given.get(name, p.default) for name, p in op.signature.parameters.items()}
    types = {k: v.type if isinstance(v, View | Packed) else v for k, v in args.items()}
    found = op.infer(types | dict.fromkeys(op.hooks))
    for expected, actual, message in found.deferred:
        if (check := Check(to_expr(expected), to_expr(actual), message)) not in graph.checks:
            graph.checks.append(check)
    args.update(zip((r for r in found.results if args.get(r) is None), results, strict=True))
    for name in op.scalars:
        args[name] = _scalar(op, name, args[name], found.sizes)

    writes = (*(name for name in op.writes if args[name] is not None), *found.results)
    afterwards = []
    for name, view in list(args.items()):
        if not isinstance(view, View):
            continue
        if name in (*writes, *op.pinned):
            graph.flag(view.storage, pinned=True)
        if name in op.pinned and view.storage.name:
            graph.pinned.add(view)
        if name in writes:
            graph.flag(view.storage, written=True)
        strided = bool(view.shape) and view.strides[-1] != 1 and view.shape[-1] != 1
        if strided and name in (*op.writes, *op.pinned):
            raise ArgumentError(
                f"{op.name}: {name}: expected a contiguous last axis, got strides"
                f" {list(view.strides)}; caches and weights are never copied"
            )
        if strided or (name in op.outputs and _may_clobber_input(op, name, args)):
            args[name] = temporary(view.dtype, *view.shape)
            if name in writes:
                afterwards.append(copy(args[name], view))
            else:
                graph.steps.append(copy(view, args[name]))
    graph.steps += Call(op.name, args, writes), *afterwards


def _scalar(op: Op, name: str, value: Any, sizes: Mapping[str, Any]) -> Any:
    scalar = op.scalars[name]
    if value is None and scalar.default:
        value = scalar.default(sizes)
    if not isinstance(value, int | float):
        return value
    if scalar.positive and not value > 0:
        raise ArgumentError(f"{op.name}: {name}: expected a positive number, got {value!r}")
    return Real.of(value) if scalar.type == "f32" else min(int(value), 2**31 - 1)


def _may_clobber_input(op: Op, output: str, args: Mapping[str, Any]) -> bool:
    out, may_be = args[output], op.out_may_be if output == "out" else None
    read = [v for name, v in args.items() if name != output and not (name == may_be and v == out)]
    read += [view for name in op.hooks if args[name] for view in args[name].views()]
    return any(isinstance(view, View) and view.storage is out.storage for view in read)
