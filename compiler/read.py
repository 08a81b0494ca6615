"""Stage 2: from torch's trace to a `Graph`.

Each tensor becomes a view of a storage, so in-place ops need no functionalization: they are calls
that write a view. Runs of pure torch ops between calls become regions.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernmill.compiler import aliasing, indexing, small_sizes, views
from kernmill.compiler.calls import append_call
from kernmill.compiler.function import Function
from kernmill.compiler.graph import Graph, Output, Ref, Region
from kernmill.compiler.specs import OPS
from kernmill.compiler.trace import Trace
from kernmill.errors import UnsupportedError
from kernmill.runtime.dtypes import DTYPES, FLOATS, TensorType, short_name
from kernmill.runtime.manifest import ScalarParameter, TensorParameter
from kernmill.runtime.weight import parse_descriptor
from kernmill.templates.operands import Packed, Real, Storage, View, dense_strides
from kernmill.templates.symbolic import Size, symbol

_EMPTY = ("empty", "empty_like", "new_empty", "empty_strided")
_RELABELS = ("detach_", "requires_grad_", "squeeze_", "unsqueeze_", "t_", "transpose_")
_PLACEMENT = ("device", "pin_memory", "layout", "non_blocking")


class _Root(NamedTuple):
    """The first tensor to use some memory, as torch traced it and as it lies at run time."""

    storage: Storage
    tensor: Tensor
    actual_strides: tuple[Size, ...] | None = None  # None: as traced.


def read(function: Function, trace: Trace) -> Graph:
    graph = Graph(function.name, list(function.parameters), function.positional)
    graph.returns, graph.kernel = trace.returns, function.kernel
    reader, inputs = _Reader(graph), iter(trace.inputs.items())
    nodes, constants = trace.program.graph_module.graph, trace.program.constants
    for node in nodes.nodes:
        if node in constants:
            reader.captured(node, constants[node])
        elif node.op == "placeholder":
            reader.argument(node, *next(inputs))
        elif node.op == "call_function":
            reader.instruction(node)
    returned: Any = nodes.output_node().args[0]
    graph.returned = [reader.view(node) for node in returned]
    reader.close_region()
    aliasing.note_strides(graph, trace.program, trace.inputs, trace.strides_read)
    graph.autocast = next((str(n.target) for n in nodes.nodes if _may_autocast(n)), None)
    graph.checks += small_sizes.checks(trace, reader.sizes.names)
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


def _schema(node: Node) -> Any:
    """None unless the node is one of torch's ops."""
    return getattr(node.target, "_schema", None)


