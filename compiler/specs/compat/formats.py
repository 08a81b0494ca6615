"""What engines' entry points for matrix products need besides `linear`."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.compat.fp4 import fp4_values, unswizzled
from kernmill.compiler.specs.gemm import _FORMATS, dense
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.runtime.dtypes import DTYPES, FLOATS, WeightType
from kernmill.runtime.weights.decoding import values_of
from kernmill.runtime.weights.ggml import BLOCKS


def check_out_dtype(call: Inference) -> None:
    """It is what the type "O" stands for."""
    if (dtype := call.args["out_dtype"]) not in FLOATS:
        raise ArgumentError(f"out_dtype: expected one of {', '.join(FLOATS)}, got {dtype!r}")
    call.dtypes["O"] = dtype


def narrowed(values: Tensor, out_dtype: str) -> Tensor:
    return values.to(getattr(torch, DTYPES[out_dtype].long_name))


def _scaled_rules(call: Inference) -> None:
    x, weight = call.args["x"], call.args["weight"]
    check_out_dtype(call)
    formats = ("fp8",) if x.dtype == "fp8" else _FORMATS["int8"]
    if not isinstance(weight, WeightType) or weight.format not in formats or weight.permuted:
        raise ArgumentError(f"weight: expected a Weight that suits {x}, got {weight}")
    if call.sizes["groups"] not in (1, groups := -(-weight.shape[-1] // weight.act_group)):
        raise ArgumentError(f"x_scale: expected 1 or {groups} groups, got {call.sizes['groups']}")
    if call.args["x_zero"] is not None and not weight.asymmetric_inputs:
        raise ArgumentError(f"x_zero: expected None, since {weight} has no sums of its rows")


@op(results={"out": "O[rows, n]"}, dynamic=("rows",), rules=_scaled_rules, heavy=True)
def _scaled_linear(
    x: Annotated[Tensor, "i8|u8|fp8[rows, k]"],
    x_scale: Annotated[Tensor, "f32[rows, groups, 1]"],  # The last axis frees the others' strides.
    weight: Annotated[Tensor, "T[n, k]", "pinned", "quantizable"],
    bias: Annotated[Tensor | None, "float[n]"] = None,
    x_zero: Annotated[Tensor | None, "i32[rows, 1]"] = None,
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """`linear` of activations that are quantized already. Unsigned ones are offset by 128."""
    steps = x.float() - 128 * (x.dtype == torch.uint8) - (0 if x_zero is None else x_zero)
    group = 1 << (-(-x.shape[1] // x_scale.shape[1]) - 1).bit_length()  # A power of two.
    product = (steps * x_scale[:, torch.arange(x.shape[1]) // group, 0]) @ dense(weight).float().T
    return narrowed(product if bias is None else product + bias, out_dtype)


def _fp4_rules(call: Inference) -> None:
    check_out_dtype(call)
    weight, columns = call.args["weight"], -(-call.sizes["half"] // 32) * 4
    if not isinstance(weight, WeightType) or weight.format != "nvfp4":
        raise ArgumentError(f"weight: expected an nvfp4 Weight, got {weight}")
    call.equal(128 * columns, call.sizes["tile"], "x_scale: expected {} in a tile, got {}")


@op(results={"out": "O[rows, n]"}, dynamic=("rows", "tiles"), rules=_fp4_rules, heavy=True)
def _fp4_linear(
    x: Annotated[Tensor, "u8[rows, half]"],
    x_scale: Annotated[Tensor, "u8[tiles, tile]"],
    weight: Annotated[Tensor, "T[n, 2*half]", "pinned", "quantizable"],
    alpha: Annotated[Tensor, "f32[1]"],
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """alpha * x @ weight.T, for NVFP4 activations with swizzled scales, in tiles of 128 rows."""
    steps, scales = fp4_values(x), unswizzled(x_scale.view(torch.float8_e4m3fn).float())
    scales = scales[: len(x), torch.arange(steps.shape[1]) // 16]
    return narrowed(alpha * (steps * scales) @ dense(weight).float().T, out_dtype)


@op(results={"out": "O[rows, n]"}, dynamic=("rows",), rules=check_out_dtype, heavy=True)
def _row_scaled_linear(
    x: Annotated[Tensor, "T[rows, k]"],
    x_scale: Annotated[Tensor, "f32[rows, 1]"],
    weight: Annotated[Tensor, "T[n, k]", "pinned", "quantizable"],
    bias: Annotated[Tensor | None, "float[n]"] = None,
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """`linear` of floats that have a scale for each row."""
    product = (x.float() * x_scale) @ dense(weight).float().T
    return narrowed(product if bias is None else product + bias, out_dtype)


@op(results={"out": "T[rows, n]"}, dynamic=("rows",))
def _sigmoid_gate(
    x: Annotated[Tensor, "T[rows, k]"],
    weight: Annotated[Tensor, "T[1, k]"],
    values: Annotated[Tensor, "T[rows, n]"],
    bias: Annotated[Tensor | None, "float[1]"] = None,
) -> Tensor:
    """`values` times the sigmoid of a linear layer that has one output."""
    logits = x.float() @ weight.float().T + (0 if bias is None else bias)
    return (logits.sigmoid() * values).to(x.dtype)


def _awq_rules(call: Inference) -> None:
    if (k := call.sizes["k"]) % (groups := call.sizes["groups"]):
        raise ArgumentError(f"scales: expected a count of groups that divides {k}, got {groups}")


@op(results={"out": "T[k, 8*words]"}, rules=_awq_rules)
def _dequantize_awq(
    qweight: Annotated[Tensor, "i32[k, words]"],
    qzeros: Annotated[Tensor, "i32[groups, words]"],
    scales: Annotated[Tensor, "T[groups, 8*words]"],
) -> Tensor:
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


@op(results={"out": "O[rows, k]"}, dynamic=("rows",), rules=_gguf_rules)
def _dequantize_gguf(
    data: Annotated[Tensor, "u8[rows, bytes]"], *, type: str, out_dtype: str = "f16"
) -> Tensor:
    """Rows of a GGUF tensor, from its blocks as they lie on disk."""
    block = BLOCKS[type]
    out = torch.empty(len(data), data.shape[1] // block.size * block.values)
    if len(data):
        out = torch.from_numpy(values_of(block.type(*out.shape), block.arrays(data.numpy())))
    return narrowed(out, out_dtype)
