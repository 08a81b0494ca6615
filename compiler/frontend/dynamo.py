"""Stage 1 for a graph of torch.compile.

It is traced again with torch.compile's own symbols. So whatever this trace assumes of a size
becomes one of the guards that torch.compile tests before each call.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._guards import TracingContext
from torch.autograd import grad_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kernmill.compiler.frontend.aliasing import Strides
from kernmill.compiler.frontend.flex import as_paged_attention
from kernmill.compiler.frontend.function import Function
from kernmill.compiler.frontend.trace import Trace, Traced
from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.manifest import TensorParameter
from kernmill.runtime.dtypes import DTYPES, TensorType, short_name

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Retraced(NamedTuple):
    function: Function
    trace: Trace
    device: torch.device
    examples: dict[str, int]  # This call's values of the dynamic sizes.
    select: Callable[[Sequence[Any]], list[Tensor]]  # The function's arguments, from the graph's.
    finish: Callable[[Sequence[Any], list[Tensor]], list[Any]]  # The graph's results.


def retrace(module: fx.GraphModule, strided: Container[str] = ()) -> Retraced:
    """The inputs named in `strided` claim not to be contiguous."""
    _refuse_autocast(module)
    _guard_hooks()
    _detach_data(module)
    _fix_floats(module)
    nodes = module.graph.find_nodes(op="placeholder")
    given: list[Any] = [node.meta["example_value"] if node.users else None for node in nodes]
    orders = {n: _order(value) for n, value in enumerate(given) if isinstance(value, Tensor)}
    returned = fx.map_arg(module.graph.output_node().args[0], lambda n: n.meta.get("example_value"))
    device = _device(module)
    with TracingContext.get().fake_mode, torch.no_grad():  # type: ignore[union-attr]
        tensors = [
            torch.empty([given[n].shape[a] for a in order], dtype=given[n].dtype, device=device)
            for n, order in orders.items()
        ] or [torch.empty(1, device=device)]  # It tells the runtime where results go.
        numbers = {n: _source(v, tensors) for n, v in enumerate(given) if isinstance(v, _SYMBOLIC)}

        def body(*arguments: Tensor) -> list[Tensor]:
            values = [numbers[n](arguments) if n in numbers else v for n, v in enumerate(given)]
            for (n, order), tensor in zip(orders.items(), arguments, strict=False):
                values[n] = _permute(tensor, sorted(range(len(order)), key=order.__getitem__))
            named = {f"input{n}": tensor for n, tensor in enumerate(arguments)}
            with Strides(named, strided), as_paged_attention():
                return [result for result in module(*values) if isinstance(result, Tensor)]

        traced = make_fx(body, pre_dispatch=True)(*tensors)
        constants = _constants(traced)
    _fix_weights(traced)
    inputs, examples = _types(tensors)
    parameters = tuple(TensorParameter(name, kind) for name, kind in inputs.items())
    returns = ("list", *range(len(traced.graph.output_node().args[0])))  # type: ignore[arg-type]
    anchor = [] if orders else [torch.empty(1, device=device)]
    return Retraced(
        Function("graph", parameters, len(parameters), traced),
        Trace(Traced(traced, constants), inputs, returns, []),
        device,
        examples,
        lambda args: anchor or [_permute(args[n], order) for n, order in orders.items()],
        _finisher(nodes, returned),
    )


def disables_grad(module: fx.GraphModule) -> bool:
    """Whether a graph does all its work inside `torch.no_grad()`, or the like."""
    enabled, scopes = True, []
    for node in module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = bool(node.args[0])
        elif node.target is grad_mode._enter_inference_mode:
            scopes.append(node.args[0])
        elif node.target is grad_mode._exit_inference_mode:
            scopes.pop()
        elif node.op.startswith("call") and enabled and not any(scopes[-1:]):
            return False
    return True


def _refuse_autocast(module: fx.GraphModule) -> None:
    inside = any(
        node.target is torch.amp.autocast_mode._enter_autocast for node in module.graph.nodes
    )
    if inside or torch._C._is_any_autocast_enabled():
        raise UnsupportedError("the kernmill backend does not apply autocast: convert the model")


def _guard_hooks() -> None:
    """By default torch.compile does not notice when a module gets its first hook."""
    for guard in list(TracingContext.get().guards_context.dynamo_guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _detach_data(module: fx.GraphModule) -> None:
    """A tracer loses sight of a tensor at `.data`."""
    for node in module.graph.nodes:
        if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            node.target = torch.detach


def _device(module: fx.GraphModule) -> torch.device:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {value.device for value in values if isinstance(value, Tensor)}
    if len(devices) > 1:
        raise UnsupportedError(f"expected tensors on one device, got {sorted(map(str, devices))}")
    return next(iter(devices), torch.device("cpu"))


def _fix_floats(module: fx.GraphModule) -> None:
    """torch.compile passes a float as an f64 tensor. Here it is a constant, under a guard."""
    for node in module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and node.meta["grapharg"].pass_arg_as_tensor:
            for item in [user for user in node.users if user.target == "item"]:
                item.op, item.target = "call_function", float
                item.args = (guard_scalar(item.meta["example_value"]),)
            if not node.users:
                del node.meta["example_value"]
    module.recompile()


def _order(tensor: Tensor) -> list[int]:
    """Its axes, with the contiguous one last, so that a transposed argument is never copied."""
    axes = list(range(tensor.dim()))
    unit = [a for a in axes if str(tensor.stride(a)) == "1" and str(tensor.shape[a]) != "1"]
    return sorted(axes, key=lambda axis: [axis] == unit[-1:])


def _permute(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if not order or order == sorted(order) else tensor.permute(order)


def _source(number: Any, tensors: list[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
    """Where to read a symbolic number. One that is no tensor's size is fixed by a guard."""
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr == number.node.expr:
                return lambda arguments: arguments[index].shape[axis]
    value = guard_scalar(number)
    return lambda arguments: value


