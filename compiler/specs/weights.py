"""The making of quantized weights, and their rows as floats. NumPy defines the first two."""

from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from kernmill.compiler.specs.gemm import dense
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import parse_descriptor
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.quantize import QUANTIZABLE, SAFE_PEAK, rounded_rows
from kernmill.runtime.weights.tiling import PANEL, Tiling


def _quantize_rules(call: Inference) -> None:
    kind, args = parse_descriptor(call.args["kind"])[0], call.args
    if kind.format not in QUANTIZABLE or (kind.group or 0) % 8:
        raise ArgumentError(f"kind: expected one to round to, in groups of whole bytes, got {kind}")
    for name in "high", "zeros", "row_scales":
        if (args[name] is None) == (name in kind.parts):
            raise ArgumentError(f"{name}: expected it if {kind} has it, and only then")
    found = call.sizes["low"], call.sizes.get("rest", 0), args["scales"].dtype.replace("u8", "fp8")
    if found != (kind.low_bits, kind.bits - kind.low_bits, kind.scale):
        raise ArgumentError(f"codes, high and scales: expected those of {kind}")


@op(dynamic=("rows", "eights", "groups"), rules=_quantize_rules)
def _quantize_weight(
    x: Annotated[Tensor, "T[rows, eights, 8]"],
    kind: str,
    codes: Annotated[Tensor, "u8[rows, eights, low]", "written"],
    scales: Annotated[Tensor, "u8|float[rows, groups]", "written"],
    high: Annotated[Tensor | None, "u8[rows, eights, rest]", "written"] = None,
    zeros: Annotated[Tensor | None, "u8[rows, groups]", "written"] = None,
    row_scales: Annotated[Tensor | None, "f32[rows, 1]"] = None,
) -> None:
    """`km.quantize`, into the plain layout. `kind` is a descriptor, whose shape does not count.

    That function refuses values that are not finite. Here they saturate, NaN at the lower end.
    """
    if not x.numel():
        return
    given, rows = parse_descriptor(kind)[0], x.flatten(1).float().numpy()
    rows = np.fmin(np.fmax(rows, -SAFE_PEAK), SAFE_PEAK)
    own = WeightType(given.format, rows.shape, given.group, given.symmetric, **given.options)
    found = rounded_rows(rows, own, None if row_scales is None else row_scales.numpy())
    written = {"codes": codes, "scales": scales, "high": high, "zeros": zeros}
    for name, array in layouts.encode(own, layouts.PLAIN, found).items():
        if (out := written.get(name)) is not None:
            values = array.astype(np.float32) if out.is_floating_point() else array
            out.copy_(torch.from_numpy(values).view(out.shape))


def _lay_out_rules(call: Inference) -> None:
    bits, tiling = call.args["bits"], Tiling.parse(call.args["tiling"])
    if bits not in (1, 2, 4, 8, 16, 32) or 32 * call.sizes["words"] != PANEL * tiling.depth * bits:
        raise ArgumentError(f"tiled: expected the words of a block of {tiling}")


@op(dynamic=("experts", "rows", "bytes", "panels", "blocks"), rules=_lay_out_rules)
def _lay_out(
    plain: Annotated[Tensor, "u8[experts, rows, bytes]"],
    tiled: Annotated[Tensor, "i32[experts, panels, blocks, words]", "written"],
    tiling: str,
    bits: int,
) -> None:
    """One of a weight's arrays, from the plain layout to a target's. Its edges are zeros."""
    block, (_, panels, blocks, _) = Tiling.parse(tiling), tiled.shape
    for source, out in zip(plain, tiled, strict=True):
        padded = np.zeros((PANEL * panels, blocks * block.depth * bits), np.uint8)
        stream = np.unpackbits(source.numpy(), -1, bitorder="little")
        stream = stream[: len(padded), : padded.shape[1]]
        padded[: len(stream), : stream.shape[1]] = stream
        planes: Any = [block.tile(padded[:, bit::bits]) for bit in range(bits)]
        data = np.packbits(np.stack(planes, -1), bitorder="little")
        out.copy_(torch.from_numpy(data.view(np.int32)).view(out.shape))


def _decode_rules(call: Inference) -> None:
    if not isinstance(weight := call.args["weight"], WeightType) or weight.permuted:
        raise UnsupportedError(f"weight: expected a Weight that is not permuted, got {weight}")


@op(dynamic=("tokens",), rules=_decode_rules)
def _decode_rows(
    weight: Annotated[Tensor, "T[n, k]", "pinned", "quantizable"],
    ids: Annotated[Tensor, "index[tokens]"],
    values: Annotated[Tensor, "T[tokens, k]", "written"],
) -> None:
    """An embedding whose table is quantized. An id of -1 gives zeros."""
    rows = checked(ids, weight.shape[0], "ids", "a row")
    values.copy_(dense(weight)[rows].where(rows[:, None] >= 0, 0))
