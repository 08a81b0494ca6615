"""What transformers' attention and mask interfaces call.

A cache [batch, heads, length, D] is read where it lies, as blocks of one token. The mask is then
a block table, in which padding is -1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from kernmill.errors import UnsupportedError
from kernmill.integrations.transformers import _parts as parts

# What models pass down to attention, though it has no bearing on it.
_BYSTANDERS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_BYSTANDERS |= {"output_hidden_states", "output_router_logits", "num_items_in_batch", "labels"}


@dataclass
class Mask:
    """Which keys the queries of one step see. The layers share it, and all that it derives."""

    batch: int
    queries: int
    keys: int
    length: int | Tensor  # The keys up to the last query's own. A static cache has more.
    present: Tensor | None  # [batch, at most keys], and False for padding.
    causal: bool
    window: int | None
    device: torch.device
    derived: dict[Any, Any] = field(default_factory=dict)

    def count(self, stop: int, step: int = 1) -> Tensor:
        return torch.arange(0, stop * step, step, dtype=torch.int32, device=self.device)

    @cached_property
    def sequences(self) -> tuple[Tensor, Tensor | None]:
        """`seq_lens` and `query_start`."""
        lengths = torch.zeros(self.batch, dtype=torch.int32, device=self.device).add_(self.length)
        return lengths, self.count(self.batch + 1, self.queries) if self.queries > 1 else None

    def table(self, pitch: int, first: int, pages: int) -> Tensor:
        """For sequences that start `pitch` blocks apart, from block `first` on."""
        if (key := (pitch, first, pages)) not in self.derived:
            table = self.count(self.batch, pitch)[:, None] + (self.count(pages) + first)
            if self.present is not None:
                table[:, : self.present.shape[1]].masked_fill_(~self.present, -1)
                table[:, self.present.shape[1] :] = -1
            self.derived[key] = table
        return self.derived[key]


def _same_function(one: Any, other: Any) -> bool:
    """Whether two closures have the same code and hold the same values."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_function, one, other))
    if not (hasattr(one, "__code__") and hasattr(other, "__code__")):
        return type(one) is type(other) is int and one == other
    held = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other))
    return one.__code__ is other.__code__ and _same_function(*held)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    device: Any = "cpu",
    **_: Any,  # How to build a dense mask.
) -> Tensor:
    """An empty tensor that carries the `Mask`, since only one of four axes passes through."""
    causal, window = mask_function is not masking_utils.bidirectional_mask_function, None
    if causal and mask_function is not masking_utils.causal_mask_function:
        sliding = masking_utils.sliding_window_causal_mask_function(local_size or 0)
        if not _same_function(mask_function, sliding):
            raise UnsupportedError(
                "kernmill's attention takes causal, sliding-window and bidirectional masks with"
                " padding, but not packed sequences, chunks or other overlays"
            )
        window = local_size
    length = q_offset + (q_length - kv_offset) if causal else kv_length
    if attention_mask is not None:
        attention_mask = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    carrier: Any = torch.empty(batch_size, 1, 0, 0, dtype=torch.bool, device=device)
    sizes = batch_size, q_length, kv_length, length
    carrier._kernmill = Mask(*sizes, attention_mask, causal, window, carrier.device)
    return carrier


def unhonoured(options: Mapping[str, Any]) -> list[str]:
    return [
        k for k, v in options.items() if k not in _BYSTANDERS and v is not None and v is not False
    ]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if names := unhonoured({"dropout": dropout or None, **options}):
        raise UnsupportedError(f"kernmill's attention cannot honour {', '.join(names)}")
    (batch, _, queries, head_size), keys = query.shape, key.shape[2]
    mask = getattr(attention_mask, "_kernmill", None)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if sliding_window and not causal:
            raise UnsupportedError("kernmill's attention has no window on both sides of a query")
        mask = Mask(batch, queries, keys, keys, None, causal, sliding_window, query.device)
    elif mask is None or (mask.batch, mask.queries, mask.keys) != (batch, queries, keys):
        raise UnsupportedError(
            "attention_mask: expected padding, of shape [batch, length] with an entry for each"
            " token, and not a ready-made mask of four axes"
        )
    if (pitch := _pitch(key)) is None or pitch != _pitch(value):  # Activations, and no cache.
        key, value = key.contiguous(), value.contiguous()
        pitch = _pitch(key)
    caches = _as_blocks(key, pitch), _as_blocks(value, pitch)
    scale = head_size**-0.5 if scaling is None else float(scaling)
    part = parts.Attention(scale, softcap and float(softcap), s_aux)
    q, table = query.transpose(1, 2).flatten(0, 1), mask.table(pitch, 0, keys)
    run = parts.COMPILED[parts.Attention].bind(part)
    out = run(q, *caches, table, *mask.sequences, mask.causal, mask.window)
    return out.unflatten(0, (batch, queries)), None


def _pitch(cache: Tensor) -> Any:
    """How many tokens apart its sequences lie. None if that is no whole number above zero."""
    if cache.stride(3) != 1:
        return None
    if cache.shape[0] == 1 or cache.shape[2] == 1:
        return 1
    between_sequences, _, between_tokens, _ = cache.stride()
    whole = between_sequences and between_tokens and between_sequences % between_tokens == 0
    return between_sequences // between_tokens if whole else None


def _as_blocks(cache: Tensor, pitch: int) -> Tensor:
    batch, heads, length, size = cache.shape
    step = cache.stride(0 if length == 1 else 2)
    shape = ((batch - 1) * pitch + length, 1, heads, size)
    return cache.as_strided(shape, (step, step, cache.stride(1), 1))
