"""Random arguments like those of a call, for `kernmill tune` to time it with."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.specs import OPS
from kernmill.runtime.dtypes import FLOATS
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights import layouts
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, View
from kernmill.templates.tuning import Knob

_ROTATION_BYTES = 200 << 20  # Past any last-level cache.
_MOST_COPIES = 32
_SCALARS = {"scale": 0.1, "window": 2**30, "softcap": 50.0, "k_scale": 1.0, "v_scale": 1.0}


def rotation(call: Call, knob: Knob, device: str) -> list[list[Any]]:
    """Sets of values, in the op's order. Each reads other weights or pages than the one before."""
    op, sizes = OPS[call.op], _sizes(call, knob)
    first = {name: _value(call, name, sizes, device) for name in op.signature.parameters}
    held = sum(first[name].nbytes for name in op.pinned if first[name] is not None)
    count = min(_MOST_COPIES, math.ceil(_ROTATION_BYTES / max(held, 1)))
    renewed = [op.pinned] * (count - 1)
    if "topk_ids" in first:  # A few tokens read only a few experts.
        renewed = [(*names, "topk_ids") for names in renewed] + [("topk_ids",)] * 7
    others = (first | {n: _value(call, n, sizes, device) for n in names} for names in renewed)
    return [list(args.values()) for args in (first, *others)]


def _sizes(call: Call, knob: Knob) -> dict[str, int]:
    sizes = {"tokens": knob.tokens, "rows0": knob.tokens}
    if cache := call["k_cache"]:
        length = max(knob.length, 1)
        seqs = math.ceil(knob.tokens / length) if call["query_start"] else knob.tokens
        pages = math.ceil(length / cache.shape[1]) if isinstance(cache.shape[1], int) else 1
        sizes |= {"seqs": seqs, "seqs+1": seqs + 1, "pages": pages, "blocks": seqs * pages}
        sizes["length"] = length
    return sizes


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
    if given.dtype in ("i32", "i64"):
        return _indices(call, name, shape, sizes).to(device, torch_dtype(given.dtype))
    spread = shape[-1] ** -0.5 if name in op.quantizable else 1
    values = torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-spread, spread)
    return values.to(torch_dtype(given.dtype))


def _indices(call: Call, name: str, shape: list[int], sizes: Mapping[str, int]) -> Tensor:
    match name:
        case "block_table":
            return torch.randperm(math.prod(shape)).view(shape)
        case "seq_lens":
            return torch.full(shape, sizes["length"])
        case "first_key":
            return torch.zeros(shape)
        case "query_start":
            return (torch.arange(shape[0]) * sizes["length"]).clamp(max=sizes["tokens"])
        case "topk_ids":
            experts = (call["expert_map"] or call["w2"]).shape[0]
            return torch.rand(shape[0], experts).argsort()[:, torch.arange(shape[1]) % experts]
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
