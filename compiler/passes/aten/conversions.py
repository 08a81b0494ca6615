"""Constants, conversions between dtypes, and the promotion of an elementwise op's operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from kernmill.compiler.frontend.indexing import broadcast
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import RULES, R, Refused, aten


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic has 32 bits or more."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def widened(x: Tensor) -> Tensor:
    return x.to(computed_in(x.dtype))


def wide(x: Tensor) -> Tensor:
    """In the dtype that long sums are kept in."""
    return x.to(current().wide if x.is_floating_point() else torch.int64)


def elementwise(op: Any, *operands: Tensor, dtype: Any = None, **options: Any) -> Tensor:
    """A primitive on operands of one dtype, which torch-mlir broadcasts."""
    shape = broadcast([operand.shape for operand in operands])
    return current().emit(op, *operands, like=(shape, dtype or operands[-1].dtype), **options)


def constant(number: Any, dtype: torch.dtype) -> Tensor:
    """A Python number or a dynamic size, as a tensor without axes."""
    if isinstance(number, torch.SymFloat | torch.SymBool | complex):
        raise Refused(f"it computes with {number}, and a dynamic size gives only integers")
    kind = torch.int64
    if not isinstance(number, torch.SymInt):
        kind = computed_in(dtype)
        if dtype.is_floating_point:
            number = float(number)
        elif dtype == torch.bool:
            number = int(number != 0)
        else:  # Integers wrap.
            half = 1 << 8 * kind.itemsize - 1
            number = (int(number) + half) % (2 * half) - half
    made = current().emit(aten.scalar_tensor.default, number, dtype=kind, like=((), kind))
    return convert(made, dtype)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch-mlir is told that u8 is i8, since it takes it for signed in some ops anyway."""

    def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
        signed = torch.int8 if dtype == torch.uint8 else dtype
        return current().emit(aten.to.dtype, x, signed, like=(x.shape, dtype))

    if x.dtype == dtype:
        return x
    if x.dtype.itemsize < 4:
        extended = cast(x, computed_in(x.dtype))
        return convert(extended & 255 if x.dtype == torch.uint8 else extended, dtype)
    if dtype == torch.bool:
        return x != 0
    if dtype.is_floating_point:
        return cast(convert(x, torch.float32) if dtype.itemsize < 4 else x, dtype)
    if x.is_floating_point():  # Out of range it is undefined in LLVM. This is what x86 gives.
        whole = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
        least = float(torch.iinfo(whole).min)
        return convert(cast(x.where(x.abs() < -least, least), whole), dtype)
    return cast(x, dtype)


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    return convert(value, dtype) if isinstance(value, Tensor) else constant(value, dtype)


def promoted(operands: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """Ready for arithmetic. As in torch, a scalar keeps its digits beside f16 and bf16."""

    def promote(operand: Any) -> Tensor:
        if dtype.is_floating_point and not (isinstance(operand, Tensor) and operand.dim()):
            return as_tensor(operand, computed_in(dtype))
        return convert(as_tensor(operand, dtype), computed_in(dtype))

    return list(map(promote, operands))


def compared(*operands: Any) -> list[Tensor]:
    """Ready for a comparison, for which torch rounds a scalar too."""
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    dtype = elementwise_dtypes(*operands, type_promotion_kind=kind)[1]
    return [convert(as_tensor(operand, dtype), computed_in(dtype)) for operand in operands]


def pointwise(*names: str) -> Callable[[R], R]:
    """A rule whose positional arguments are promoted to the result's dtype, and widened."""

    def register(function: R) -> R:
        def rule(out: Tensor, *operands: Any, **options: Any) -> Tensor:
            return function(*promoted(operands, out.dtype), **options)

        RULES.update(dict.fromkeys(names, rule))
        return function

    return register
