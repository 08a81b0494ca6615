"""Views of engines' KV caches, as kernmill's ops take them. None of them copies."""

import math
from typing import Any

import torch
from torch import Tensor

from kernmill.compat._arguments import with_axes
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.drivers import devices

_E4M3 = torch.float8_e4m3fn
_FP8 = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": torch.float8_e5m2}


def fp8_dtype(cache: Tensor, kv_cache_dtype: str) -> torch.dtype:
    """What the engine means by the bytes of a cache."""
    if kv_cache_dtype not in _FP8:
        known = ", ".join(["auto", *_FP8])
        raise UnsupportedError(f"kv_cache_dtype: expected one of {known}, got {kv_cache_dtype!r}")
    dtype = _FP8[kv_cache_dtype]
    if cache.dtype in (torch.uint8, torch.int8):
        if cache.is_cuda and "fnuz" in devices.target_of(str(cache.device)).instructions:
            raise UnsupportedError(
                "on this GPU the engine's caches of bytes are fnuz, which kernmill does not read or"
                f" write. Use a cache of 16 bits, or one of {dtype} that only kernmill touches"
            )
    elif cache.dtype != dtype:
        raise ArgumentError(f"expected a cache of bytes for {kv_cache_dtype}, got {cache.dtype}")
    return dtype


def typed(cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """vLLM keeps an fp8 cache in a tensor of bytes."""
    return cache if kv_cache_dtype == "auto" else cache.view(fp8_dtype(cache, kv_cache_dtype))


def scales(kv_cache_dtype: str, k_scale: Tensor, v_scale: Tensor) -> dict[str, Tensor]:
    if kv_cache_dtype == "auto":
        return {}
    return {"k_scales": k_scale.flatten(), "v_scales": v_scale.flatten()}


def split(key_cache: Tensor, value_cache: Tensor, size: int, kv_cache_dtype: str) -> dict[str, Any]:
    """The arguments that describe x-split caches with heads of `size`."""
    with_axes("key_cache", key_cache, "blocks", "kv_heads", "head_size / x", "block_size", "x")
    blocks, heads, chunks, block_size, chunk = key_cache.shape
    if chunks * chunk != size:
        raise ArgumentError(
            f"key_cache: expected heads of {size}, got {chunks} chunks of {chunk}; where the size"
            " is no multiple of that, use the flash layout, [blocks, block_size, kv_heads, size]"
        )
    if value_cache.shape != (due := (blocks, heads, size, block_size)):
        raise ArgumentError(f"value_cache: expected {list(due)}, got {list(value_cache.shape)}")
    try:
        keys, values = (c.view(blocks, heads, size * block_size) for c in (key_cache, value_cache))
    except RuntimeError:
        raise ArgumentError(
            "key_cache and value_cache: expected each head's page to be contiguous,"
            f" got strides {list(key_cache.stride())} and {list(value_cache.stride())}"
        ) from None
    keys, values = typed(keys, kv_cache_dtype), typed(values, kv_cache_dtype)
    return {"k_cache": keys, "v_cache": values, "chunk": chunk}


def head_major(key_cache: Tensor, value_cache: Tensor) -> list[Tensor]:
    axes = "blocks", "kv_heads", "block_size", "head_size"
    named = {"key_cache": key_cache, "value_cache": value_cache}
    return [with_axes(name, cache, *axes).transpose(1, 2) for name, cache in named.items()]


def flat_blocks(name: str, cache: Tensor, like: Tensor) -> Tensor:
    """[blocks, elements], with each block's elements in the order that those of `like` lie."""
    axes = sorted(range(1, cache.dim()), key=like.stride, reverse=True)
    try:
        return cache.permute(0, *axes).view(len(cache), math.prod(cache.shape[1:]))
    except RuntimeError:
        raise ArgumentError(
            f"{name}: expected blocks without gaps, got shape {list(cache.shape)}"
            f" with strides {list(cache.stride())}"
        ) from None


def block_bytes(name: str, cache: Tensor) -> Tensor:
    blocks = flat_blocks(name, cache, cache)
    if blocks.stride(1) != 1:
        raise ArgumentError(f"{name}: expected blocks without gaps, got strides {cache.stride()}")
    return blocks.view(torch.uint8)
