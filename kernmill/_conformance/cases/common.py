# mypy: ignore-errors
"""What the families of cases share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import kernmill as km
from kernmill._conformance import reference

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3 = torch.float8_e4m3fn
INT4, INT8 = ("int4", 128, True), ("int8", None, True)
FP8 = ("fp8", None, True)


def randn(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def gap(dtype):
    """What `awkward` leaves between the elements: NaN, or an index far out of range."""
    if dtype.is_floating_point:
        return math.nan
    return True if dtype == torch.bool else min(2**30, torch.iinfo(dtype).max)


def awkward(tensor):
    """The same values, one element into their storage, with odd strides and NaN in the gaps."""
    fill = gap(tensor.dtype)
    padded = [size + 1 for size in tensor.shape]
    storage = torch.full((1 + math.prod(padded),), fill, dtype=tensor.dtype)
    return storage[1:].view(padded)[tuple(map(slice, tensor.shape))].copy_(tensor)


def weight(dtype, shape, kind):
    """`kind` is None for a tensor, or the arguments of km.quantize."""
    dense = randn(dtype, *shape, scale=shape[-1] ** -0.5)
    if kind is None:
        return dense
    name, group, symmetric = kind
    return km.quantize(dense, name, group=group, symmetric=symmetric)


class Named(list):
    """A long argument, which a case's id shows by name."""

    def __init__(self, name, items):
        super().__init__(items)
        self.name = name

    def __str__(self):
        return self.name


class Case(NamedTuple):
    make: Callable  # Named as its op. It yields the arguments of each call.
    args: tuple  # The first is the dtype that sets the tolerance.
    options: dict
    strided: bool  # Every tensor is made awkward, and the outputs are passed in.
    portable: bool  # Also run on the CPU kernels that an AVX2 host would pass over.
    compare: Callable | None  # Asserts on (name, actual, expected), in place of the usual bound.

    @property
    def op(self):
        return self.make.__name__

    def calls(self):
        for args in self.make(*self.args, **self.options):
            if self.strided:
                args = {
                    n: awkward(v) if isinstance(v, torch.Tensor) else v for n, v in args.items()
                }
            yield args

    def __str__(self):
        words = [str(a).removeprefix("torch.") for a in self.args]
        words += [f"{k}={v}" if isinstance(v, str) else k for k, v in self.options.items()]
        text = "-".join([self.op, *words, *["strided"] * self.strided])
        return text.translate(str.maketrans(",", "_", " '()[]"))


def identical(name, actual, expected):
    assert reference.error(actual, expected) == 0, name


def case(make, *args, strided=False, portable=False, compare=None, **options):
    return Case(make, args, options, strided, portable, compare)
