"""Writing the KV cache, which is taken to be e4m3 if there are scales."""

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
