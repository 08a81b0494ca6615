"""Writing, copying and converting vLLM's KV caches."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _kv_cache as views
from kernmill.compat._arguments import Out, check_isa, with_axes
from kernmill.errors import ArgumentError


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Out,
    value_cache: Out,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    tokens = slot_mapping.numel()
    caches = views.split(key_cache, value_cache, key.shape[-1], kv_cache_dtype)
    scales = views.scales(kv_cache_dtype, k_scale, v_scale)
    ops._write_split(key[:tokens], value[:tokens], slots=slot_mapping, **caches, **scales)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Out,
    value_cache: Out,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    tokens = slot_mapping.numel()
    caches = (views.typed(cache, kv_cache_dtype) for cache in (key_cache, value_cache))
    scales = views.scales(kv_cache_dtype, k_scale, v_scale)
    ops._write_rows(key[:tokens], value[:tokens], *caches, slot_mapping, **scales)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Out,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
) -> None:
    rows = kv_c[: slot_mapping.numel()], k_pe[: slot_mapping.numel()]
    if kv_cache_dtype == "fp8_ds_mla":
        ops._write_scaled_latent(
            *rows, views.typed(kv_cache, "fp8").view(torch.uint8), slot_mapping
        )
        return
    with_axes("kv_cache", kv_cache, "blocks", "block_size", "size")
    parts = views.typed(kv_cache, kv_cache_dtype).unsqueeze(2).tensor_split([kv_c.shape[-1]], 3)
    scales = views.scales(kv_cache_dtype, scale, scale)
    ops._write_rows(*(part.unsqueeze(1) for part in rows), *parts, slot_mapping, **scales)


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Out,
    value_cache: Out,
    slot_mapping: Tensor,
    isa: str,
) -> None:
    """A block lies as its shape says, for every `isa`."""
    check_isa(isa)
    tokens, caches = slot_mapping.numel(), views.head_major(key_cache, value_cache)
    ops._write_rows(key[:tokens], value[:tokens], *caches, slot_mapping)


def _sized_blocks(name: str, cache: Tensor, size: int) -> Tensor:
    blocks = views.block_bytes(name, cache)
    if blocks.shape[1] == size:
        return blocks
    if size < 1 or blocks.numel() % size or not blocks.is_contiguous():
        raise ArgumentError(f"{name}: expected whole blocks of {size} bytes, got {blocks.shape[1]}")
    return blocks.view(-1, size)


def swap_blocks(src: Tensor, dst: Out, block_size_in_bytes: int, block_mapping: Tensor) -> None:
    """The driver's copies on the current stream, one for each run of consecutive blocks."""
    if not (src.is_cuda or dst.is_cuda):
        raise ArgumentError("expected src or dst on a GPU, got both on the host")
    if not block_mapping.is_cpu or block_mapping.shape[1:] != (2,):
        raise ArgumentError("block_mapping: expected [pairs, 2] on the host")
    source = _sized_blocks("src", src, block_size_in_bytes)
    destination = _sized_blocks("dst", dst, block_size_in_bytes)
    may_join = src.untyped_storage().data_ptr() != dst.untyped_storage().data_ptr()
    runs: list[list[int]] = []
    for start, end in block_mapping.tolist():
        if not (-1 <= start < len(source) and -1 <= end < len(destination)):
            raise ArgumentError(f"block_mapping: no such blocks as {[start, end]}")
        if may_join and runs and start - runs[-1][0] == end - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        elif min(start, end) >= 0:
            runs.append([start, end, 1])
    for start, end, count in runs:
        destination[end : end + count].copy_(source[start : start + count], non_blocking=True)


def copy_blocks(key_caches: list[Out], value_caches: list[Out], block_mapping: Tensor) -> None:
    """The result is that of copying in order. The mapping is on the caches' device."""
    if len(key_caches) != len(value_caches):
        raise ArgumentError(f"value_caches: expected {len(key_caches)}, got {len(value_caches)}")
    keys = [views.block_bytes("key_caches", cache) for cache in key_caches]
    values = [views.block_bytes("value_caches", cache) for cache in value_caches]
    layers = list(zip(keys, values, strict=True))
    for number, (key, value) in enumerate(layers):  # So that no layer is copied, or all are.
        if len(key) != len(value) or not key.device == value.device == block_mapping.device:
            raise ArgumentError(
                f"layer {number}: expected as many blocks of keys as of values, on"
                f" {block_mapping.device}, got {len(key)} on {key.device} and {len(value)} on"
                f" {value.device}"
            )
    for layer in layers:
        ops._copy_blocks(*layer, block_mapping)


def convert_fp8(dst_cache: Out, src_cache: Tensor, scale: float, kv_cache_dtype: str) -> None:
    """`auto` means e4m3."""
    if dst_cache.shape != src_cache.shape:
        raise ArgumentError(f"dst_cache: expected {src_cache.shape}, got {dst_cache.shape}")
    codes = src_cache if src_cache.element_size() == 1 else dst_cache
    dtype = views.fp8_dtype(codes, "fp8" if kv_cache_dtype == "auto" else kv_cache_dtype)
    sides = []
    for name, cache in (("src_cache", src_cache), ("dst_cache", dst_cache)):
        blocks = views.flat_blocks(name, cache, src_cache)
        sides.append(blocks.view(torch.uint8) if cache.element_size() == 1 else blocks)
    ops._convert_cache(*sides, scale=scale, e5m2=dtype == torch.float8_e5m2)
