"""Lets a dynamic cache of transformers grow in place, where it would be copied at every step.

The cache stays transformers' own. Its keys and values are views of a room with spare slots, and
whoever replaces them, as beam search does, makes the next step move them to a new room.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

_STEP = 128
_UPDATE = Cache.update
_UPDATES = {kind: kind.update for kind in (DynamicLayer, DynamicSlidingWindowLayer)}
# By the keys that end a room's used slots: the room, and where they and the values lie. As an
# attribute of the keys, that would be saved and copied with them.
_PLACES: Any = WeakIdKeyDictionary()


class Room:
    def __init__(self, like: Tensor, batch: int, capacity: int, heads: int, size: int) -> None:
        memory = like.new_zeros(2, batch, capacity, heads, size)  # Saving a view saves it all.
        self.blocks = memory.view(2, -1, 1, heads, size).unbind()
        self.keys, self.values = memory.transpose(2, 3).unbind()
        self.capacity, self.used = capacity, 0


def layer_of(cache: Any, index: int) -> Any:
    """The cache's layer, if it is of a kind that may live in a room."""
    if cache is None:
        return DynamicLayer()
    if getattr(cache.update, "__func__", None) is not _UPDATE or cache.offloading:
        return None
    layers = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:
        layers += [DynamicLayer() for _ in range(len(layers), index + 1)]
    if index >= len(layers) or getattr(layer := layers[index], "record_past", False):
        return None
    is_stock = getattr(layer.update, "__func__", None) is _UPDATES.get(type(layer), NotImplemented)
    return layer if is_stock else None


def held(layer: Any) -> int:
    return layer.keys.shape[2] if layer.is_initialized and layer.keys.dim() == 4 else 0


def reserve(layer: Any, x: Tensor, old: int, heads: int, size: int) -> Room:
    """A room that ends in the layer's `old` tokens, and has space for those of x."""
    batch, new, _ = x.shape
    capacity = ((old + new) * 5 // 4 // _STEP + 1) * _STEP
    room: Any  # Popped, so that of two caches with the same keys only one goes on in place.
    room, place = _PLACES.pop(layer.keys, (None, None)) if old else (None, None)
    if room and place == _place(layer) and room.used + new <= room.capacity <= 2 * capacity:
        return room
    room = Room(x, batch, capacity, heads, size)
    if old:
        room.keys[:, :, :old], room.values[:, :, :old], room.used = layer.keys, layer.values, old
    return room


def extend(layer: Any, room: Room, old: int, new: int) -> None:
    """Show the layer the tokens that have been written."""
    room.used += new
    kept = old + new
    if not layer.is_initialized:
        layer.lazy_initialization(room.keys, room.values)
    if layer.is_sliding:
        layer.cumulative_length += new
        kept = min(kept, layer.sliding_window - 1)
    layer.keys = room.keys.narrow(2, room.used - kept, kept)
    layer.values = room.values.narrow(2, room.used - kept, kept)
    _PLACES[layer.keys] = room, _place(layer)


def _place(layer: Any) -> tuple[Any, ...]:
    return layer.keys.data_ptr(), layer.values.data_ptr(), layer.keys.shape, layer.values.shape
