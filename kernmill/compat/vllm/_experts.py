"""The experts' layers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, check_isa, torch_op
from kernmill.compat._experts import ACT_QUANT, like_first, method_of, weight_for
from kernmill.compat._weights import Stored, weight_of
from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import Weight

_GATES = {"silu": "first", "swigluoai": "even"}


@torch_op(fake=like_first)
def fused_experts_cpu(
    hidden_states: Out,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    use_int8_w8a8: bool,
    use_fp8_w8a16: bool,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    block_size: Sequence[int] | None,
    a1_scale: Tensor | None,
    a2_scale: Tensor | None,
    is_vnni: bool,
) -> Tensor:
    """An id of -1 adds nothing. int8 takes no a1_scale or a2_scale. With `inplace` the result is
    hidden_states itself. Slow unless the weight has been packed.
    """
    if use_int8_w8a8 and (a1_scale is not None or a2_scale is not None):
        raise UnsupportedError("expected no a1_scale or a2_scale with use_int8_w8a8")
    method = method_of(use_int8_w8a8, use_fp8_w8a16)
    return ops.fused_experts(
        hidden_states,
        weight_for(method, w1, w1_scale, block_size=block_size, ids=topk_ids),
        weight_for(method, w2, w2_scale, block_size=block_size, ids=topk_ids),
        topk_weights,
        topk_ids,
        act_quant=ACT_QUANT[method],
        out=hidden_states if inplace else None,
    )


def prepack_moe_weight(weight: Tensor, packed_weight: Out, isa: str) -> None:
    """The packed form is a plain copy, whatever `isa` says."""
    check_isa(isa)
    if (found := (packed_weight.dtype, packed_weight.shape)) != (weight.dtype, weight.shape):
        raise ArgumentError(f"packed_weight: expected the weight's dtype and shape, got {found}")
    packed_weight.detach().copy_(weight)  # It may be a parameter.


def cpu_fused_moe(
    output: Out,
    input: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_id: Tensor,
    act: str,
    isa: str,
) -> None:
    """The host chooses the kernel, not `isa`."""
    check_isa(isa)
    if act not in _GATES:
        raise UnsupportedError(_unknown("activation", act, _GATES))
    ops.fused_experts(
        *(input, w13, w2, topk_weights, topk_id),
        activation=act,
        gate=_GATES[act],
        w13_bias=w13_bias,
        w2_bias=w2_bias,
        out=output,
    )


def _int4_weight(flat: Tensor, ids: Tensor, n: int, k: int, group: int) -> Weight:
    """Each expert is, as floats, the bytes of [n, k/2] and then the scales."""
    sizes = [n * k // 2, n * (k // group)]
    if flat.dtype != torch.float32 or flat.shape[1:] != (sum(sizes),) or k % group or k % 8:
        raise UnsupportedError(
            f"expected f32[experts, {sum(sizes)}], as torch packs [{n}, {k}]"
            f" in whole groups without KleidiAI or a bias, got {flat.dtype} {list(flat.shape)}"
        )
    codes, scales = (part.unflatten(1, (n, -1)) for part in flat.split(sizes, 1))
    kind = WeightType("int4", (len(flat), n, k), group if group < k else None, scale="f32")
    parts = {"codes": Stored(codes, "float_bytes"), "scales": Stored(scales)}
    return weight_of(kind, parts, ids=ids)


@torch_op(fake=like_first)
def dynamic_4bit_int_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13_packed: Tensor,
    w2_packed: Tensor,
    H: int,
    I: int,  # noqa: E741
    I2: int,
    group_size: int,
    apply_router_weight_on_input: bool,
    activation_kind: int,
) -> Tensor:
    """Weights are stacks of what torch's `_dyn_quant_pack_4bit_weight` gives on x86, without a
    bias. Slow, since it repacks at each call.
    """
    w13, w2 = (
        _int4_weight(flat, topk_ids, n, k, group_size if group_size > 0 else k)
        for flat, n, k in ((w13_packed, I2, H), (w2_packed, H, I))
    )
    activation = "swigluoai" if activation_kind == 1 else "silu"
    experts = partial(ops.fused_experts, activation=activation, act_quant="int8")
    if not apply_router_weight_on_input:
        return experts(x, w13, w2, topk_weights, topk_ids)
    rows = x.new_empty(*topk_ids.shape, H)  # Each choice is a token of its own.
    for j in range(topk_ids.shape[1]):
        ops.sum_experts(x[:, None], topk_weights[:, j, None], out=rows[:, j])
    flat, ids = rows.flatten(0, 1), topk_ids.reshape(-1, 1)
    experts(flat, w13, w2, x.new_ones(ids.shape), ids, out=flat)
    return ops.sum_experts(rows)
