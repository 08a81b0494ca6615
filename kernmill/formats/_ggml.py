"""The types of GGUF's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.formats._raw import Raw
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, viewed
from kernmill.runtime.weights.ggml import BLOCKS

DENSE = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


def from_gguf(data: Any, type: str, shape: Sequence[int]) -> Any:
    """The bytes of a GGUF tensor as a `Weight` [N, K] or [E, N, K].

    `type` is a name such as "Q4_K". "F32", "F16" and "BF16" give a tensor that views `data`.
    """
    name = getattr(type, "name", type)  # The `gguf` package's own enum serves too.
    if not isinstance(name, str) or name not in (*DENSE, *BLOCKS):
        raise UnsupportedError("type: " + _unknown("GGUF type", name, (*DENSE, *BLOCKS)))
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
    if name in BLOCKS:
        raw, block = Raw("data", data.reshape(*shape[:-1], -1), "u8"), BLOCKS[name]
        return raw.weight(block.type(*shape), lambda *slab: block.arrays(raw.first[slab]))
    return viewed(data.reshape(-1), DENSE[name]).reshape(shape)


def size_of(name: str, shape: Sequence[int]) -> int:
    """In bytes."""
    if name in DENSE:
        return math.prod(shape) * DTYPES[DENSE[name]].size
    block = BLOCKS[name]
    if len(shape) not in (2, 3) or shape[-1] % block.values:
        raise ArgumentError(
            f"shape: expected [N, K] or [E, N, K], where K is a multiple of {block.values} for"
            f" {name}, got {list(shape)}"
        )
    return math.prod(shape) // block.values * block.size
