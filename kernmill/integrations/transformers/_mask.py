"""What transformers' mask interface calls. A mask is a block table, in which padding is -1."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.errors import UnsupportedError
from kernmill.integrations.transformers import _sharing

_VERSIONED = partial(torch.inference_mode, False)  # Inference tensors do not count writes.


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


class Carrier(Tensor):
    """Takes a `Mask` through a model, which passes on nothing but a tensor of four axes.

    Whoever computes with it gets the stock mask, which is built only then.
    """

    _kernmill_mask: Mask
    dense: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.dense(), (args, kwargs or {}))
        with _VERSIONED() if op.is_view else nullcontext():
            return op(*args, **kwargs)


def mask_of(value: Any) -> Mask | None:
    """None too if the tensor has been written to."""
    mask = getattr(value, "_kernmill_mask", None)
    return mask if mask and not value._version else None


def make_mask(*, config: Any, dtype: torch.dtype, device: Any, **options: Any) -> Tensor:
    if config.output_attentions:
        raise UnsupportedError("kernmill's attention cannot honour output_attentions")
    is_sdpa = _sharing.viewed(config)._attn_implementation == "sdpa"
    stock = masking_utils.sdpa_mask if is_sdpa else masking_utils.eager_mask
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    dense: Any = partial(stock, config=config, dtype=dtype, device=device, **options)
    if is_tracing() or not (mask := _recognized(torch.device(device), **options)):
        return dense()
    shape, kind = (mask.batch, 1, mask.queries, mask.keys), torch.bool if is_sdpa else dtype
    with _VERSIONED():
        carrier: Any = Tensor._make_wrapper_subclass(Carrier, shape, dtype=kind, device=device)
    carrier.dense, carrier._kernmill_mask = cache(_VERSIONED()(dense)), mask
    return carrier


def as_plain_tensor(carrier: Carrier) -> Tensor:
    """Which can be an input of a compiled graph, and still brings its `Mask` to eager code."""
    with _VERSIONED():
        plain: Any = carrier.dense().clone()
    plain._kernmill_mask = mask_of(carrier)
    return plain


def _recognized(
    device: torch.device,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,  # How to build a dense mask.
) -> Mask | None:
    causal, window = mask_function is not masking_utils.bidirectional_mask_function, None
    if causal and mask_function is not masking_utils.causal_mask_function:
        sliding = masking_utils.sliding_window_causal_mask_function(local_size or 0)
        if not _same_function(mask_function, sliding):
            return None
        window = local_size
    length = q_offset + (q_length - kv_offset) if causal else kv_length
    if attention_mask is not None:
        attention_mask = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    return Mask(batch_size, q_length, kv_length, length, attention_mask, causal, window, device)
