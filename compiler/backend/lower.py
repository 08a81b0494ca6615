"""Stage 5: torch-mlir lowers each region's primitives to a linalg function."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch_mlir import fx, ir
from torch_mlir.passmanager import PassManager

from kernmill.compiler.backend.rewrites import rewritten
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.frontend.trace import isolated
from kernmill.compiler.graph import Ref, Region
from kernmill.errors import CompileError
from kernmill.runtime.dtypes import TensorType
from kernmill.templates.operands import Real, View

# torch-mlir would rewrite these as a `view`, whose dynamic axes it can mix up.
_PRIMITIVES = "{backend-legal-ops=aten.flatten.using_ints,aten.unflatten.int}"
_DTYPES = {"f64": torch.float64, "u8": torch.int8}  # See `convert` in passes/aten/conversions.py.


@dataclass(frozen=True)
class Lowered:
    name: str
    torch_dialect: str
    linalg: str
    argument_types: tuple[str, ...]
    result_types: tuple[str, ...]


def lower(region: Region, name: str, finish: Callable[[Any], None] | None = None) -> Lowered:
    lowered = lower_graph(lambda: _graph(region), name, region.summary(), finish, _PRIMITIVES)
    return replace(lowered, linalg=rewritten(lowered.linalg))


def lower_graph(
    make: Callable[[], torch.fx.GraphModule],
    name: str,
    shown: str,
    finish: Callable[[Any], None] | None = None,
    options: str = "",
) -> Lowered:
    """`shown` stands for the graph in an error. `finish` may change the lowered module."""
    pipeline = (
        f"builtin.module(torchdynamo-export-to-torch-backend-pipeline{options},"
        "torch-backend-to-linalg-on-tensors-backend-pipeline)"
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch-mlir's, about torch's pytrees.
            module = isolated(lambda: fx.stateless_fx_import(make(), model_name=name))
        with module.context, ir.Location.unknown():
            attributes = module.body.operations[0].attributes
            attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
            torch_dialect = str(module)
            PassManager.parse(pipeline).run(module.operation)
            if finish:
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


def _graph(region: Region) -> torch.fx.GraphModule:
    """For torch-mlir's importer, which reads a node's type from a fake tensor."""
    graph, shape_env, examples = torch.fx.Graph(), ShapeEnv(), dict[TensorType, torch.Tensor]()
    mode = FakeTensorMode(shape_env=shape_env)
    symbol = shape_env.create_symbol(2, ConstantSource("size"), DimDynamic.DYNAMIC)
    dynamic = shape_env.create_symintnode(symbol, hint=2)

    def typed(node: torch.fx.Node, kind: TensorType | None) -> torch.fx.Node:
        if kind and kind not in examples:
            shape = [size if isinstance(size, int) else dynamic for size in kind.shape]
            dtype = _DTYPES.get(kind.dtype) or torch_dtype(kind.dtype)
            with mode:
                examples[kind] = torch.empty(shape, dtype=dtype)
        node.meta["val"] = examples[kind] if kind else dynamic
        return node

    nodes = {}
    for number, operand in enumerate(region.inputs):
        scalar = TensorType("f32", ()) if isinstance(operand, Real) else None
        kind = operand.type if isinstance(operand, View) else scalar
        nodes[Ref("in", number)] = typed(graph.placeholder(f"in{number}"), kind)
    for (ref, kind), instruction in zip(region.types.items(), region.instructions, strict=True):
        args, kwargs = instruction.arguments(nodes.__getitem__)
        nodes[ref] = typed(graph.call_function(instruction.function, tuple(args), kwargs), kind)
    graph.output(tuple(nodes[output.value] for output in region.outputs))
    graph.eliminate_dead_code()
    return torch.fx.GraphModule({}, graph)
