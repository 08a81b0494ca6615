"""Stage 2: from torch's trace to a `Graph`.

Each tensor becomes a view of a storage, so in-place ops need no functionalization: they are calls
that write a view. Runs of pure torch ops between calls become regions.
"""

import operator
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, has_free_unbacked_symbols

from kernmill.compiler.frontend import aliasing, indexing, small_sizes, views
from kernmill.compiler.frontend.calls import append_call
from kernmill.compiler.frontend.function import Function
from kernmill.compiler.frontend.nodes import PLACEMENT, admit, by_name, schema_of, tags_of
from kernmill.compiler.frontend.read_hooks import Hooks
from kernmill.compiler.frontend.trace import Trace
from kernmill.compiler.graph import Graph, Output, Ref, Region
from kernmill.compiler.specs import OPS
from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.manifest import ScalarParameter, TensorParameter
from kernmill.runtime.dtypes import DTYPES, FLOATS, TensorType, short_name
from kernmill.runtime.weight import parse_descriptor
from kernmill.templates.operands import Packed, Real, Storage, View, dense_strides
from kernmill.templates.symbolic import Size, symbol

_EMPTY = ("empty", "empty_like", "new_empty", "empty_strided")
_RELABELS = ("detach_", "requires_grad_", "squeeze_", "unsqueeze_", "t_", "transpose_")


class _Root(NamedTuple):
    """The first tensor to use some memory, as torch traced it and as it lies at run time."""

    storage: Storage
    tensor: Tensor
    actual_strides: tuple[Size, ...] | None = None  # None: as traced.


def read(function: Function, trace: Trace) -> Graph:
    # A float may be infinite or NaN, until it is found to be an op's scalar.
    parameters = [
        replace(p, finite=False) if isinstance(p, ScalarParameter) else p
        for p in function.parameters
    ]
    graph = Graph(function.name, parameters, function.positional)
    graph.returns, graph.kernel = trace.returns, function.kernel
    reader, inputs = _Reader(graph), iter(trace.inputs.items())
    nodes, constants = trace.program.graph_module.graph, trace.program.constants
    for node in nodes.nodes:
        if node in constants:
            reader.captured(node, constants[node])
        elif node.op == "placeholder":
            reader.argument(node, *next(inputs))
        elif node.op == "call_function" and not reader.hooks.take(node):
            admit(node)
            reader.instruction(node)
    returned: Any = nodes.output_node().args[0]
    graph.returned = [reader.view(node) for node in returned]
    reader.close_region()
    aliasing.note_strides(graph, trace.program, trace.inputs, trace.strides_read)
    graph.autocast = next((str(n.target) for n in nodes.nodes if _may_autocast(n)), None)
    graph.checks[:0] = *small_sizes.checks(trace, reader.sizes.names), *reader.sizes.checks
    return graph


def _may_autocast(node: Node) -> bool:
    """Whether autocast has a rule for an op, or perhaps for those that it is made of."""
    if getattr(node.target, "namespace", None) != "aten":
        return False
    op: Any = node.target
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    computes = not any(result.alias_info for result in op._schema.returns)
    is_composite = has("CompositeImplicitAutograd") and isinstance(node.meta.get("val"), Tensor)
    return has("AutocastCPU") or has("AutocastCUDA") or (is_composite and computes)


