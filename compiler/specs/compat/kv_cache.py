"""Engines' KV caches: writing them in each layout, and copying and converting their blocks."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs import kv_cache
from kernmill.compiler.specs.indices import put
from kernmill.compiler.specs.kv_cache import CACHES, SCALE_TENSORS, cache_rules, scale_of, stored
from kernmill.compiler.specs.spec import Inference, Positive, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import DTYPES, FP8_MAX

# vLLM's layout. A head's page of keys is [head_size / chunk, block_size, chunk], where a chunk is
# 16 bytes, and one of values is [head_size, block_size].
SPLIT_CACHES = dict.fromkeys(kv_cache.CACHES, f"{kv_cache.CACHED}[blocks, kv_heads, page]")
_LATENT, _ROTARY, _SCALED_TOGETHER = 512, 64, 128


def split_rules(call: Inference) -> None:
    cache_rules(call)
    cache, size = call.args["k_cache"], call.sizes["head_size"]
    chunk = 16 // DTYPES[cache.dtype].size
    call.equal(chunk, call.args["chunk"], "k_cache: expected chunks of {} elements, got {}")
    if size % chunk:
        raise ArgumentError(
            f"k_cache: the x-split layout holds {cache.dtype} heads of a multiple of {chunk}, not"
            f" of {size}; the flash layout, [blocks, block_size, kv_heads, head_size], holds any"
        )
    if call.sizes["page"] % size:
        raise ArgumentError(f"k_cache: expected pages of whole heads of {size}, got {cache}")


def unsplit(k_cache: Tensor, v_cache: Tensor, head_size: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Views that start with [blocks, block_size, kv_heads]."""
    keys = k_cache.unflatten(2, (head_size // chunk, -1, chunk)).movedim(3, 1)
    return keys, v_cache.unflatten(2, (head_size, -1)).movedim(3, 1)


@op(dynamic=("tokens", "blocks"), rules=cache_rules)
def _write_rows(
    k: Annotated[Tensor, "T[tokens, kv_heads, head_size]"],
    v: Annotated[Tensor, "T[tokens, kv_heads, value_size]"],
    k_cache: Annotated[Tensor, CACHES["k_cache"], "written", "pinned"],
    v_cache: Annotated[Tensor, CACHES["v_cache"], "written", "pinned"],
    slots: Annotated[Tensor, "index[tokens]"],
    *,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
) -> None:
    """`write_kv` for vLLM, in which any negative slot is padding. So it is in the next two."""
    slots = slots.clamp(min=-1)
    kv_cache.write_kv.definition(**locals())


@op(dynamic=("tokens", "blocks"), rules=split_rules)
def _write_split(
    k: Annotated[Tensor, "T[tokens, kv_heads, head_size]"],
    v: Annotated[Tensor, "T[tokens, kv_heads, head_size]"],
    k_cache: Annotated[Tensor, SPLIT_CACHES["k_cache"], "written", "pinned"],
    v_cache: Annotated[Tensor, SPLIT_CACHES["v_cache"], "written", "pinned"],
    slots: Annotated[Tensor, "index[tokens]"],
    chunk: int,
    *,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
) -> None:
    """`_write_rows` for the x-split layout."""
    keys, values = unsplit(k_cache, v_cache, k.shape[2], chunk)
    slots = slots.clamp(min=-1)
    put(keys, slots, stored(k, keys.dtype, scale_of(None, k_scales)))
    put(values, slots, stored(v, values.dtype, scale_of(None, v_scales)))


def _scaled_latent_rules(call: Inference) -> None:
    if call.dtypes["T"] == "f32":
        raise ArgumentError("latent: expected dtype f16 or bf16, got f32")


@op(dynamic=("tokens", "blocks"), rules=_scaled_latent_rules)
def _write_scaled_latent(
    latent: Annotated[Tensor, f"T[tokens, {_LATENT}]"],
    rotary: Annotated[Tensor, f"T[tokens, {_ROTARY}]"],
    cache: Annotated[Tensor, "u8[blocks, block_size, 656]", "written", "pinned"],
    slots: Annotated[Tensor, "index[tokens]"],
) -> None:
    """DeepSeek's entries: the latent in fp8, an f32 scale for each 128, and `rotary` as it is."""
    runs = latent.float().unflatten(1, (-1, _SCALED_TOGETHER))
    scales = (runs.abs().amax(2, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(runs.dtype).tiny)
    rotary = rotary.clone(memory_format=torch.contiguous_format)
    parts = stored(runs, torch.float8_e4m3fn, scales), scales, rotary
    entries = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)
    put(cache, slots.clamp(min=-1), entries)


def _conversion_rules(call: Inference) -> None:
    source, destination = call.args["source"], call.args["destination"]
    if (source.dtype == "u8") == (destination.dtype == "u8"):
        raise ArgumentError(f"expected bytes on exactly one side, got {source} and {destination}")


@op(dynamic=("blocks", "width"), rules=_conversion_rules)
def _convert_cache(
    source: Annotated[Tensor, "float|u8[blocks, width]", "pinned"],
    destination: Annotated[Tensor, "float|u8[blocks, width]", "written", "pinned"],
    *,
    scale: Positive = 1.0,
    e5m2: bool = False,
) -> None:
    """Divide by `scale` on the way to bytes of fp8, or multiply by it on the way back."""
    dtype = torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn
    if source.dtype == torch.uint8:
        destination.copy_(source.view(dtype).float() * scale)
    else:
        destination.view(dtype).copy_(stored(source, dtype, scale))


@op(dynamic=("blocks", "key_bytes", "value_bytes", "copies"))
def _copy_blocks(
    k_cache: Annotated[Tensor, "u8[blocks, key_bytes]", "written", "pinned"],
    v_cache: Annotated[Tensor, "u8[blocks, value_bytes]", "written", "pinned"],
    pairs: Annotated[Tensor, "index[copies, 2]"],
) -> None:
    """Copy blocks (from, to), as if one after another. A pair with a -1 is padding."""
    for source, destination in pairs.tolist():
        for cache in (k_cache, v_cache) if min(source, destination) >= 0 else ():
            cache[destination] = cache[source]