def _constants(traced: fx.GraphModule) -> dict[fx.Node, Tensor]:
    constants = {}
    for node in [node for node in traced.graph.nodes if node.op == "get_attr"]:
        if isinstance(value := getattr(traced, str(node.target)), Tensor):
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
            constants[node] = getattr(value, "constant", value)
    return constants


def _fix_weights(traced: fx.GraphModule) -> None:
    """With `dynamic=True` even the sizes of weights and heads are symbols, but kernels fix them."""
    for node in traced.graph.nodes:
        if node.target is aten.scaled_dot_product_attention.default:
            for shape in (operand.meta["val"].shape for operand in node.args[:3]):
                for size in (shape[-1], *shape[1:-2][-1:]):
                    guard_scalar(size)
        elif node.target in (aten.linear.default, aten.matmul.default, aten.mm.default):
            source = node.args[1]
            if node.target is not aten.linear.default:  # Of `x @ w.T`, only a transposed argument.
                transposed = source.meta["val"].dim() == 2 and _order(source.meta["val"]) == [1, 0]
                source = source.all_input_nodes[0] if transposed and source.args else None
            if source and source.op == "placeholder":
                for size in source.meta["val"].shape:
                    guard_scalar(size)


def _types(tensors: list[Tensor]) -> tuple[dict[str, TensorType], dict[str, int]]:
    """The arguments' types, and examples of their dynamic sizes. These must be plain symbols."""
    sizes: list[Any] = [n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)]
    for size in sizes:
        if not size.node.expr.free_symbols <= {other.node.expr for other in sizes}:
            guard_scalar(size)
    names: dict[Any, str] = {}
    examples = {}

    def label(size: Any) -> int | str:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        name = names.setdefault(size.node.expr, f"size{len(names)}")
        if size.node.hint is not None:
            examples[name] = size.node.hint
        return name

    for tensor in tensors:
        if short_name(tensor.dtype) not in DTYPES:
            raise UnsupportedError(f"a compiled function cannot take tensors of {tensor.dtype}")
    kinds = (TensorType(short_name(t.dtype), tuple(map(label, t.shape))) for t in tensors)
    return {f"input{number}": kind for number, kind in enumerate(kinds)}, examples


def _finisher(nodes: list[fx.Node], returned: Any) -> Callable[[Sequence[Any], Any], list[Any]]:
    """A graph may also return numbers, which it computes from its integer arguments."""
    if all(isinstance(value, Tensor) for value in returned):
        return lambda args, tensors: tensors
    given = enumerate(node.meta.get("example_value") for node in nodes)
    symbols = {value.node.expr: n for n, value in given if isinstance(value, torch.SymInt)}
    plan = [
        Tensor if isinstance(v, Tensor) else v.node.expr if isinstance(v, _SYMBOLIC) else v
        for v in returned
    ]

    def finish(args: Sequence[Any], tensors: list[Tensor]) -> list[Any]:
        known, remaining = {symbol: args[n] for symbol, n in symbols.items()}, iter(tensors)

        def result(item: Any) -> Any:
            if hasattr(item, "free_symbols"):
                return sympy_interp(PythonReferenceAnalysis, known, item)
            return next(remaining) if item is Tensor else item

        return list(map(result, plan))

    return finish
