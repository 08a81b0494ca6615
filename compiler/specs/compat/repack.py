"""From the layouts in which engines hold quantized weights to ones that GEMM kernels read."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from kernmill.compiler.specs.compat.formats import check_out_dtype, narrowed
from kernmill.compiler.specs.compat.fp4 import unswizzled
from kernmill.compiler.specs.indices import checked, expect
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, _unknown
from kernmill.runtime.dtypes import DTYPES, TensorType, WeightType
from kernmill.runtime.weight import parse_descriptor
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.ggml import BLOCKS


def _stored_type(kind: WeightType, part: str, source: str, height: int) -> TensorType:
    """That of one expert's data."""
    (n, k), bits = kind.shape[-2:], kind.field_bits(kind.parts[part])
    rows, entries = -(-n // height), kind.entries(kind.parts[part])
    codes = kind.element.dtype or f"i{kind.bits}"
    own = {"codes": "u8" if kind.element.table else codes, "zeros": "i32", "row_sums": "i32"}
    dtype = own.get(part, kind.parts[part].dtype)

    def elements(count: int) -> int:
        return -(-count * bits // (8 * DTYPES[dtype].size))

    match source:
        case "rows" if dtype in DTYPES:
            return TensorType(dtype, (rows, elements(entries)))
        case "columns" if dtype in DTYPES:
            return TensorType(dtype, (entries, elements(rows)))
        case "awq" if bits == 4:
            return TensorType("i32", (entries, -(-n // 8)))
        case "gptq" if part in ("codes", "high"):
            return TensorType("i32", (-(-k * bits // 32), n))
        case "wna16" if bits == 4:
            return TensorType("i32", (-(-n // 16), 2 * entries))
        case "float_bytes" if bits == 4:
            return TensorType("f32", (n, -(-entries // 2)))
        case "swizzled" if dtype == "fp8":
            return TensorType("fp8", (-(-n // 128), 512 * -(-entries // 4)))
        case _ if source in layouts.TILINGS:
            tiled: Any = layouts.buffer_types(kind, source)[part]
            return TensorType(tiled.dtype, (tiled.shape[1], math.prod(tiled.shape[2:])))
        case _ if (block := BLOCKS.get(source)) and block.type(*kind.shape) == kind:
            return TensorType("u8", (n, -(-k // block.values) * block.size))
    raise ArgumentError(f"source: expected one that can hold the {part} of {kind}, got {source!r}")


def _rules(call: Inference) -> None:
    args, part = call.args, call.args["part"]
    kind, layout = parse_descriptor(args["weight"])
    if part not in kind.parts:
        raise ArgumentError(_unknown("part", part, kind.parts))
    if args["height"] < 1 or layout == layouts.PLAIN:
        raise ArgumentError("expected a height of 1 or more, and a target's layout")
    buffer: Any = layouts.buffer_types(kind, layout)[part]
    words = buffer.shape[3] * DTYPES[buffer.dtype].size // 4
    packed = TensorType("i32", (*buffer.shape[:3], words))
    stored = _stored_type(kind, part, args["source"], args["height"])
    due = {"packed": packed, "data": TensorType(stored.dtype, (packed.shape[0], *stored.shape))}
    for name, wanted in due.items():
        if args[name] != wanted:
            raise ArgumentError(f"{name}: expected {wanted} for {kind}'s {part}, got {args[name]}")
    n, k = kind.shape[-2:]
    if args["order"] is not None and (args["source"], call.sizes["k"]) != ("gptq", k):
        raise ArgumentError(f"order: expected {k} columns, and only for GPTQ's codes")
    if (args["factors"] is None) == (part == "row_sums") or call.sizes.get("n", 1) not in (1, n):
        raise ArgumentError(f"factors: expected 1 or {n}, for the sums of rows and only for them")


def _fields(data: Tensor, bits: int) -> Any:
    """Each row is a stream of fields, the lowest bits first."""
    stream = np.unpackbits(data.contiguous().view(torch.uint8).numpy(), -1, bitorder="little")
    count = stream.shape[-1] // bits
    return stream[..., : count * bits].reshape(len(data), count, bits) @ (1 << np.arange(bits))


def _entries(kind: WeightType, part: str, source: str, data: Tensor, height: int) -> Any:
    """The bits of an expert's entries, as [rows, entries] or more."""
    bits, rows = kind.field_bits(kind.parts[part]), np.arange(kind.shape[-2])
    match source:
        case "rows":
            return _fields(data, bits)[rows // height]
        case "columns":
            return _fields(data, bits).T[rows // height]
        case "awq":
            return _fields(data, 4).T[rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4]
        case "gptq":
            return _fields(data.T.flatten().view(len(rows), -1), bits)
        case "wna16":
            return _fields(data, 4).reshape(len(data), -1, 16)[rows // 16, :, rows % 16]
        case "float_bytes":
            return _fields(data.to(torch.uint8), 4)
        case "swizzled":
            return _fields(unswizzled(data.view(torch.uint8)), 8)
        case _ if source in BLOCKS:
            array = BLOCKS[source].arrays(data.numpy())["codes" if part == "high" else part]
            return array.view(f"u{array.itemsize}")
    tiling, fields = layouts.tiling(kind, source, part), _fields(data, kind.parts[part].bits)
    return tiling.untile(fields.reshape(len(data), -1, layouts.PANEL * tiling.depth))


@op(dynamic=("tokens",), rules=_rules)
def _repack(
    data: Annotated[Tensor, "u8|i8|fp8|i32|float[experts, rows, columns]"],
    packed: Annotated[Tensor, "i32[experts, panels, blocks, words]", "written"],
    weight: str,
    part: str,
    source: str,
    *,
    height: int = 1,
    offset: int = 0,
    order: Annotated[Tensor | None, "index[k]"] = None,
    factors: Annotated[Tensor | None, "float[n]"] = None,
    ids: Annotated[Tensor | None, "index[tokens, choices]"] = None,
    sizes: Annotated[Tensor | None, "i32[experts, 3]"] = None,
) -> None:
    """Fill the buffer of one part of a `Weight`, whose descriptor is `weight`.

    `source` says how an expert's entries lie in `data`:

    - "rows" or "columns": fields along K or along N. `height` rows share an entry.
    - "awq": as "columns", but each word has its even fields first.
    - "gptq": fields along K, in words that lie along N. Column i is `order[i]` there.
    - "wna16": a row has, for each column, the fields of 16 rows.
    - "float_bytes": as "rows", with each byte's value as a float.
    - "swizzled": NVFP4's scales, in tiles of 128 rows.
    - The name of a GGUF type, or of a target's layout.

    `offset` is added to each entry. The sums of rows are integers, to be multiplied by `factors`.
    An expert stays unwritten if `ids` lacks it, or if it has a zero among its `sizes`.
    """
    kind, layout = parse_descriptor(weight)
    described = kind.parts[part]
    for expert, stored in enumerate(data):
        if (ids is not None and expert not in ids) or (sizes is not None and 0 in sizes[expert]):
            continue
        entries = _entries(kind, part, source, stored, height)
        entries = entries[: kind.shape[-2], : kind.entries(described)].astype(np.int64) + offset
        if order is not None:
            columns = checked(order, len(order), "order", "a column").numpy()
            entries = np.where(columns < 0, 0, entries[:, columns])
        if factors is not None:
            sums = entries.astype(np.int32) * factors.double().numpy()[:, None]
            entries = sums.astype(np.float32).view(np.uint32)
        if part == "row_scales":  # A negative one would divide.
            expect(stored >= 0, "data", "a scale of 0 or more")
        if source not in layouts.TILINGS:
            entries ^= 0x80 * (data.dtype == torch.int8)
            entries >>= kind.low_bits * (part == "high")
        fields = (entries & (1 << described.bits) - 1).astype(f"u{max(described.bits // 8, 1)}")
        tiles = layouts.encode_part(kind, layout, part, fields.view(layouts.entry_dtype(described)))
        packed[expert] = torch.from_numpy(tiles.view(np.int32))


def check_codes(call: Inference, bits: int, *sources: str) -> None:
    """That "codes" and "zeros" are those of a matrix [n, k]."""
    args, sizes = call.args, call.sizes
    if args["source"] not in sources:
        raise ArgumentError(_unknown("source", args["source"], sources))
    kind = WeightType(f"int{bits}", (sizes["n"], sizes["k"]))
    if args["codes"] != (due := _stored_type(kind, "codes", args["source"], 1)):
        raise ArgumentError(f"codes: expected {due} for {kind}, got {args['codes']}")
    if args["zeros"] is not None:
        words = -(-sizes["n"] * kind.bits // 32)
        call.equal(words, sizes["words"], "zeros: expected {} words in a row, got {}")


def _by_index_rules(call: Inference) -> None:
    check_out_dtype(call)
    check_codes(call, call.args["bits"], "gptq", "wna16")


@op(results={"out": "O[n, k]"}, rules=_by_index_rules)
def _dequantize_by_index(
    codes: Annotated[Tensor, "i32[rows, columns]"],
    zeros: Annotated[Tensor | None, "i32[groups, words]"],
    scales: Annotated[Tensor, "float[groups, n]"],
    g_idx: Annotated[Tensor, "index[k]"],
    *,
    source: str,
    bits: int,
    offset: int = 0,
    out_dtype: str = "f16",
) -> Tensor:
    """A weight whose columns each name their group, so that groups may have any sizes.

    `source` is as for `_repack`. `offset` is added to the zero points, which are otherwise in the
    middle of the range. A column of group -1 is zero.
    """
    groups = checked(g_idx, len(scales), "g_idx", "a group")
    kind = WeightType(f"int{bits}", (scales.shape[1], len(g_idx)))
    steps = _entries(kind, "codes", source, codes, 1)[:, : len(g_idx)]
    points: Any = kind.zero
    if zeros is not None:
        stored = _entries(kind, "codes", "awq" if source == "awq" else "columns", zeros, 1)
        points = stored[:, groups.numpy()] + offset
    values = torch.from_numpy(steps - points) * scales.T[:, groups].float()
    return narrowed(values.where(groups >= 0, 0), out_dtype)
