"""What the families of cases share."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

import kernmill as km
from kernmill._conformance.measure import Bound
from kernmill._conformance.reference.common import FP8_ACTIVATIONS, INT8_ACTIVATIONS, TOLERANCE

Args = dict[str, Any]
Calls = Iterator[Args]
Shape = tuple[int, ...]

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3 = torch.float8_e4m3fn
INT4, INT8 = ("int4", 128, True), ("int8", None, True)
FP8 = ("fp8", None, True)


def randn(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def gap(dtype: torch.dtype) -> float:
    """What `awkward` leaves between the elements: NaN, or an index far out of range."""
    if dtype.is_floating_point:
        return math.nan
    return True if dtype == torch.bool else min(2**30, torch.iinfo(dtype).max)


def awkward(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, one element into their storage, with odd strides and NaN in the gaps."""
    fill = gap(tensor.dtype)
    padded = [size + 1 for size in tensor.shape]
    storage = torch.full((1 + math.prod(padded),), fill, dtype=tensor.dtype)
    return storage[1:].view(padded)[tuple(map(slice, tensor.shape))].copy_(tensor)


def weight(dtype: torch.dtype, shape: Shape, kind: tuple[str, int | None, bool] | None) -> Any:
    """`kind` is None for a tensor, or the arguments of km.quantize."""
    dense = randn(dtype, *shape, scale=shape[-1] ** -0.5)
    if kind is None:
        return dense
    name, group, symmetric = kind
    return km.quantize(dense, name, group=group, symmetric=symmetric)


class Named(list[Any]):
    """A long argument, which a case's id shows by name."""

    def __init__(self, name: str, items: Iterable[Any]) -> None:
        super().__init__(items)
        self.name = name

    def __str__(self) -> str:
        return self.name


class Case(NamedTuple):
    make: Callable[..., Calls]  # Named as its op. It yields the arguments of each call.
    args: tuple[Any, ...]  # The first is the dtype that sets the tolerance.
    options: Args
    strided: bool  # Every tensor is made awkward, and the outputs are passed in.
    portable: bool  # Also run on the CPU kernels that an AVX2 host would pass over.
    bound: Bound

    @property
    def op(self) -> str:
        return self.make.__name__

    def calls(self) -> Calls:
        for args in self.make(*self.args, **self.options):
            if self.strided:
                args = {
                    n: awkward(v) if isinstance(v, torch.Tensor) else v for n, v in args.items()
                }
            yield args

    def __str__(self) -> str:
        words = [str(a).removeprefix("torch.") for a in self.args]
        words += [f"{k}={v}" if isinstance(v, str) else k for k, v in self.options.items()]
        text = "-".join([self.op, *words, *["strided"] * self.strided])
        return text.translate(str.maketrans(",", "_", " '()[]"))


def case(
    make: Callable[..., Calls],
    *args: Any,
    strided: bool = False,
    portable: bool = False,
    bound: Bound | None = None,
    **options: Any,
) -> Case:
    usual = TOLERANCE[args[0]]
    if make.__name__ == "fused_experts":
        # A GPU keeps the first product in 16 bits, which gives some numbers the next code.
        rounded = {"fp8": FP8_ACTIVATIONS, "int8": INT8_ACTIVATIONS}
        usual = rounded.get(options.get("act_quant", ""), 2 * usual)
    return Case(make, args, options, strided, portable, usual if bound is None else bound)
