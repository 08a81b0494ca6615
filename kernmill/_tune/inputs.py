"""Random arguments like those of a call, or of a whole entry, to time it with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernmill._tune import timing
from kernmill.compiler.backend.signature import dynamic_sizes
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.graph import Graph
from kernmill.compiler.specs import OPS
from kernmill.runtime.artifact.manifest import (
    Parameter,
    ScalarParameter,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.dtypes import FLOATS
from kernmill.runtime.expr import evaluate
from kernmill.runtime.weight import Weight, restore
from kernmill.runtime.weights import layouts
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, View
from kernmill.templates.symbolic import Size, to_expr
from kernmill.templates.tuning import Knob

_INDICES = ("i32", "i64")
_DRAWN = 1_000_003
_SCALARS = {"scale": 0.1, "window": 2**30, "softcap": 50.0, "k_scale": 1.0, "v_scale": 1.0}


def rotation(call: Call, knob: Knob, device: str) -> list[list[Any]]:
    """Sets of values, in the op's order. Each reads other weights or pages than the one before."""
    op, sizes = OPS[call.op], _sizes(call, knob.tokens, knob.length)
    first = {name: _value(call, name, sizes, device) for name in op.signature.parameters}
    held = sum(first[name].nbytes for name in op.pinned if first[name] is not None)
    renewed = [op.pinned] * (timing.copies(held) - 1)
    if "topk_ids" in first:  # A few tokens read only a few experts.
        renewed = [(*names, "topk_ids") for names in renewed] + [("topk_ids",)] * 7
    others = (first | {n: _value(call, n, sizes, device) for n in names} for names in renewed)
    return [list(args.values()) for args in (first, *others)]


class Point(NamedTuple):
    """The sizes at which an entry is timed."""

    sizes: Mapping[str, int]  # Its dynamic ones, and its integer scalars, by their symbols.
    context: int  # The keys of each sequence, if its pages hold so many.

    def value(self, size: Size) -> int:
        return evaluate(to_expr(size), self.sizes)

    def shape(self, view: View) -> list[int]:
        return [self.value(size) for size in view.shape]

    def length(self, call: Call) -> int:
        room = self.value(call["block_table"].shape[1] * call["k_cache"].shape[1])
        return min(self.context, room)


def point_of(graph: Graph, tokens: int, context: int, given: Mapping[str, int]) -> Point:
    """Each dynamic size gets what suits the first op that takes it, attention before all others."""
    found: dict[str, int] = {}
    for call in _calls(graph):
        op, suited = OPS[call.op], _sizes(call, tokens, context if call["block_table"] else 1)
        suited["max_positions"] = max(tokens, context)
        for name, view in call.tensors().items():
            labels = op.generalize(name, view.type).shape if name in op.types else ()
            for label, size in zip(labels, view.shape, strict=False):
                if label in suited:
                    found.setdefault(str(size), suited[str(label)])
    names = sorted(dynamic_sizes(graph), key=lambda name: "+" in name)
    if names and not found.keys() & names:
        found[names[0]] = tokens
    sizes: dict[str, int] = {}
    for name in names:
        base, _, extra = name.partition("+")
        usual = sizes.get(base, 1) + int(extra or 0)
        sizes[name] = given.get(name, usual if base in given else found.get(name, usual))
    scalars = (p for p in graph.parameters if isinstance(p, ScalarParameter) and p.type == "i32")
    return Point(sizes | {f"{p.name}.value": int(_scalar(p)) for p in scalars}, context)


def arguments(graph: Graph, point: Point, device: str) -> list[Any]:
    """An entry's values. An index that no op takes as it is, such as a token's id, is 0."""
    uses = {
        view.storage.name: (call, name)
        for call in reversed(_calls(graph))
        for name, view in call.tensors().items()
    }

    def value(parameter: Parameter) -> Any:
        if isinstance(parameter, WeightParameter):
            return _weight(Packed(parameter.type, parameter.layout, ()), device)
        if not isinstance(parameter, TensorParameter):
            return _scalar(parameter) if isinstance(parameter, ScalarParameter) else parameter.value
        if parameter.optional:
            return None
        dtype, shape = parameter.type.dtype, point.shape(graph.arguments[parameter.name])
        call, name = uses.get(parameter.name, (None, ""))
        if dtype not in _INDICES:
            return _floats(shape, dtype, bool(call and name in OPS[call.op].quantizable), device)
        if call is None or point.shape(call[name]) != shape:
            return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)
        return _indices(call, name, shape, _limits(call, point)).to(device, torch_dtype(dtype))

    return [value(parameter) for parameter in graph.parameters]


