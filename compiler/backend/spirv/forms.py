"""Forms of torch's ops from which IREE makes working SPIR-V: maps, gathers and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from kernmill.compiler.backend.lower import Lowered, lower_graph
from kernmill.compiler.backend.spirv import dispatches
from kernmill.compiler.frontend.views import Sizes
from kernmill.compiler.passes import stand_ins
from kernmill.errors import CompileError

aten = torch.ops.aten
Body = Callable[..., Sequence[Tensor]]
_FP8 = torch.float8_e4m3fn


def lower(body: Body, inputs: Sequence[Any], name: str, shown: str) -> Lowered:
    """An op's definition, whose `inputs` are as a region's. The conformance cases prove these."""

    def with_forms(*values: Any) -> Sequence[Tensor]:
        with _Forms():
            return body(*values)

    return lower_graph(lambda: _decomposed(with_forms, inputs), name, shown, dispatches.form)


def _decomposed(body: Body, inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """The function as a graph of the ops that torch-mlir knows, with none in place."""

    def decompose(function: Callable[..., Any]) -> torch.fx.GraphModule:
        pure = torch.func.functionalize(function)
        table = {**get_decomposition_table(), **_DECOMPOSITIONS}
        return make_fx(pure, decomposition_table=table)(*examples)

    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes), enable_python_dispatcher(), torch.no_grad():
        examples = stand_ins.make(inputs, shapes, Sizes())
        module = decompose(body)
        if any(map(_is_in_place, module.graph.nodes)):  # A decomposition brought one in.
            module = decompose(module)
    if any(size.is_number for size in shapes.replacements.values()):
        raise CompileError("one of its ops takes only static sizes")
    for node in module.graph.find_nodes(op="call_function", target=aten.empty_strided.default):
        # Strides mean nothing from here on, and torch-mlir cannot compute dynamic ones.
        node.target, node.args = aten.empty.memory_format, node.args[:1]
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _is_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


class _Forms(TorchFunctionMode):
    """For what a table of decompositions cannot see, or would see again in its own result."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.einsum:
            return _einsum(*args)
        if function is torch.div and not kwargs and all(map(_is_f32, args)):
            return _quotient(*args)
        if function is Tensor.float and args[0].dtype == _FP8:  # IREE reads one NaN as -480.
            return torch.threshold(args[0].float(), -480.0, math.nan)
        if function is Tensor.to and args[-1] is _FP8:
            return _rounded(args[0].float()).to(_FP8)
        return function(*args, **(kwargs or {}))


def _is_f32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    """A GPU's own may be 2.5 ulp off, and so on the wrong side of a tie between fp8 numbers.

    Near one, `rough` is that tie, and its products with the two parts of y are exact.
    """
    rough = (x / y * 2.0**10 + 0.5).floor() * 2.0**-10
    high = y.half().abs().float()  # Without the abs, IREE drops both conversions.
    better = rough + (x - rough * high - rough * (y - high)) / y
    return better.where((rough != 0) & (better.abs() < math.inf), x / y)


def _rounded(x: Tensor) -> Tensor:
    """IREE makes zero of a number that rounds up to the least normal one."""
    return x.where(x.abs() >= 2.0**-6, (x * 2.0**9).round() * 2.0**-9)


def _einsum(equation: str, *operands: Tensor) -> Tensor:
    """For one summed axis. Unlike a batched product, it fuses with a gather of its operands."""
    given, kept = equation.split("->")
    (summed,) = set(given) - set(kept + ",")
    order = kept + summed

    def aligned(labels: str, x: Tensor) -> Tensor:
        x = x.permute([labels.index(label) for label in order if label in labels])
        return x[tuple(slice(None) if label in labels else None for label in order)]

    left, right = map(aligned, given.split(","), operands)
    return (left * right).sum(-1)


def _first_in_order(x: Tensor, count: int, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """A stable sort, in which each element counts those before it. NaN is the largest."""
    x = x.movedim(dim, -1)
    index = torch.arange(x.shape[-1], dtype=torch.int32)
    own, other = x[..., None], x[..., None, :]
    high, low = (other, own) if descending else (own, other)
    beats = (high > low) | (high.isnan() & ~low.isnan())
    ties = (own == other) | (own.isnan() & other.isnan())
    ranks = (beats | (ties & (index < index[:, None]))).sum(-1, dtype=torch.int32)
    found = ranks[..., None, :] == torch.arange(count, dtype=torch.int32)[:, None]
    order = index.where(found, 0).amax(-1).long()
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return _first_in_order(x, x.shape[dim], dim, descending)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _first_in_order(x, k, dim, largest)


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    """torch-mlir's own has only four digits of the root of 2 / pi."""
    if approximate == "none":
        return NotImplemented
    y = x.float()
    return (y * torch.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * y * y * y))).to(x.dtype)


def _view(x: Tensor, shape: Sequence[Any]) -> Any:
    """In joining two dynamic axes, torch-mlir takes one of them for 1, unless it joins all."""
    dynamic = sum(isinstance(size, torch.SymInt) for size in x.shape)
    return x.reshape(-1).view(shape) if dynamic > 1 and len(shape) > 1 else NotImplemented


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.__rshift__.Tensor: torch.bitwise_right_shift,
    aten.gelu.default: _gelu,
    aten.view.default: _view,
    aten._unsafe_view.default: aten.view.default,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
}