def _dtype(tensor: Tensor) -> str:
    if (name := short_name(tensor.dtype)) not in DTYPES:
        raise UnsupportedError(f"a compiled function cannot hold tensors of dtype {name}")
    return name


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.sizes, self.hooks = graph, views.Sizes(), Hooks()
        self._roots: dict[Node, _Root] = {}
        self._scalars: dict[Node, Any] = {}
        self._literals: dict[Node, Tensor] = {}
        self._region = Region()
        self._refs: dict[Node, Ref] = {}  # The nodes that the open region computes.

    def argument(self, node: Node, name: str, declared: TensorType) -> None:
        parameter = next((p for p in self._graph.parameters if p.name == name), None)
        if isinstance(parameter, ScalarParameter):
            value = symbol(f"{name}.value")
            self._scalars[node] = Real(value) if parameter.type == "f32" else value
            return
        tensor = node.meta["val"]
        for size, label in zip(tensor.shape, declared.shape, strict=True):
            if isinstance(label, str):
                self.sizes.name(size, label)
        storage = Storage(declared.dtype, tuple(map(self.sizes, tensor.shape)), name)
        outer = (symbol(f"{name}.stride{axis}") for axis in range(tensor.dim() - 1))
        strides = (*outer, 1) if parameter and tensor.dim() else None  # A Weight's are dense.
        self._roots[node] = _Root(storage, tensor, strides)
        self._graph.arguments[name] = self.view(node)

    def captured(self, node: Node, value: Any) -> None:
        """A closure's tensor becomes one more parameter. So does a literal, but for a number."""
        lift = torch.ops.aten.lift_fresh_copy.default
        fresh = node.op != "call_function" and all(user.target is lift for user in node.users)
        if fresh and value.numel() == 1:
            self._literals[node] = value
            return
        name = f"captured.{len(self._graph.captured)}"
        kind = TensorType(_dtype(node.meta["val"]), tuple(value.shape))
        self._graph.captured.append(value)
        self._graph.parameters.append(TensorParameter(name, kind))
        self.argument(node, name, kind)

    def view(self, node: Node) -> View:
        if node in self._scalars:
            return self._store(self._region.add(torch.clone, self._operand(node)), node.meta["val"])
        (storage, root, actual), tensor = self._roots[node], node.meta["val"]
        if tensor.dtype != root.dtype:
            raise UnsupportedError("a compiled function cannot view a tensor as another dtype")
        shape, strides, offset = self.sizes.layout(tensor, root)
        _, traced, start = self.sizes.layout(root)
        view = View(storage, shape, strides, offset - start)
        if actual is None:
            return view
        if (shape, strides, offset) == (storage.shape, traced, start):
            return View(storage, shape, actual)
        if restated := views.restate(view, traced, actual):
            return restated
        if not root.is_contiguous():
            raise UnsupportedError("a tensor from a closure must be contiguous to be reshaped")
        self._graph.flag(storage, dense=True)
        return view

    def instruction(self, node: Node) -> None:
        value, schema = node.meta.get("val"), schema_of(node)
        namespace, _, name = (schema.name if schema else "").partition("::")
        source = node.args[0] if node.args and isinstance(node.args[0], Node) else None
        first = value[0] if isinstance(value, list | tuple) and value else value
        if namespace == "kernmill":
            self._kernmill_op(node, name)
        elif source in self._literals:
            literal = self._literals[source]
            shape, number = list(literal.shape), literal.item()
            self._refs[node] = self._region.add(torch.full, shape, number, dtype=literal.dtype)
            self._define(node)
        elif not isinstance(first, Tensor):
            self._number(node, name)
        elif node.target is operator.getitem and source not in self._roots:
            assert source is not None
            self._item(node, source)
        elif source and self._is_view(node, source, first, name):
            self._roots[node] = self._roots[source]
            if name == "as_strided":
                self._check_window(node)
            if source in self._refs and name in (*_RELABELS, "as_strided"):
                self.close_region()
            elif source in self._refs:
                self._refs[node] = self._refs[source] if self._is_alias(node) else self._add(node)
        elif schema is None:
            raise UnsupportedError(f"a compiled function cannot use {node.target}")
        elif name in _EMPTY:
            self._fresh(node)
        elif name in indexing.GATHERS and indexing.serves(name, args := self._arguments(node)):
            self._call(indexing.gather(name, args, self._fresh(node)))
        elif schema.is_mutable:
            self._mutation(node, name)
        elif not self._linear(node, name):
            self._refs[node] = self._add(node)
            if isinstance(value, Tensor):
                self._define(node)

    def _is_view(self, node: Node, source: Node, tensor: Tensor, name: str) -> bool:
        mutable = name and schema_of(node).is_mutable and name not in _RELABELS
        if mutable or source not in self._roots:
            return False
        return views.memory(tensor) == views.memory(self._roots[source].tensor)

    def _check_window(self, node: Node) -> None:
        """`as_strided` addresses memory, and may reach only that of its own tensor."""
        root, view = self._roots[node], self.view(node)
        if root.actual_strides and by_name(node).get("storage_offset") is not None:
            raise UnsupportedError("as_strided cannot reach into an argument by a storage_offset")
        shape, strides, offset = self.sizes.layout(node.meta["val"])
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        room = sympy.expand(View.whole(view.storage).size - 1 - offset - reach)
        if 0 not in shape and not room.is_nonnegative:
            raise UnsupportedError("as_strided may reach beyond its tensor's memory")

    def _is_alias(self, view: Node) -> bool:
        """Whether a view changes nothing, as `x[:]`. Not every torch release records those."""
        tensors = view.meta["val"], view.all_input_nodes[0].meta["val"]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        return self.sizes.layout(tensors[0]) == self.sizes.layout(tensors[1])

    def _number(self, node: Node, name: str) -> None:
        """Sizes are read from the trace where they are used."""
        if name in ("item", "_local_scalar_dense"):
            if node.args[0] not in self._scalars:
                raise UnsupportedError(
                    "a compiled function cannot read a tensor's value; an op's scalar must be a"
                    " constant or one of the function's own arguments, unchanged"
                )
            self._scalars[node] = self._scalars[node.args[0]]  # type: ignore[index]
        elif name == "_assert_scalar":
            condition = node.args[0].meta["val"]  # type: ignore[union-attr]
            if has_free_symbols(condition) and not has_free_unbacked_symbols(condition):
                self._graph.checks.append(self.sizes.check(condition.node.expr, self._graph.name))
        elif name == "_assert_async":
            self._add(node)
        elif name and schema_of(node).is_mutable:
            raise UnsupportedError(f"a compiled function cannot use {node.target}")

    def _item(self, node: Node, source: Node) -> None:
        """One of several results."""
        if source in self._refs:
            self._refs[node] = self._add(node)
            # Those of `meshgrid` are views, each of its own input.
            memory = views.memory(node.meta["val"])
            roots = filter(None, map(self._roots.get, source.all_input_nodes))
            if root := next((root for root in roots if views.memory(root.tensor) == memory), None):
                self._roots[node] = root
            else:
                self._define(node)
        else:
            result = source.meta["results"][node.args[1]]
            self._roots[node] = _Root(result.storage, node.meta["val"])

    def _arguments(self, node: Node, without: Container[str] = ()) -> dict[str, Any]:
        named = {name: value for name, value in by_name(node).items() if name not in without}
        return dict(torch.fx.map_arg(named, self._argument))

    def _argument(self, node: Node) -> Any:
        if isinstance(node.meta["val"], Tensor):
            return self.view(node)
        return self._scalars[node] if node in self._scalars else self._size(node)

    def _size(self, node: Node) -> Size:
        if not isinstance(value := node.meta["val"], torch.SymInt | int):
            raise UnsupportedError(
                f"a compiled function can compute only integers from sizes: {value}"
            )
        return self.sizes(value)

    def _kernmill_op(self, node: Node, name: str) -> None:
        op, value = OPS[name], node.meta.get("val")
        args = self._arguments(node, without=op.hooks)
        for key in op.hooks:
            if result := by_name(node).get(key):
                args[key] = self.hooks.region(result, self._hook_operand)
        for weight in op.quantizable:
            if descriptor := args.get(f"{weight}_descriptor"):
                buffers = (args[weight], *args[f"{weight}_buffers"])
                args[weight] = Packed(*parse_descriptor(descriptor), buffers)
        for key, source in by_name(node).items():
            if key in op.scalars and isinstance(source, Node) and source in self._scalars:
                self._restrict(self._scalars[source], op.scalars[key].positive)
        if isinstance(value, Tensor):
            results = [self._fresh(node)]
        else:
            results = node.meta["results"] = [self._dense(tensor) for tensor in value or ()]
        self.close_region()
        append_call(self._graph, op, args, results)

    def _hook_operand(self, node: Node) -> Any:
        return self._scalars[node] if node in self._scalars else self._argument(node)

    def _restrict(self, scalar: Any, positive: bool) -> None:
        """An op's scalar is checked as in a call of the op itself."""
        name = str(scalar.bits if isinstance(scalar, Real) else scalar).removesuffix(".value")
        for index, p in enumerate(self._graph.parameters):
            if isinstance(p, ScalarParameter) and p.name == name:
                restricted = replace(p, finite=True, positive=p.positive or positive)
                self._graph.parameters[index] = restricted

    def _linear(self, node: Node, name: str) -> bool:
        """Send torch's products with a weight to our own kernels."""
        if name not in ("linear", "matmul", "mm"):
            return False
        x, weight, *bias = self._arguments(node).values()
        if name != "linear":
            weight = View(weight.storage, weight.shape[::-1], weight.strides[::-1], weight.offset)
        static = len(weight.shape) == 2 and all(isinstance(size, int) for size in weight.shape)
        if not static or weight.strides[1] != 1 or x.dtype not in FLOATS:
            return False
        if bias and bias[0] is not None and bias[0].shape != weight.shape[:1]:
            return False
        self.close_region()
        args = dict(zip(("x", "weight", "bias"), (x, weight, *bias), strict=False))
        append_call(self._graph, OPS["linear"], args, [self._fresh(node)])
        return True

    def _mutation(self, node: Node, name: str) -> None:
        formals = schema_of(node).arguments
        changed = [f for f in formals if f.alias_info and f.alias_info.is_write]
        if len(changed) != 1 or torch.Tag.inplace_view in tags_of(node):
            raise UnsupportedError(f"a compiled function cannot use {node.target}")
        target: Any = node.kwargs.get(changed[0].name) or node.args[0]
        if target in self._scalars:
            raise UnsupportedError("a float argument cannot be updated in place: write x = x + y")
        self._roots[node], destination = self._roots[target], self.view(target)
        self._graph.flag(destination.storage, written=True, pinned=True)
        if name in indexing.SCATTERS and indexing.serves(name, args := self._arguments(node)):
            self._call(*indexing.scatter(name, args))
            return
        source = self._arguments(node)["src"] if name == "copy_" else None
        if source == destination:  # As after `x[:n] += y`.
            self.close_region()  # What follows reads the target's memory.
            return
        if not source or source.dtype != destination.dtype or source.storage is destination.storage:
            draft = self._region.add(torch.clone, self._operand(target))
            source = self._store(self._add(node, {target: draft}), node.meta["val"])
        self._call(indexing.copy(source, destination))

    def _operand(self, node: Node) -> Any:
        """A node's value inside the open region."""
        if node in self._refs:
            return self._refs[node]
        if node in self._scalars:
            return self._region.input(self._scalars[node])
        if isinstance(node.meta["val"], Tensor):
            return self._region.input(self.view(node))
        size = self._size(node)
        return size if isinstance(size, int) else self._region.input(size)

    def _add(self, node: Node, substitutes: dict[Node, Ref] | None = None) -> Ref:
        kwargs = {key: value for key, value in node.kwargs.items() if key not in PLACEMENT}
        args = tuple(torch.device("cpu") if isinstance(a, torch.device) else a for a in node.args)
        known = substitutes or {}
        args, kwargs = torch.fx.map_arg((args, kwargs), lambda n: known.get(n) or self._operand(n))
        return self._region.add(node.target, *args, **kwargs)

    def _dense(self, tensor: Tensor) -> View:
        return View.whole(Storage(_dtype(tensor), tuple(map(self.sizes, tensor.shape))))

    def _fresh(self, node: Node) -> View:
        """New memory, laid out as torch would lay it out."""
        shape, strides, _ = self.sizes.layout(node.meta["val"])
        order = views.memory_order(strides)
        storage = Storage(_dtype(node.meta["val"]), tuple(shape[axis] for axis in order))
        due = zip(order, dense_strides(storage.shape), strict=True)
        if 0 not in shape and any(shape[a] != 1 and strides[a] != stride for a, stride in due):
            raise UnsupportedError(f"{node.target} gives a tensor that is not dense")
        self._roots[node] = _Root(storage, node.meta["val"])
        return View(storage, shape, strides)

    def _define(self, node: Node) -> None:
        view = self._fresh(node)
        order = views.memory_order(view.strides)
        self._region.outputs.append(Output(self._refs[node], order, view.storage))

    def _store(self, value: Ref, like: Tensor) -> View:
        view = self._dense(like)
        self._region.outputs.append(Output(value, tuple(range(like.dim())), view.storage))
        return view

    def _call(self, *calls: Any) -> None:
        self.close_region()
        self._graph.steps += calls

    def close_region(self) -> None:
        if self._region.instructions:
            self._graph.steps.append(self._region)
        self._region, self._refs = Region(), {}
