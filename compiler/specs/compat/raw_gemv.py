"""Products of a few rows with weights that are read as the engines hold them."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.compat.formats import (
    _dequantize_gguf,
    check_out_dtype,
    gguf_columns,
    narrowed,
)
from kernmill.compiler.specs.compat.repack import _dequantize_by_index, check_codes
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError

SCALE_BLOCK = 128


def _bytes_rules(call: Inference) -> None:
    check_out_dtype(call)
    args, n, k = call.args, call.sizes["n"], call.sizes["k"]
    if args["x"].dtype != args["weight"].dtype:
        raise ArgumentError(f"weight: expected the dtype of x, {args['x']}, got {args['weight']}")
    blocks = -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)
    if (found := args["scales"].shape[:2]) not in (allowed := ((1, 1), (n, 1), blocks)):
        raise ArgumentError(f"scales: expected one of the shapes {allowed}, got {found}")
    if (groups := call.sizes["x_groups"]) not in (1, found[1]):
        raise ArgumentError(f"x_scale: expected 1 or {found[1]} groups, got {groups}")
    if (args["x_zero"] is None) != (args["sums"] is None) or (args["sums"] and found[1] > 1):
        raise ArgumentError("x_zero: expected it together with sums, and not with blocks")


@op(results={"out": "O[rows, n]"}, dynamic=("rows",), rules=_bytes_rules)
def _byte_gemv(
    x: Annotated[Tensor, "i8|fp8[rows, k]"],
    x_scale: Annotated[Tensor, "f32[rows, x_groups, 1]"],  # The last axis frees the other strides.
    weight: Annotated[Tensor, "i8|fp8[n, k]"],
    scales: Annotated[Tensor, "float[row_blocks, groups, 1]"],
    bias: Annotated[Tensor | None, "float[n]"] = None,
    x_zero: Annotated[Tensor | None, "i32[rows, 1]"] = None,
    sums: Annotated[Tensor | None, "i32[n]"] = None,
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """`_scaled_linear` for a weight in rows, with a scale for all, each row or each block of 128.

    x_zero times `sums` is subtracted before the scales apply.
    """
    n, k = weight.shape
    row_blocks = torch.arange(n) // (1 if len(scales) == n else SCALE_BLOCK) % len(scales)
    groups = torch.arange(k) // SCALE_BLOCK
    left = x.float() * x_scale[:, groups % x_scale.shape[1], 0]
    product = left @ (weight.float() * scales[row_blocks][:, groups % scales.shape[1], 0]).T
    if x_zero is not None and sums is not None:
        product -= x_scale[:, 0] * x_zero * (scales[row_blocks, 0, 0].float() * sums)
    return narrowed(product if bias is None else product + bias, out_dtype)


def _gguf_rules(call: Inference) -> None:
    call.equal(gguf_columns(call), call.sizes["k"], "x: expected {} columns, got {}")
    if call.args["ids"] is None:
        call.equal(1, call.sizes["experts"], "data: expected {} matrix without ids, got {}")
        call.sizes["choices"] = 1


@op(results={"out": "T[rows, choices, n]"}, dynamic=("rows",), rules=_gguf_rules)
def _gguf_gemv(
    x: Annotated[Tensor, "T[rows, k]"],
    data: Annotated[Tensor, "u8[experts, n, bytes]"],
    ids: Annotated[Tensor | None, "index[rows, choices]"],
    *,
    type: str,
) -> Tensor:
    """`grouped_linear` for a stack of GGUF matrices, or without `ids` for a stack of one."""
    if ids is None:
        ids = torch.zeros(len(x), 1)
    ids = checked(ids, len(data), "ids", "the id of an expert")
    rows = _dequantize_gguf.definition(data.flatten(0, 1), type=type, out_dtype="f32").float()
    product = torch.einsum("tk,tcnk->tcn", x.float(), rows.unflatten(0, data.shape[:2])[ids])
    return product.where(ids[..., None] >= 0, 0).to(x.dtype)


def _int4_rules(call: Inference) -> None:
    check_codes(call, 4, "awq", "wna16")
    n, k, groups = (call.sizes[name] for name in ("n", "k", "groups"))
    if n % 8 or k % groups:
        raise ArgumentError(
            f"scales: expected a count of groups that divides {k}, and a multiple of 8 columns,"
            f" got {call.args['scales']}"
        )


@op(results={"out": "T[rows, n]"}, dynamic=("rows",), rules=_int4_rules)
def _int4_gemv(
    x: Annotated[Tensor, "T[rows, k]"],
    codes: Annotated[Tensor, "i32[lines, columns]"],
    zeros: Annotated[Tensor | None, "i32[groups, words]"],
    scales: Annotated[Tensor, "float[groups, n]"],
    bias: Annotated[Tensor | None, "float[n]"] = None,
    *,
    source: str = "awq",
) -> Tensor:
    """`linear` for nibbles that lie along N: `_repack`'s "awq" or "wna16"."""
    g_idx = torch.arange(k := x.shape[1]) // (k // len(scales))
    options = {"source": source, "bits": 4, "out_dtype": "f32"}
    weight = _dequantize_by_index.definition(codes, zeros, scales, g_idx, **options)
    product = x.float() @ weight.float().T
    return (product if bias is None else product + bias).to(x.dtype)
