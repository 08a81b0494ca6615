"""The paged KV cache, and writing it."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.indices import put
from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import DTYPES

CACHED = "T|fp8|e5m2"
CACHES = {
    "k_cache": f"{CACHED}[blocks, block_size, kv_heads, head_size]",
    "v_cache": f"{CACHED}[blocks, block_size, kv_heads, value_size]",
}
SCALES = {"k_scale": Scalar("f32", positive=True), "v_scale": Scalar("f32", positive=True)}
SCALE_TENSORS = {"k_scales": "f32[key_scales]", "v_scales": "f32[value_scales]"}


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


def scale_of(scale: float | None, scales: Tensor | None) -> Tensor | float:
    """What multiplies [..., kv_heads, size]."""
    return scales[:, None] if scales is not None else 1 if scale is None else scale


def stored(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    if dtype == x.dtype:
        return x
    limit = torch.finfo(dtype).max
    quotient = torch.div(x.float(), scale)  # Rounded exactly on Vulkan too, where `/` is not.
    return quotient.clamp(-limit, limit).to(dtype)


@op(dynamic=("tokens", "blocks"), scalars=SCALES, rules=cache_rules)
def write_kv(
    k: Annotated[Tensor, "T[tokens, kv_heads, head_size]"],
    v: Annotated[Tensor, "T[tokens, kv_heads, value_size]"],
    k_cache: Annotated[Tensor, CACHES["k_cache"], "written", "pinned"],
    v_cache: Annotated[Tensor, CACHES["v_cache"], "written", "pinned"],
    slots: Annotated[Tensor, "index[tokens]"],
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
) -> None:
    """Store each token's key and value at slot = block * block_size + offset. -1 is padding.

    An fp8 cache holds each value divided by its scale (1 unless given), and saturates. `k_scales`
    and `v_scales` give the scales as tensors: one, or one for each head.
    """
    put(k_cache, slots, stored(k, k_cache.dtype, scale_of(k_scale, k_scales)))
    put(v_cache, slots, stored(v, v_cache.dtype, scale_of(v_scale, v_scales)))
