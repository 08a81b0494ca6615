"""What transformers' attention interface calls.

A cache [batch, heads, length, D] is read where it lies, as blocks of one token.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers import _sharing, _source
from kernmill.integrations.transformers._mask import Carrier, Mask, mask_of

NAME = "kernmill"
HONOURED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
HONOURED |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
# What a caller may ask of stock attention. Like that, ours skips whatever else passes through.
REFUSED = {"dropout", "output_attentions", "position_bias", "block_table"}
# What models pass down to attention, though it has no bearing on it.
BYSTANDERS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
BYSTANDERS |= {"output_hidden_states", "output_router_logits", "num_items_in_batch", "labels"}
_MASK_DTYPES = torch.bool, torch.float32, torch.float16, torch.bfloat16


def asked(options: Mapping[str, Any]) -> set[str]:
    return {name for name, value in options.items() if value is not None and value is not False}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def is_served(module: Any) -> bool:
    return (
        getattr(module, "_kernmill_attends", False) and module.config._attn_implementation == NAME
    )


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Modules that were made later from the model's config come here too, and are not served."""
    is_step = hasattr(attention_mask, "attend")  # Inside a layer that runs as one function.
    if not is_step and not is_served(module):
        mask = attention_mask.dense() if isinstance(attention_mask, Carrier) else attention_mask
        return _stock(module)(module, query, key, value, mask, dropout=dropout, **options)
    if names := asked({"dropout": dropout or None, **options}) & REFUSED:
        raise UnsupportedError(f"kernmill's attention cannot honour {', '.join(sorted(names))}")
    scaling, softcap = options.get("scaling"), options.get("softcap")
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    part = parts.Attention(scale, float(softcap) if softcap else None, options.get("s_aux"))
    if is_step:
        return attention_mask.attend(query, key, value, part), None  # type: ignore[union-attr]
    if dtype := autocast_dtype(query):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    causal = getattr(module, "is_causal", True) if (c := options.get("is_causal")) is None else c
    if options.get("cu_seq_lens_q") is not None and _leaves_packing(attention_mask, query):
        return _packed(query, key, value, part, causal, options), None
    # Without a mask eager attention sees all keys, and SDPA's diagonal starts at the first.
    causal = causal and _sharing.viewed(module.config)._attn_implementation != "eager"
    run: Any = _attend
    if is_tracing():
        run = torch.compiler.disable(_attend) if _is_own_backend() else _attend_in_graph
    return run(query, key, value, attention_mask, causal, *part), None


def _stock(module: Any) -> Any:
    call = _source.attention_call(module.__class__)
    is_sdpa = _sharing.viewed(module.config)._attn_implementation == "sdpa"
    return call.eager if call and call.eager and not is_sdpa else sdpa_attention_forward


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`causal` counts only if no mask is given."""
    batch, queries, keys = key.shape[0], query.shape[2], key.shape[2]
    part, sizes, device = parts.Attention(scale, softcap, sinks), (batch, queries, keys), key.device
    if (mask := mask_of(given)) and (mask.batch, mask.queries, mask.keys) == sizes:
        return _paged(query, key, value, mask, part)
    causal &= given is None and queries > 1
    if given is None and (queries <= keys or not causal):
        mask = Mask(*sizes, queries if causal else keys, None, causal, None, device)
        return _paged(query, key, value, mask, part)
    if given is None:
        given = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    dense = _broadcast(given, query.expand(batch, -1, -1, -1), keys)
    if dense.dtype != torch.bool or dense.shape[1:3] != (1, 1):
        return _paged(query, key, value, Mask(*sizes, keys, None, False, None, device), part, dense)
    present = dense[:, 0, 0]  # One query's mask is padding, and most of a static cache is.
    length = (present * torch.arange(1, keys + 1, dtype=torch.int32, device=device)).amax(1)
    return _paged(query, key, value, Mask(*sizes, length, present, False, None, device), part)


def _broadcast(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """To [batch, 1 or heads, queries, keys]. Like stock attention, it drops further keys."""
    batch, heads, queries, _ = query.shape
    mask = mask.dense() if isinstance(mask, Carrier) else mask
    own = mask[(None,) * (4 - mask.ndim)][..., :keys]
    if own.ndim != 4 or any(
        n not in (1, m) for n, m in zip(own.shape, (*query.shape[:3], keys), strict=True)
    ):
        raise ArgumentError(
            f"attention_mask: expected shape [{batch}, 1 or {heads}, {queries}, {keys}],"
            f" got {list(mask.shape)}"
        )
    own = own if own.dtype in _MASK_DTYPES else own.float()
    return own.expand(-1, -1, -1, keys).contiguous().expand(batch, -1, queries, -1)


@torch.library.custom_op("kernmill_transformers::attend", mutates_args=())
def _attend_in_graph(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Opaque, since it reads a cache by the strides that it really has."""
    with torch.no_grad():
        return _attend(query, key, value, given, causal, scale, softcap, sinks)


@_attend_in_graph.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(key.shape[0], query.shape[2], query.shape[1], value.shape[3])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_own_backend() -> bool:
    """kernmill's backend for `torch.compile` takes no opaque op."""
    if not (frame := getattr(symbolic_convert.tls, "current_tx", None)):
        return False
    return "kernmill" in str(getattr(frame.output.compiler_fn, "_compiler_name", ""))


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    part: parts.Attention,
    dense: Tensor | None = None,
) -> Tensor:
    q, pitch, *caches = _operands(query.expand(mask.batch, -1, -1, -1), key, value)
    operands = q, *caches, mask.table(pitch, 0, mask.keys), *mask.sequences
    if dense is None:
        out = parts.COMPILED[parts.Attention].bind(part)(*operands, mask.causal, mask.window)
    else:
        run = parts.COMPILED[parts.MaskedAttention].bind(parts.MaskedAttention(part))
        out = run(*operands, dense)
    return out.unflatten(0, (mask.batch, mask.queries))


def _leaves_packing(given: Tensor | None, query: Tensor) -> bool:
    """Whether the mask has nothing to add to `cu_seq_lens`. Otherwise it counts, as in SDPA."""
    mask = None if is_tracing() else mask_of(given)
    return given is None or bool(mask and mask.present is None and len(query) == 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: parts.Attention,
    causal: bool,
    options: Mapping[str, Any],
) -> Tensor:
    """Sequences that lie end to end, as in FlashAttention and in continuous batching."""
    starts, key_starts = options["cu_seq_lens_q"].int(), options.get("cu_seq_lens_k")
    window = options.get("sliding_window")
    if key_starts is None or len(key) > 1 or (window and not causal):
        raise UnsupportedError(
            "cu_seq_lens_q: expected cu_seq_lens_k too, a batch of one, and no two-sided window"
        )
    q, _, *caches = _operands(query, key, value)
    pages = options.get("max_length_k") or key.shape[2]
    table = key_starts[:-1, None].int() + torch.arange(pages, dtype=torch.int32, device=key.device)
    run = parts.COMPILED[parts.Attention].bind(part)
    return run(q, *caches, table, key_starts.diff().int(), starts, bool(causal), window)[None]


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, int, Tensor, Tensor]:
    """q with a row for each token, the caches' pitch, and the caches as blocks."""
    if (pitch := _pitch(key)) is None or pitch != _pitch(value):  # Activations, and no cache.
        key, value = key.contiguous(), value.contiguous()
        pitch = _pitch(key)
    q = query.transpose(1, 2).flatten(0, 1)
    caches = _as_blocks(key, pitch), _as_blocks(value, pitch)
    return q if q.stride(2) == 1 else q.contiguous(), pitch, *caches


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
