"""Small floats with a scale for each block: MXFP4, MXFP8 and NVFP4."""

from typing import Any

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.formats._raw import Raw, shape_of
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.decoding import powers_of_two
from kernmill.runtime.weights.layouts import split_bits


def from_mxfp4(weight: Any, weight_scale: Any) -> Weight:
    """uint8 [N, K/2] of e2m1, or gpt-oss's [N, K/32, 16], and uint8 exponents [N, K/32]."""
    shape, scales = shape_of("weight", weight), shape_of("weight_scale", weight_scale)
    if len(shape) == len(scales) + 1 > 2 and shape[-1] == 16:
        weight = weight.reshape(*shape[:-2], 16 * shape[-2])
    return _microscaled(Raw("weight", weight, "u8"), weight_scale, bits=4)


def from_mxfp8(weight: Any, weight_scale: Any) -> Weight:
    """e4m3 [N, K], and uint8 exponents [N, K/32]."""
    return _microscaled(Raw("weight", weight, "fp8"), weight_scale, bits=8)


def _microscaled(raw: Raw, weight_scale: Any, bits: int) -> Weight:
    kind = raw.type(f"mxfp{bits}", raw.rows, 8 * raw.columns // bits)
    exponents = raw.array("weight_scale", weight_scale, ("u8",), raw.rows, kind.groups)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        codes = split_bits(raw.first[expert, rows].view(np.uint8), bits)
        return {"codes": codes, "scales": powers_of_two(exponents[expert, rows])}

    return raw.weight(kind, source)


def from_nvfp4(
    weight: Any,
    weight_scale: Any,
    *,
    weight_global_scale: Any = None,
    weight_scale_2: Any = None,
    input_global_scale: Any = None,
    input_scale: Any = None,
) -> Weight:
    """uint8 [N, K/2] of e2m1, e4m3 scales [N, K/16] that are not swizzled, and one more scale.

    That is compressed-tensors' `weight_global_scale`, which divides, or ModelOpt's
    `weight_scale_2`, which multiplies. `act_quant="nvfp4"` likewise uses `input_global_scale` or
    `input_scale`, and without them finds such a scale for each token.
    """
    raw = Raw("weight", weight, "u8")
    if (weight_global_scale is None) == (weight_scale_2 is None):
        raise ArgumentError("weight_global_scale: expected either it or weight_scale_2")
    if input_global_scale is not None and input_scale is not None:
        raise ArgumentError("input_global_scale: expected either it or input_scale, got both")
    if weight_scale_2 is None:
        factors = -raw.positive("weight_global_scale", weight_global_scale)
    else:
        factors = raw.positive("weight_scale_2", weight_scale_2)
    if input_global_scale is not None:
        input_scale = 1 / raw.positive("input_global_scale", input_global_scale)
    static = (
        {} if input_scale is None else {"input_scale": raw.positive("input_scale", input_scale)}
    )
    kind = raw.type("nvfp4", raw.rows, 2 * raw.columns, inputs="static" if static else None)
    scales = raw.array("weight_scale", weight_scale, ("fp8",), raw.rows, kind.groups)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        codes = split_bits(raw.first[expert, rows], 4)
        row_scales = np.full((len(codes), 1), factors[expert])
        return {"codes": codes, "scales": scales[expert, rows], "row_scales": row_scales}

    return raw.weight(kind, source, **static)
