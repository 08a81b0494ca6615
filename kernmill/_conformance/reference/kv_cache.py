"""Writing, converting and copying caches. A cache is taken to be e4m3 if there are scales."""

from typing import Any

import ml_dtypes
import numpy as np

from kernmill._conformance.reference.common import Array


def _to_fp8(x: Array, scale: Array) -> Array:
    quotient = (x / np.float32(scale).reshape(-1, 1)).astype(np.float32).clip(-448, 448)
    return quotient.astype(ml_dtypes.float8_e4m3fn)


def write_kv(
    k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, **scales: Array
) -> None:
    if scales:
        k, v = (_to_fp8(x, scale) for x, scale in zip((k, v), scales.values(), strict=True))
    for token, slot in enumerate(slots):
        if slot >= 0:
            place = divmod(slot, k_cache.shape[1])
            k_cache[place], v_cache[place] = k[token], v[token]


_write_rows = write_kv


def split_places(size: int, block_size: int, piece: int) -> tuple[Array, ...]:
    """Where in a page of keys, and in one of values, each offset's columns lie."""
    offset, column = np.ogrid[:block_size, :size]
    keys = (column // piece * block_size + offset) * piece + column % piece
    return keys, column * block_size + offset


def _write_split(
    k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, piece: int, **scales: Array
) -> None:
    size = k.shape[2]
    pages = list(
        zip((k_cache, v_cache), split_places(size, k_cache.shape[2] // size, piece), strict=True)
    )
    rows = [cache[:, :, places].swapaxes(1, 2) for cache, places in pages]
    write_kv(k, v, rows[0], rows[1], slots, **scales)
    for (cache, places), written in zip(pages, rows, strict=True):
        cache[:, :, places] = written.swapaxes(1, 2)


def _write_scaled_latent(latent: Array, rotary: Array, cache: Array, slots: Array) -> None:
    """For bf16."""
    for token in np.flatnonzero(slots >= 0):
        runs = latent[token].reshape(4, 128)
        scales = np.maximum(abs(runs).max(1) / 448, 2.0**-126).astype(np.float32)
        parts = _to_fp8(runs, scales), scales, rotary[token].astype(ml_dtypes.bfloat16)
        cache[divmod(slots[token], cache.shape[1])] = list(b"".join(p.tobytes() for p in parts))


def _convert_cache(source: Any, destination: Array, scale: float, e5m2: bool = False) -> None:
    """From fp8."""
    dtype = ml_dtypes.float8_e5m2 if e5m2 else ml_dtypes.float8_e4m3fn
    destination[:] = source.astype(np.uint8).view(dtype).astype(float) * scale


def _copy_blocks(k_cache: Array, v_cache: Array, pairs: Array) -> None:
    for source, destination in pairs[(pairs >= 0).all(1)]:
        k_cache[destination], v_cache[destination] = k_cache[source], v_cache[source]
