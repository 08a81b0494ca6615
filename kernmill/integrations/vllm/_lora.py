"""LoRA. Adapters are like experts, of which each token chooses one or none."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from kernmill import ops
from kernmill.errors import UnsupportedError


def _product(x: Tensor, stacked: Tensor, ids: Tensor) -> Tensor:
    """vLLM stacks the adapters' matrices as [adapters, 1, n, k]."""
    x = x.flatten(0, -2).to(stacked.dtype)
    return ops.grouped_linear(x, stacked[:, 0], ids[: x.shape[0], None])[:, 0]


def _add(y: Tensor, delta: Tensor, first: int = 0) -> None:
    columns = y.view(-1, y.shape[-1])[:, first : first + delta.shape[1]]
    columns += delta[:, : columns.shape[1]]


def _add_both(y: Tensor, x: Tensor, down: Tensor, up: Tensor, ids: Tensor, scale: float) -> None:
    width = min(y.shape[1], up.shape[2])
    ops.add_lora(y[:, :width], x, down[:, 0], up[:, 0, :width], ids[: x.shape[0]], scale=scale)


class Adapters(PunicaWrapperBase):
    """It reads the ids from buffers that last, so a CUDA graph follows them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for ids in self._token_lora_indices, self._sampler_indices:
            ids.fill_(-1)  # A graph's padding reads beyond the batch.

    def update_metadata(self, mapping: Any, slots: Any, max_loras: int, *_: Any, **__: Any) -> None:
        self._update_base_metadata(mapping, slots, max_loras)

    def add_shrink(
        self, y: Any, x: Tensor, downs: Sequence[Tensor], scale: float, **_: Any
    ) -> None:
        for part, down in zip(y, downs, strict=True):
            part.add_(_product(x, down, self._token_lora_indices), alpha=scale)

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        ups: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        **_: Any,
    ) -> None:
        for part, up, width in zip(x, ups, output_slices, strict=True):
            _add(y, _product(part, up, self._token_lora_indices)[:, :width], offset_start)
            offset_start += width

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        downs: Sequence[Tensor],
        ups: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        parts = y.split([*output_slices, y.shape[1] - sum(output_slices)], 1)
        for part, down, up in zip(parts, downs, ups, strict=False):
            _add_both(part, x, down, up, self._token_lora_indices, scale)

    def add_lora_embedding(self, y: Tensor, x: Tensor, up: Tensor, **_: Any) -> None:
        _add(y, _product(x, up, self._token_lora_indices))

    def add_lora_logits(
        self, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float, **_: Any
    ) -> None:
        _add_both(y, x, down, up, self._sampler_indices, scale)

    def apply_lora_full_linear(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("kernmill's LoRA cannot replace a classifier's head")
