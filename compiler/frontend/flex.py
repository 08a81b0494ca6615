"""Traces torch's `flex_attention` as a call of `paged_attention`, with the same hooks."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernmill.compiler.frontend import opaque
from kernmill.compiler.specs import OPS
from kernmill.errors import UnsupportedError

_MODULE = "torch.nn.attention.flex_attention"
_UNCOMPILED = "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
_HIDDEN, _MASKED, _FULL = range(3)  # What a `BlockMask` says of a block.


@contextmanager
def as_paged_attention() -> Iterator[None]:
    """Outside `torch.compile`, torch would start a compilation of its own within the trace."""
    settings = vars(sys.modules[_MODULE]) if _MODULE in sys.modules else {}
    before, settings[_UNCOMPILED] = settings.get(_UNCOMPILED), True
    try:
        with _Flex():
            yield
    finally:
        settings[_UNCOMPILED] = before


class _Flex(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_flex = (
            isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "flex_attention"
        )
        return (_attend if is_flex else func)(*args, **(kwargs or {}))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    of_score_mod: tuple[Any, ...] = (),
    of_mask_mod: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Each of the batch is a sequence, whose keys are pages of one. The LSE is in base 2."""
    if options.get("OUTPUT_MAX"):
        raise UnsupportedError("flex_attention cannot give max_scores in a compiled function")
    (batch, _, queries, _), (sharers, _, keys, _) = q.shape, k.shape
    earlier, sees = keys - queries, _mask_mod(block_mask, of_mask_mod, keys)
    counted: Any = {"dtype": torch.int32, "device": q.device}
    k, v = (x.transpose(1, 2).flatten(0, 1).unsqueeze(1) for x in (k, v))
    arguments = OPS["paged_attention"].signature.bind(
        q.transpose(1, 2).flatten(0, 1),
        k,
        v,
        torch.arange(sharers * keys, **counted).view(sharers, keys).expand(batch, keys),
        torch.full([batch], keys, **counted),
        torch.arange(batch + 1, **counted) * queries,
        scale=scale,
        causal=False,
        return_lse=True,
        score_mod=lambda score, b, h, i, j: score_mod(score, b, h, i - earlier, j, *of_score_mod),
        mask_mod=sees and (lambda b, h, i, j: sees(b, h, i - earlier, j)),
    )
    arguments.apply_defaults()
    results = opaque.call(OPS["paged_attention"], tuple(arguments.arguments.values()))
    out, lse = (x.unflatten(0, (batch, queries)).transpose(1, 2) for x in results)
    return out, lse / math.log(2), lse.new_empty(0)


def _mask_mod(block_mask: tuple[Any, ...], captured: tuple[Any, ...], keys: int) -> Any:
    """As in torch's own kernels, the lists of blocks come before the mask's function."""
    _, _, counts, masked, full_counts, full, *_, height, width, mask_mod = block_mask
    if height == width == sys.modules[_MODULE]._LARGE_SPARSE_BLOCK_SIZE:  # None was given.
        return None
    blocks = (keys + width - 1) // width
    kinds = masked.new_full((*masked.shape[:-1], blocks + 1), _HIDDEN)
    for kind, count, listed in ((_MASKED, counts, masked), (_FULL, full_counts, full)):
        if listed is not None:
            is_listed = torch.arange(listed.shape[-1], device=listed.device) < count[..., None]
            kinds = kinds.scatter(-1, listed.long().where(is_listed, blocks), kind)

    def sees(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        own = (0 if size == 1 else i for i, size in zip((seq, head), kinds.shape, strict=False))
        kind = kinds[(*own, q_index // height, kv_index // width)]
        return (kind == _FULL) | (
            (kind == _MASKED) & mask_mod(seq, head, q_index, kv_index, *captured)
        )

    return sees
