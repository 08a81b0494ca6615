"""Stage 5: torch-mlir lowers each region to a linalg function."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_any, tree_map, tree_map_only
from torch_mlir import fx, ir
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.passmanager import PassManager

from kernmill.compiler.graph import Ref, Region
from kernmill.compiler.opaque import torch_dtype
from kernmill.compiler.trace import EXAMPLE_SIZES, isolated
from kernmill.errors import CompileError
from kernmill.runtime.expr import Expr
from kernmill.templates.operands import Real, View
from kernmill.templates.symbolic import to_expr

aten = torch.ops.aten
Body = Callable[..., Sequence[torch.Tensor]]
Forms = dict[Any, Callable[..., Any]]  # Decompositions of torch's ops, before torch-mlir's own.
_PIPELINE = (
    "builtin.module(torchdynamo-export-to-torch-backend-pipeline,"
    "torch-backend-to-linalg-on-tensors-backend-pipeline)"
)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


@dataclass(frozen=True)
class Lowered:
    name: str
    torch_dialect: str
    linalg: str
    argument_types: tuple[str, ...]
    result_types: tuple[str, ...]


def lower(region: Region, name: str) -> Lowered:
    return lower_function(partial(run, region), region.inputs, name, region.body())


def lower_function(
    body: Body,
    inputs: Sequence[Any],
    name: str,
    shown: str,
    forms: Forms | None = None,
    finish: Callable[[Any], None] = lambda module: None,
) -> Lowered:
    """`inputs` are as a region's. `shown` stands for the function in an error."""

    def imported() -> Any:
        return fx.stateless_fx_import(_decomposed(body, inputs, forms or {}), model_name=name)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch-mlir's, about torch's pytrees.
            module = isolated(imported)
        with module.context, ir.Location.unknown():
            attributes = module.body.operations[0].attributes
            attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
            torch_dialect = str(module)
            PassManager.parse(_PIPELINE).run(module.operation)
            finish(module)
            function = next(o for o in module.body.operations if o.operation.name == "func.func")
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
            signature = ir.FunctionType(ir.TypeAttr(function.attributes["function_type"]).value)
            # The generic form: IREE cannot parse the short form of every op that torch-mlir has.
            linalg = function.operation.get_asm(use_local_scope=True, print_generic_op_form=True)
            types = (tuple(map(str, kinds)) for kinds in (signature.inputs, signature.results))
            return Lowered(name, torch_dialect, linalg, *types)
    except Exception as why:
        raise CompileError(f"torch-mlir cannot lower {shown}\n{str(why)[:2000]}") from why


def run(region: Region, *inputs: Any) -> tuple[torch.Tensor, ...]:
    values = {Ref("in", number): value for number, value in enumerate(inputs)}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Ref):
            return values[argument]
        return list(map(resolve, argument)) if isinstance(argument, list | tuple) else argument

    for number, (function, args, kwargs) in enumerate(region.instructions):
        keywords = {key: resolve(value) for key, value in kwargs.items()}
        values[Ref("value", number)] = _apply(function, resolve(args), keywords)
    return tuple(values[output.value].permute(output.order) for output in region.outputs)


def evaluate(expr: Expr, symbol: Callable[[str], Any]) -> Any:
    """A size as torch traces it."""
    if isinstance(expr, tuple):
        return _OPERATORS[expr[0]](*(evaluate(operand, symbol) for operand in expr[1:]))
    return symbol(expr) if isinstance(expr, str) else expr


def _decomposed(body: Body, inputs: Sequence[Any], forms: Forms) -> torch.fx.GraphModule:
    """The function as a graph of the ops that torch-mlir knows, with none in place."""

    def decompose(function: Callable[..., Any]) -> torch.fx.GraphModule:
        pure = torch.func.functionalize(function)
        return make_fx(pure, decomposition_table={**get_decomposition_table(), **forms})(*examples)

    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes), enable_python_dispatcher(), torch.no_grad():
        examples = _examples(inputs, shapes)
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


def _apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch-mlir takes u8 for signed in some ops, and crashes in others, so they run in i32."""

    def is_byte(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == torch.uint8

    def call_with(change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        changed_args, changed_kwargs = tree_map_only(torch.Tensor, change, (args, kwargs))
        return function(*changed_args, **changed_kwargs)

    if getattr(function, "is_view", False) or not tree_any(is_byte, (args, kwargs)):
        return function(*args, **kwargs)
    narrow = call_with(torch.clone)  # Only for its dtypes.
    wide = call_with(lambda tensor: tensor.int() if is_byte(tensor) else tensor)
    return tree_map(lambda value, like: value.to(like.dtype), wide, narrow)


def _examples(inputs: Sequence[Any], shapes: Any) -> list[Any]:
    symbols: dict[str, Any] = {}

    def symbol(name: str) -> Any:
        if name not in symbols:
            hint = (EXAMPLE_SIZES.get() or {}).get(name, 1009 + 2 * len(symbols))
            source = ConstantSource(f"size{len(symbols)}")
            created = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            symbols[name] = shapes.create_symintnode(created, hint=hint)
        return symbols[name]

    def example(operand: Any) -> Any:
        if isinstance(operand, View):
            shape = [evaluate(to_expr(n), symbol) for n in operand.shape]
            return torch.empty(shape, dtype=torch_dtype(operand.dtype))
        if isinstance(operand, Real):
            return torch.empty((), dtype=torch.float32)
        return evaluate(to_expr(sympy.sympify(operand)), symbol)

    return [example(operand) for operand in inputs]