def size_of(values: Sequence[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def copy_of(values: Sequence[Any]) -> list[Any]:
    def copy(value: Any) -> Any:
        if isinstance(value, Weight):
            return restore(value.descriptor, copy_of(value.buffers))
        return value.clone() if isinstance(value, Tensor) else value

    return [copy(value) for value in values]


def _calls(graph: Graph) -> list[Call]:
    calls = (step for step in graph.steps if isinstance(step, Call) and step.op in OPS)
    return sorted(calls, key=lambda call: not call["block_table"])


def _scalar(parameter: ScalarParameter) -> float:
    return _SCALARS.get(parameter.name, 1) if parameter.default is None else parameter.default


def _sizes(call: Call, tokens: int, length: int) -> dict[str, int]:
    """By the names that the op gives them."""
    sizes = dict.fromkeys(("tokens", "rows", "rows0"), tokens)
    if cache := call["k_cache"]:
        length = max(length, 1)
        seqs = math.ceil(tokens / length) if call["query_start"] else tokens
        pages = math.ceil(length / cache.shape[1]) if isinstance(cache.shape[1], int) else 1
        sizes |= {"seqs": seqs, "seqs+1": seqs + 1, "pages": pages, "blocks": seqs * pages}
        sizes["length"] = length
    return sizes


def _limits(call: Call, point: Point) -> dict[str, int]:
    """What `_indices` needs to know."""
    rows = point.shape(next(iter(call.tensors().values())))
    if not call["block_table"]:  # A recurrent op's tokens are its second axis, and one sequence.
        return dict.fromkeys(("tokens", "length"), math.prod(rows[:2]))
    blocks = point.shape(call["k_cache"])[0]
    return {"tokens": rows[0], "length": point.length(call), "blocks": blocks}


def _value(call: Call, name: str, sizes: Mapping[str, int], device: str) -> Any:
    op, given = OPS[call.op], call[name]
    if name == "out" or given is None:
        return None
    if name in op.scalars:
        return _SCALARS.get(name, 1)
    if isinstance(given, Packed):
        return _weight(given, device)
    if not isinstance(given, View):
        return given
    general = op.generalize(name, given.type).shape
    shape = [size if isinstance(size, int) else sizes.get(str(size), 1) for size in general]
    if given.dtype in _INDICES:
        return _indices(call, name, shape, sizes).to(device, torch_dtype(given.dtype))
    return _floats(shape, given.dtype, name in op.quantizable, device)


def _floats(shape: list[int], dtype: str, is_weight: bool, device: str) -> Tensor:
    """A large tensor repeats itself, since drawing is far slower than copying."""
    count, spread = math.prod(shape), shape[-1] ** -0.5 if is_weight else 1
    drawn = torch.empty(min(count, _DRAWN), dtype=torch.bfloat16, device=device)
    values = drawn.uniform_(-spread, spread).to(torch_dtype(dtype))
    return values.repeat(-(-count // _DRAWN))[:count].view(shape)


def _indices(call: Call, name: str, shape: list[int], sizes: Mapping[str, int]) -> Tensor:
    match name:
        case "block_table":
            return torch.randperm(math.prod(shape)).view(shape) % sizes["blocks"]
        case "seq_lens" | "lengths":
            return torch.full(shape, sizes["length"])
        case "first_key" | "positions" | "seq_ids":
            return torch.zeros(shape)
        case "query_start":
            return (torch.arange(shape[0]) * sizes["length"]).clamp(max=sizes["tokens"])
        case "topk_ids" | "ids" if stack := call["expert_map"] or call["w2"] or call["weight"]:
            experts = stack.shape[0]
            return torch.rand(shape[0], experts).argsort()[:, torch.arange(shape[1]) % experts]
        case "ids" if call["down"]:
            return torch.randint(call["down"].shape[0], shape)
        case "expert_map":
            return torch.arange(shape[0]) % call["w2"].shape[0]
    return torch.arange(math.prod(shape)).view(shape)


def _weight(packed: Packed, device: str) -> Weight:
    """Random bytes are codes in any layout, but for floats' NaN, which the mask rules out."""
    weight, buffers = packed.type, []
    mask = {8: 0xFE, 16: 0xBB}.get(weight.bits, 0xFF) if weight.element.dtype else 0xFF
    scale = 2**-weight.bits / 16
    for part, kind in layouts.buffer_types(weight, packed.layout).items():
        buffer = torch.empty(kind.shape, dtype=torch_dtype(kind.dtype), device=device)  # type: ignore[arg-type]
        if part in ("codes", "high"):
            buffer.random_(256).bitwise_and_(mask)
        elif part == "permutation":
            buffer[:] = torch.randperm(weight.stored_k) % weight.shape[-1]
        elif part == "positions":
            buffer.fill_(0x4D)  # Columns 1 and 3, then 0 and 1.
        else:
            buffer.fill_(scale if kind.dtype in FLOATS else 7)
        buffers.append(buffer)
    return Weight(weight, packed.layout, buffers)
