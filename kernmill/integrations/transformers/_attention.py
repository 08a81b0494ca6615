"""What transformers' attention interface calls.

A cache [batch, heads, length, D] is read where it lies, as blocks of one token.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernmill.errors import UnsupportedError
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers import _sharing, _source
from kernmill.integrations.transformers._mask import Carrier, Mask, mask_of

NAME = "kernmill"
HONOURED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
# What a caller may ask of stock attention. Like that, ours skips whatever else passes through.
REFUSED = {"dropout", "output_attentions", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k"}
# What models pass down to attention, though it has no bearing on it.
BYSTANDERS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
BYSTANDERS |= {"output_hidden_states", "output_router_logits", "num_items_in_batch", "labels"}


def asked(options: Mapping[str, Any]) -> set[str]:
    return {name for name, value in options.items() if value is not None and value is not False}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Any]:
    """`module._kernmill_strict` says whether a mask that the kernels lack is an error.

    Only accelerated modules have it. Others come here if they were made from the model's config.
    """
    if (strict := vars(module).get("_kernmill_strict")) is not None:
        if names := asked({"dropout": dropout or None, **options}) & REFUSED:
            raise UnsupportedError(f"kernmill's attention cannot honour {', '.join(sorted(names))}")
        if mask := _mask_for(module, query, key, attention_mask, options):
            return _paged(query, key, value, mask, options), None
    if strict and isinstance(attention_mask, Carrier) and not mask_of(attention_mask):
        raise UnsupportedError(
            "kernmill's attention takes causal, sliding-window and bidirectional masks with"
            " padding, but not packed sequences, chunks or other overlays"
        )
    if strict and attention_mask is not None:
        raise UnsupportedError(
            "attention_mask: expected padding, of shape [batch, length] with an entry for each"
            " token, and not a ready-made mask of four axes"
        )
    if isinstance(attention_mask, Carrier):
        attention_mask = attention_mask.dense()
    return _stock(module)(module, query, key, value, attention_mask, dropout=dropout, **options)


def _stock(module: Any) -> Any:
    call = _source.attention_call(module.__class__)
    is_sdpa = _sharing.viewed(module.config)._attn_implementation == "sdpa"
    return call.eager if call and call.eager and not is_sdpa else sdpa_attention_forward


def _mask_for(
    module: Any, query: Tensor, key: Tensor, given: Tensor | None, options: Mapping[str, Any]
) -> Mask | None:
    """What stock attention would see, if the kernels have such a mask."""
    batch, queries, keys = key.shape[0], query.shape[2], key.shape[2]
    if given is not None:
        mask = mask_of(given)
        fits = mask and (mask.batch, mask.queries, mask.keys) == (batch, queries, keys)
        return mask if fits else None
    # Without a mask eager attention sees all keys, and SDPA's diagonal starts at the first.
    causal = getattr(module, "is_causal", True) if (c := options.get("is_causal")) is None else c
    causal &= queries > 1 and _sharing.viewed(module.config)._attn_implementation != "eager"
    if causal and queries > keys:
        return None
    return Mask(batch, queries, keys, queries if causal else keys, None, causal, None, key.device)


def _paged(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: Mapping[str, Any]
) -> Tensor:
    if dtype := autocast_dtype(query):
        query, key, value = (each.to(dtype) for each in (query, key, value))
    if (pitch := _pitch(key)) is None or pitch != _pitch(value):  # Activations, and no cache.
        key, value = key.contiguous(), value.contiguous()
        pitch = _pitch(key)
    caches = _as_blocks(key, pitch), _as_blocks(value, pitch)
    scaling, softcap = options.get("scaling"), options.get("softcap")
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    part = parts.Attention(scale, softcap and float(softcap), options.get("s_aux"))
    q = query.expand(mask.batch, -1, -1, -1).transpose(1, 2).flatten(0, 1)
    q, table = q if q.stride(2) == 1 else q.contiguous(), mask.table(pitch, 0, mask.keys)
    run = parts.COMPILED[parts.Attention].bind(part)
    out = run(q, *caches, table, *mask.sequences, mask.causal, mask.window)
    return out.unflatten(0, (mask.batch, mask.queries))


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
