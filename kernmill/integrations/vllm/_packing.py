"""Packs weights as vLLM loads them, so that the model never exists unpacked.

vLLM's loaders know which rows of which layer a checkpoint's tensor is for, and which part belongs
to this rank. They say so by copying one view into another. So a `Weight` travels through them as a
meta tensor, the parameter is hollow, and the offsets of each such copy tell what goes where.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernmill import formats
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._checkpoint import blaming
from kernmill.integrations.vllm import _matrices
from kernmill.runtime.weight import Weight

aten = torch.ops.aten


class Quantized(NamedTuple):
    weight: Weight
    act_quant: str | None


_SOURCES: WeakKeyDictionary[Any, Quantized] = WeakKeyDictionary()  # By their stand-ins' storage.


def stand_in(weight: Weight, act_quant: str | None, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(weight.shape, dtype=dtype, device="meta")
    _SOURCES[tensor.untyped_storage()] = Quantized(weight, act_quant)
    return tensor


def load(model: Any, weights: Iterable[tuple[str, Tensor]], rounding: Any) -> Any:
    """`model.load_weights`, for hollow parameters too. `rounding` is for their dense values."""
    with _Packer(model, rounding) as packer:
        loaded = model.load_weights(weights)
    for target in packer.targets.values():
        is_first = target.name not in target.layer.matrices
        if not target.filled.all() and (is_first or target.filled.any()):
            raise ArgumentError(
                f"{target.label}: expected all its {target.filled.size} rows among the weights,"
                f" got {target.filled.sum()}"
            )
    return loaded


@dataclass
class _Target:
    """A hollow parameter, and what has arrived for it. Rows count on through all the experts."""

    label: str
    layer: Any
    name: str
    filled: Any
    dense: Tensor | None = None
    pieces: dict[int, Quantized] = field(default_factory=dict)  # By their first row.

    @property
    def parameter(self) -> Tensor:
        return getattr(self.layer, self.name)


class _Packer(TorchDispatchMode):
    def __init__(self, model: Any, rounding: Any) -> None:
        super().__init__()
        self._rounding, self.targets = rounding, dict[Any, _Target]()
        for path, layer, name in _matrices.each(model):
            if _matrices.is_hollow(parameter := getattr(layer, name)):
                filled = np.zeros(parameter.shape[:-1], bool).ravel()
                target = _Target(f"{path}.{name}", layer, name, filled)
                self.targets[parameter.untyped_storage()] = target

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.clone.default, aten._to_copy.default) and args[0].is_meta:
            return args[0].detach()
        if func is aten.copy_.default:
            into, source = args[:2]
            if target := self.targets.get(into.untyped_storage()):
                with blaming(target.label):
                    self._receive(target, into, source)
                return into
            if source.is_meta:  # For a layer that stays dense, such as an embedding.
                values = _source_of(source).weight.dequantize()
                args = (
                    into,
                    values.as_strided(source.shape, source.stride(), source.storage_offset()),
                )
        return func(*args, **kwargs or {})

    def _receive(self, target: _Target, into: Tensor, source: Tensor) -> None:
        parameter = target.parameter
        if into.shape != source.shape or into.shape[-1] != parameter.shape[-1]:
            raise ArgumentError(f"expected rows of {list(into.shape)}, got {list(source.shape)}")
        rows = torch.from_numpy(target.filled)
        rows.as_strided(into.shape[:-1], into.stride()[:-1], into.storage_offset()).fill_(True)
        if source.is_meta:
            target.pieces |= _pieces(into, source)
        else:
            if target.dense is None:
                target.dense = parameter.new_empty(parameter.shape)
            width = parameter.shape[-1]
            strides = [*(stride * width for stride in into.stride()[:-1]), 1]
            target.dense.as_strided(into.shape, strides, into.storage_offset() * width).copy_(
                source
            )
        if target.filled.all():
            _matrices.store(target.layer, target.name, *self._whole(target))
            target.dense, target.pieces = None, {}

    def _whole(self, target: _Target) -> tuple[Any, str | None]:
        if target.dense is not None and not target.pieces:
            if self._rounding:
                return self._rounding(target.dense), self._rounding.act_quant
            return target.dense, None
        modes = {piece.act_quant for piece in target.pieces.values()}
        if target.dense is not None or len(modes) > 1:
            raise UnsupportedError("vLLM joins weights here that are not quantized alike")
        *experts, height, _ = target.parameter.shape
        rows: dict[int, list[Weight]] = {}
        for first, piece in sorted(target.pieces.items()):
            rows.setdefault(first // height, []).append(piece.weight)
        joined = [parts[0] if len(parts) == 1 else formats.cat(parts) for parts in rows.values()]
        is_whole = len(joined[0].shape) == 2 + len(experts)
        return joined[0] if is_whole else formats.stack(joined), modes.pop()


def _source_of(view: Tensor) -> Quantized:
    if (found := _SOURCES.get(view.untyped_storage())) is None:
        raise UnsupportedError("this model's loader computes with a weight that is quantized")
    return found


def _pieces(into: Any, view: Any) -> Iterator[tuple[int, Quantized]]:
    """The matrices that a view of a stand-in covers, each with its first row in the target."""
    weight, act_quant = _source_of(view)
    *_, height, width = weight.shape
    if view.ndim < 2 or view.stride()[-2:] != (width, 1):
        raise UnsupportedError("this model's loader reorders a weight that is quantized")
    if view.shape == weight.shape and (view.ndim == 2 or into.stride(0) == height):
        yield into.storage_offset(), Quantized(weight, act_quant)
        return
    for place, matrix in zip(into, view, strict=True) if view.ndim == 3 else [(into, view)]:
        expert, within = divmod(matrix.storage_offset(), height * width)
        (row, column), (rows, columns) = divmod(within, width), matrix.shape
        part = weight[expert] if len(weight.shape) == 3 else weight
        if columns < width:
            part = part[row : row + rows, column : column + columns]
        elif rows < height:
            part = part[row : row + rows]
        yield place.storage_offset(), Quantized(part, act_quant)
