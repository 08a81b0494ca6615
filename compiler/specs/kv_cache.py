"""The paged KV cache: writing it in each layout, and copying and converting its blocks."""

from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.specs.indices import put
from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import DTYPES, FP8_MAX

CACHED = "T|fp8|e5m2"
CACHES = {
    "k_cache": f"{CACHED}[blocks, block_size, kv_heads, head_size]",
    "v_cache": f"{CACHED}[blocks, block_size, kv_heads, value_size]",
}
# vLLM's layout. A head's page of keys is [head_size / piece, block_size, piece], where a piece is
# 16 bytes, and one of values is [head_size, block_size].
SPLIT_CACHES = dict.fromkeys(CACHES, f"{CACHED}[blocks, kv_heads, page]")
SCALES = {"k_scale": Scalar("f32", positive=True), "v_scale": Scalar("f32", positive=True)}
SCALE_TENSORS = {"k_scales": "f32[key_scales]", "v_scales": "f32[value_scales]"}
_LATENT, _ROTARY, _SCALED_TOGETHER = 512, 64, 128


def cache_rules(call: Inference) -> None:
    args, dtype = call.args, call.args["k_cache"].dtype
    if args["v_cache"] is not None and args["v_cache"].dtype != dtype:
        raise ArgumentError(f"v_cache: expected dtype {dtype}, like k_cache, got {args['v_cache']}")
    for name in (*SCALES, *SCALE_TENSORS):
        if args.get(name) is not None and DTYPES[dtype].size > 1:
            raise ArgumentError(f"{name}: expected None, since the caches are {dtype} and not fp8")
    heads = call.sizes["kv_heads"]
    for number, name in zip(SCALES, SCALE_TENSORS, strict=True):
        if (scales := args.get(name)) is not None and args.get(number) is not None:
            raise ArgumentError(f"{name}: expected None, since {number} is given")
        if scales is not None and scales.shape[0] not in (1, heads):
            raise ArgumentError(f"{name}: expected 1 scale, or one for {heads} heads, got {scales}")


def split_rules(call: Inference) -> None:
    cache_rules(call)
    cache, size = call.args["k_cache"], call.sizes["head_size"]
    piece = 16 // DTYPES[cache.dtype].size
    call.equal(piece, call.args["piece"], "k_cache: expected pieces of {} elements, got {}")
    if size % piece:
        raise ArgumentError(
            f"k_cache: the x-split layout holds {cache.dtype} heads of a multiple of {piece}, not"
            f" of {size}; the flash layout, [blocks, block_size, kv_heads, head_size], holds any"
        )
    if call.sizes["page"] % size:
        raise ArgumentError(f"k_cache: expected pages of whole heads of {size}, got {cache}")


def scale_of(scale: float | None, scales: Tensor | None) -> Tensor | float:
    """What multiplies [..., kv_heads, size]."""
    return scales[:, None] if scales is not None else 1 if scale is None else scale


