"""The types of GGUF's tensors."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._lattices import WIDENED
from kernmill.formats._raw import Raw
from kernmill.runtime.call import arrays
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.ggml import FILE_BLOCKS, Block

QUANTIZED = FILE_BLOCKS | WIDENED
DENSE = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
DENSE |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


def from_gguf(data: Any, type: str, shape: Sequence[int], *, scale: Any = None) -> Any:
    """The bytes of a GGUF tensor as a `Weight` [N, K] or [E, N, K], or else as a tensor.

    `type` is a name such as "Q4_K". A dense one, such as "F16", gives a view of `data`. "NVFP4"
    may have one more `scale`, or one for each expert.
    """
    name = getattr(type, "name", type)  # The `gguf` package's own enum serves too.
    if not isinstance(name, str) or name not in (*DENSE, *QUANTIZED):
        raise UnsupportedError(f"type: {refusal(name)}")
    _, facts = arrays.describe("data", data)
    if facts.dtype != "u8":
        raise ArgumentError(f"data: expected dtype u8, got {facts.dtype}")
    sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
    if not isinstance(sizes, Sequence) or not all(
        isinstance(n, int | np.integer) and n > 0 for n in sizes
    ):
        raise ArgumentError(f"shape: expected positive sizes, got {shape!r}")
    shape = [int(size) for size in shape]
    if (size := math.prod(facts.shape)) != (due := size_of(name, shape)):
        raise ArgumentError(f"data: expected {due} bytes for {name} {shape}, got {size}")
    if scale is not None and name != "NVFP4":
        raise ArgumentError(f"scale: expected None for {name}")
    if name in DENSE:
        dtype = (
            DENSE[name] if hasattr(data, "astype") else getattr(sys.modules["torch"], DENSE[name])
        )
        return data.reshape(-1).view(dtype).reshape(shape)
    if len(shape) in (2, 3):
        return _weight(data, QUANTIZED[name], shape, scale)
    rows = [math.prod(shape[:-1]), shape[-1]]
    return _weight(data, QUANTIZED[name], rows, scale).dequantize().reshape(shape)


def _weight(data: Any, block: Block, shape: list[int], scale: Any) -> Weight:
    raw = Raw("data", data.reshape(*shape[:-1], -1), "u8")
    factors = raw.positive("scale", 1.0 if scale is None else scale)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = block.arrays(raw.first[expert, rows])
        return found | {"row_scales": np.full((len(found["codes"]), 1), factors[expert])}

    return raw.weight(block.type(*shape), source)


def refusal(name: object) -> str:
    return f"there is no decoder for the GGUF type {name!r}, but for {', '.join(sorted(QUANTIZED))}"


def size_of(name: str, shape: Sequence[int]) -> int:
    """In bytes."""
    if name in DENSE:
        return math.prod(shape) * np.dtype(DENSE[name]).itemsize
    block = QUANTIZED[name]
    if not shape or shape[-1] % block.values:
        raise ArgumentError(
            f"shape: expected rows that are a multiple of {block.values} long for {name},"
            f" got {list(shape)}"
        )
    return math.prod(shape) // block.values * block.size
