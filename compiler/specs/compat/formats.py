"""What engines' entry points for matrix products need besides `linear`."""

import torch
from torch import Tensor

from kernmill.compiler.specs.fp4 import fp4_values, unswizzled
from kernmill.compiler.specs.gemm import check_out_dtype, narrowed
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weights.decoding import values_of
from kernmill.runtime.weights.ggml import BLOCKS


def _fp4_rules(call: Inference) -> None:
    check_out_dtype(call)
    weight, columns = call.args["weight"], -(-call.sizes["half"] // 32) * 4
    if not isinstance(weight, WeightType) or weight.format != "nvfp4":
        raise ArgumentError(f"weight: expected an nvfp4 Weight, got {weight}")
    call.equal(128 * columns, call.sizes["tile"], "x_scale: expected {} in a tile, got {}")


@op(
    types={
        "x": "u8[rows, half]",
        "x_scale": "u8[tiles, tile]",
        "weight": "T[n, 2*half]",
        "alpha": "f32[1]",
    },
    results={"out": "O[rows, n]"},
    dynamic=("rows", "tiles"),
    pinned=("weight",),
    quantizable=("weight",),
    rules=_fp4_rules,
    heavy=True,
)
def _fp4_linear(
    x: Tensor, x_scale: Tensor, weight: Tensor, alpha: Tensor, *, out_dtype: str = "bf16"
) -> Tensor:
    """alpha * x @ weight.T, for NVFP4 activations with swizzled scales, in tiles of 128 rows."""
    steps, scales = fp4_values(x), unswizzled(x_scale.view(torch.float8_e4m3fn).float())
    scales = scales[: len(x), torch.arange(steps.shape[1]) // 16]
    return narrowed(alpha * (steps * scales) @ weight.float().T, out_dtype)


@op(
    types={
        "x": "T[rows, k]",
        "x_scale": "f32[rows, 1]",
        "weight": "T[n, k]",
        "bias": "float[n]",
    },
    results={"out": "O[rows, n]"},
    dynamic=("rows",),
    pinned=("weight",),
    quantizable=("weight",),
    rules=check_out_dtype,
    heavy=True,
)
def _row_scaled_linear(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """`linear` of floats that have a scale for each row."""
    product = (x.float() * x_scale) @ weight.float().T
    return narrowed(product if bias is None else product + bias, out_dtype)


@op(
    types={"x": "T[rows, k]", "weight": "T[1, k]", "values": "T[rows, n]", "bias": "float[1]"},
    results={"out": "T[rows, n]"},
    dynamic=("rows",),
)
def _sigmoid_gate(x: Tensor, weight: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """`values` times the sigmoid of a linear layer that has one output."""
    logits = x.float() @ weight.float().T + (0 if bias is None else bias)
    return (logits.sigmoid() * values).to(x.dtype)


def _awq_rules(call: Inference) -> None:
    if (k := call.sizes["k"]) % (groups := call.sizes["groups"]):
        raise ArgumentError(f"scales: expected a count of groups that divides {k}, got {groups}")


@op(
    types={
        "qweight": "i32[k, words]",
        "qzeros": "i32[groups, words]",
        "scales": "T[groups, 8*words]",
    },
    results={"out": "T[k, 8*words]"},
    rules=_awq_rules,
)
def _dequantize_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    """The transposed weight, from AWQ's tensors as they lie on disk."""
    column = torch.arange(8)
    shifts = column // 2 * 4 + column % 2 * 16
    codes, zeros = ((words[..., None] >> shifts & 15).flatten(1) for words in (qweight, qzeros))
    groups = torch.arange(len(qweight)) // (len(qweight) // len(scales))
    return ((codes - zeros[groups]) * scales[groups].float()).to(scales.dtype)


def gguf_columns(call: Inference) -> int:
    if (name := call.args["type"]) not in BLOCKS:
        raise UnsupportedError("type: " + _unknown("GGUF type", name, BLOCKS))
    count, rest = divmod(call.sizes["bytes"], size := BLOCKS[name].size)
    if rest:
        raise ArgumentError(f"data: expected blocks of {size} bytes, got {call.args['data']}")
    return count * BLOCKS[name].values


def _gguf_rules(call: Inference) -> None:
    check_out_dtype(call)
    call.sizes["k"] = gguf_columns(call)


@op(
    types={"data": "u8[rows, bytes]"},
    results={"out": "O[rows, k]"},
    dynamic=("rows",),
    rules=_gguf_rules,
)
def _dequantize_gguf(data: Tensor, *, type: str, out_dtype: str = "f16") -> Tensor:
    """Rows of a GGUF tensor, from its blocks as they lie on disk."""
    block = BLOCKS[type]
    out = torch.empty(len(data), data.shape[1] // block.size * block.values)
    if len(data):
        out = torch.from_numpy(values_of(block.type(*out.shape), block.arrays(data.numpy())))
    return narrowed(out, out_dtype)