def unsplit(k_cache: Tensor, v_cache: Tensor, head_size: int, piece: int) -> tuple[Tensor, Tensor]:
    """Views that start with [blocks, block_size, kv_heads]."""
    keys = k_cache.unflatten(2, (head_size // piece, -1, piece)).movedim(3, 1)
    return keys, v_cache.unflatten(2, (head_size, -1)).movedim(3, 1)


def _stored(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    if dtype == x.dtype:
        return x
    limit = torch.finfo(dtype).max
    quotient = torch.div(x.float(), scale)  # Rounded exactly on Vulkan too, where `/` is not.
    return quotient.clamp(-limit, limit).to(dtype)


_WRITING: dict[str, Any] = {
    "dynamic": ("tokens", "blocks"),
    "writes": (*CACHES,),
    "pinned": (*CACHES,),
}
_WRITTEN = {
    "k": "T[tokens, kv_heads, head_size]",
    "v": "T[tokens, kv_heads, value_size]",
    **CACHES,
    "slots": "index[tokens]",
    **SCALE_TENSORS,
}


@op(types=_WRITTEN, scalars=SCALES, rules=cache_rules, **_WRITING)
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """Store each token's key and value at slot = block * block_size + offset. -1 is padding.

    An fp8 cache holds each value divided by its scale (1 unless given), and saturates. `k_scales`
    and `v_scales` give the scales as tensors: one, or one for each head.
    """
    put(k_cache, slots, _stored(k, k_cache.dtype, scale_of(k_scale, k_scales)))
    put(v_cache, slots, _stored(v, v_cache.dtype, scale_of(v_scale, v_scales)))


@op(types=_WRITTEN, rules=cache_rules, **_WRITING)
def _write_rows(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """`write_kv` for vLLM, in which any negative slot is padding. So it is in the next two."""
    slots = slots.clamp(min=-1)
    write_kv.definition(k, v, k_cache, v_cache, slots, k_scales=k_scales, v_scales=v_scales)


@op(types={**_WRITTEN, "v": _WRITTEN["k"], **SPLIT_CACHES}, rules=split_rules, **_WRITING)
def _write_split(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    piece: int,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """`_write_rows` for the x-split layout."""
    keys, values = unsplit(k_cache, v_cache, k.shape[2], piece)
    slots = slots.clamp(min=-1)
    put(keys, slots, _stored(k, keys.dtype, scale_of(None, k_scales)))
    put(values, slots, _stored(v, values.dtype, scale_of(None, v_scales)))


def _scaled_latent_rules(call: Inference) -> None:
    if call.dtypes["T"] == "f32":
        raise ArgumentError("latent: expected dtype f16 or bf16, got f32")


@op(
    types={
        "latent": f"T[tokens, {_LATENT}]",
        "rotary": f"T[tokens, {_ROTARY}]",
        "cache": "u8[blocks, block_size, 656]",
        "slots": "index[tokens]",
    },
    dynamic=("tokens", "blocks"),
    writes=("cache",),
    pinned=("cache",),
    rules=_scaled_latent_rules,
)
def _write_scaled_latent(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    """DeepSeek's entries: the latent in fp8, an f32 scale for each 128, and `rotary` as it is."""
    runs = latent.float().unflatten(1, (-1, _SCALED_TOGETHER))
    scales = (runs.abs().amax(2, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(runs.dtype).tiny)
    parts = _stored(runs, torch.float8_e4m3fn, scales), scales, rotary.clone()
    entries = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)
    put(cache, slots.clamp(min=-1), entries)


def _conversion_rules(call: Inference) -> None:
    source, destination = call.args["source"], call.args["destination"]
    if (source.dtype == "u8") == (destination.dtype == "u8"):
        raise ArgumentError(f"expected bytes on exactly one side, got {source} and {destination}")


@op(
    types=dict.fromkeys(("source", "destination"), "float|u8[blocks, width]"),
    dynamic=("blocks", "width"),
    scalars={"scale": Scalar("f32", positive=True)},
    writes=("destination",),
    pinned=("source", "destination"),
    rules=_conversion_rules,
)
def _convert_cache(
    source: Tensor, destination: Tensor, *, scale: float = 1.0, e5m2: bool = False
) -> None:
    """Divide by `scale` on the way to bytes of fp8, or multiply by it on the way back."""
    dtype = torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn
    if source.dtype == torch.uint8:
        destination.copy_(source.view(dtype).float() * scale)
    else:
        destination.view(dtype).copy_(_stored(source, dtype, scale))


@op(
    types={
        "k_cache": "u8[blocks, key_bytes]",
        "v_cache": "u8[blocks, value_bytes]",
        "pairs": "index[copies, 2]",
    },
    dynamic=("blocks", "key_bytes", "value_bytes", "copies"),
    writes=("k_cache", "v_cache"),
    pinned=("k_cache", "v_cache"),
)
def _copy_blocks(k_cache: Tensor, v_cache: Tensor, pairs: Tensor) -> None:
    """Copy blocks (from, to), as if one after another. A pair with a -1 is padding."""
    for source, destination in pairs.tolist():
        for cache in (k_cache, v_cache) if min(source, destination) >= 0 else ():
            cache[destination] = cache[source]
