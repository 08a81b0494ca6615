# mypy: ignore-errors
"""Writing, converting and copying caches. A cache is taken to be e4m3 if there are scales."""

import ml_dtypes
import numpy as np


def _to_fp8(x, scale):
    quotient = (x / np.float32(scale).reshape(-1, 1)).astype(np.float32).clip(-448, 448)
    return quotient.astype(ml_dtypes.float8_e4m3fn)


def write_kv(k, v, k_cache, v_cache, slots, **scales):
    if scales:
        k, v = (_to_fp8(x, scale) for x, scale in zip((k, v), scales.values(), strict=True))
    for token, slot in enumerate(slots):
        if slot >= 0:
            place = divmod(slot, k_cache.shape[1])
            k_cache[place], v_cache[place] = k[token], v[token]


_write_rows = write_kv


def split_places(size, block_size, piece):
    """Where in a page of keys, and in one of values, each offset's columns lie."""
    offset, column = np.ogrid[:block_size, :size]
    keys = (column // piece * block_size + offset) * piece + column % piece
    return keys, column * block_size + offset


def _write_split(k, v, k_cache, v_cache, slots, piece, **scales):
    size = k.shape[2]
    pages = list(
        zip((k_cache, v_cache), split_places(size, k_cache.shape[2] // size, piece), strict=True)
    )
    rows = [cache[:, :, places].swapaxes(1, 2) for cache, places in pages]
    write_kv(k, v, *rows, slots, **scales)
    for (cache, places), written in zip(pages, rows, strict=True):
        cache[:, :, places] = written.swapaxes(1, 2)


def _write_scaled_latent(latent, rotary, cache, slots):
    """For bf16."""
    for token in np.flatnonzero(slots >= 0):
        runs = latent[token].reshape(4, 128)
        scales = np.maximum(abs(runs).max(1) / 448, 2.0**-126).astype(np.float32)
        parts = _to_fp8(runs, scales), scales, rotary[token].astype(ml_dtypes.bfloat16)
        cache[divmod(slots[token], cache.shape[1])] = list(b"".join(p.tobytes() for p in parts))


def _convert_cache(source, destination, scale):
    """From fp8."""
    destination[:] = source.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float) * scale


def _copy_blocks(k_cache, v_cache, pairs):
    for source, destination in pairs[(pairs >= 0).all(1)]:
        k_cache[destination], v_cache[destination] = k_cache[source], v_cache[source]
