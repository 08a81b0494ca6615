"""An engine's tensors as a `Weight` that lasts for one call.

Nothing is remembered. A tensor that has the device's layout is read in place, and a kernel lays out
any other in scratch memory.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernmill import _cache, ops
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.errors import ArgumentError
from kernmill.runtime.call.status import LARGE_BYTES, slow_path
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import DTYPES, WeightType
from kernmill.runtime.weight import GPU_ALIGNMENT, Weight, describe
from kernmill.runtime.weights import layouts

FEW_ROWS = 4  # Up to so many, a raw weight is read in place where a kernel can.


class Stored(NamedTuple):
    """How an engine holds one part of a weight: see the op `_repack`."""

    data: Tensor
    source: str = "rows"
    options: Mapping[str, Any] = MappingProxyType({})


class _Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    bytes: int


@lru_cache(maxsize=1024)
def _plan(kind: WeightType, layout: str) -> tuple[str, dict[str, _Buffer]]:
    types: dict[str, Any] = layouts.buffer_types(kind, layout)
    return describe(kind, layout), {
        name: _Buffer(t.shape, torch_dtype(t.dtype), math.prod(t.shape) * DTYPES[t.dtype].size)
        for name, t in types.items()
    }


def layout_on(tensor: Tensor) -> str:
    if tensor.is_meta:
        return next((t.weight_layout for t in _cache.PRECOMPILING.get()), "panel16.v1")
    return devices.target_of(str(tensor.device)).weight_layout


def laid_out(
    kind: WeightType, layout: str, part: str, stored: Stored, **used: Tensor | None
) -> Tensor:
    """A new buffer for one part. `used` may tell `_repack` which experts the call needs."""
    (descriptor, buffers), data = _plan(kind, layout), stored.data
    if stored.source in layouts.TILINGS:
        theirs = _plan(kind, stored.source)[1][part]
        data = data.contiguous().view(theirs.dtype).view(*theirs.shape[:2], -1)
    elif len(kind.shape) == 2:
        data = data[None]
    buffer = data.new_empty(buffers[part].shape, dtype=buffers[part].dtype)
    words = buffer.view(torch.int32)
    ops._repack(data, words, descriptor, part, stored.source, **stored.options, **used)
    return buffer


def warn_of_repacking(kind: object, size: int) -> None:
    if size >= LARGE_BYTES:
        slow_path(
            f"a weight {kind} is repacked at each call: use the engine's packing step on this"
            " device if it has one, or else kernmill.formats and kernmill.ops"
        )


def weight_of(kind: WeightType, parts: Mapping[str, Stored], **used: Tensor | None) -> Weight:
    layout, buffers = layout_on(parts["codes"].data), []
    for name, due in _plan(kind, layout)[1].items():
        data, source, _ = stored = parts[name]
        is_whole = data.nbytes == due.bytes and data.is_contiguous()
        if source == layout and is_whole and data.data_ptr() % GPU_ALIGNMENT == 0:
            buffers.append(data.view(due.dtype).view(due.shape))
            continue
        if name == "codes":
            warn_of_repacking(kind, due.bytes)
        buffers.append(laid_out(kind, layout, name, stored, **used))
    return Weight(kind, layout, buffers)


def is_whole_tiles(kind: WeightType, layout: str) -> bool:
    """Whether the layout needs no padding."""
    depths = ((part, layouts.tiling(kind, layout, part.name).depth) for part in kind.parts.values())
    is_deep = all(kind.entries(part) % depth == 0 for part, depth in depths)
    return is_deep and kind.shape[-2] % layouts.PANEL == 0


def packed_form(kind: WeightType, buffer: Tensor) -> Tensor:
    """What a packing step returns for a buffer of whole tiles: [..., N, width, blocks].

    So it has an axis more than a raw matrix, and the width of its blocks tells its layout.
    """
    return buffer.view(*kind.shape[:-1], -1, buffer.shape[2])


def from_packed(name: str, kind: WeightType, part: str, tensor: Tensor) -> Stored:
    """The inverse of `packed_form`. Of equal layouts it names that of its device."""
    for layout in (layout_on(tensor), *layouts.TILINGS):
        due = _plan(kind, layout)[1][part]
        is_alike = tensor.shape[:-2] == kind.shape[:-1] and tensor.shape[-1] == due.shape[2]
        if is_alike and tensor.nbytes == due.bytes:
            return Stored(tensor, layout)
    raise ArgumentError(f"{name}: expected the packed {part} of {kind}, got {list(tensor.shape)}")