def _by_name(node: Node) -> dict[str, Any]:
    names = (argument.name for argument in _schema(node).arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    args = {formal.name: formal.default_value for formal in _schema(node).arguments}
    args |= _by_name(node)
    return args.get("train") is not False and args.get("dropout_p") != 0


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.sizes = graph, views.Sizes()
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
        shape, strides, offset = self.sizes.layout(tensor)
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
        value, schema = node.meta.get("val"), _schema(node)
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
            if source in self._refs and name in _RELABELS:
                self.close_region()
            elif source in self._refs:
                self._refs[node] = self._refs[source] if self._is_alias(node) else self._add(node)
        elif schema is None:
            raise UnsupportedError(f"a compiled function cannot use {node.target}")
        elif _is_random(node):
            raise UnsupportedError(
                f"a compiled function cannot draw random numbers, as {name} does"
            )
        elif name in _EMPTY:
            self._fresh(node)
        elif name in indexing.GATHERS:
            self._call(indexing.gather(name, self._arguments(node), self._fresh(node)))
        elif schema.is_mutable:
            self._mutation(node, name)
        elif any(argument.name in ("index", "indices") for argument in schema.arguments):
            _refuse_indexing(name)
        elif not self._linear(node, name):
            self._refs[node] = self._add(node)
            if isinstance(value, Tensor):
                self._define(node)

    def _is_view(self, node: Node, source: Node, tensor: Tensor, name: str) -> bool:
        mutable = name and _schema(node).is_mutable and name not in _RELABELS
        root = self._roots.get(source)
        return (
            not mutable and root is not None and views.memory(tensor) == views.memory(root.tensor)
        )

    def _is_alias(self, view: Node) -> bool:
        """Whether a view changes nothing, as `x[:]`. Not every torch release records those."""
        tensors = view.meta["val"], view.all_input_nodes[0].meta["val"]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        return self.sizes.layout(tensors[0]) == self.sizes.layout(tensors[1])

    def _number(self, node: Node, name: str) -> None:
        """Sizes are read from the trace where they are used, and assertions are dropped."""
        if name in ("item", "_local_scalar_dense"):
            if node.args[0] not in self._scalars:
                raise UnsupportedError(
                    "a compiled function cannot read a tensor's value; an op's scalar must be a"
                    " constant or one of the function's own arguments, unchanged"
                )
            self._scalars[node] = self._scalars[node.args[0]]  # type: ignore[index]
        elif name and _schema(node).is_mutable:
            raise UnsupportedError(f"a compiled function cannot use {node.target}")

    def _item(self, node: Node, source: Node) -> None:
        """One of several results."""
        if source in self._refs:
            self._refs[node] = self._add(node)
            self._define(node)
        else:
            result = source.meta["results"][node.args[1]]
            self._roots[node] = _Root(result.storage, node.meta["val"])

    def _arguments(self, node: Node) -> dict[str, Any]:
        def convert(value: Node) -> Any:
            if isinstance(value.meta["val"], Tensor):
                return self.view(value)
            return self._scalars[value] if value in self._scalars else self._size(value)

        return dict(torch.fx.map_arg(_by_name(node), convert))

    def _size(self, node: Node) -> Size:
        if not isinstance(value := node.meta["val"], torch.SymInt | int):
            raise UnsupportedError(
                f"a compiled function can compute only integers from sizes: {value}"
            )
        return self.sizes(value)

    def _kernmill_op(self, node: Node, name: str) -> None:
        op, args, value = OPS[name], self._arguments(node), node.meta.get("val")
        for weight in op.quantizable:
            if descriptor := args.get(f"{weight}_descriptor"):
                buffers = (args[weight], *args[f"{weight}_buffers"])
                args[weight] = Packed(*parse_descriptor(descriptor), buffers)
        if isinstance(value, Tensor):
            results = [self._fresh(node)]
        else:
            results = node.meta["results"] = [self._dense(tensor) for tensor in value or ()]
        self.close_region()
        append_call(self._graph, op, args, results)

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
        formals = _schema(node).arguments
        changed = [f for f in formals if f.alias_info and f.alias_info.is_write]
        if len(changed) != 1:
            raise UnsupportedError(f"a compiled function cannot use {node.target}")
        target: Any = node.kwargs.get(changed[0].name) or node.args[0]
        if target in self._scalars:
            raise UnsupportedError("a float argument cannot be updated in place: write x = x + y")
        self._roots[node], destination = self._roots[target], self.view(target)
        self._graph.flag(destination.storage, written=True, pinned=True)
        if name in indexing.SCATTERS:
            self._call(indexing.scatter(name, self._arguments(node)))
            return
        if any(formal.name in ("index", "indices") for formal in formals):
            _refuse_indexing(name)
        source = self._arguments(node)["src"] if name == "copy_" else None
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
        kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACEMENT}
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
        if any(shape[axis] != 1 and strides[axis] != stride for axis, stride in due):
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

    def _call(self, call: Any) -> None:
        self.close_region()
        self._graph.steps.append(call)

    def close_region(self) -> None:
        if self._region.instructions:
            self._graph.steps.append(self._region)
        self._region, self._refs = Region(), {}


def _refuse_indexing(name: str) -> None:
    known = ", ".join((*indexing.GATHERS, *indexing.SCATTERS))
    raise UnsupportedError(f"{name} has no bounds-checked form; those that have one are {known}")
