"""The experts' layers, and the batched product."""

from collections.abc import Sequence

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, torch_op
from kernmill.compat._encodings import byte_weight
from kernmill.compat._experts import ACT_QUANT, like_first, method_of, weight_for


def bmm_cpu(
    out: Out, mat1: Tensor, mat2: Tensor, is_vnni: bool, scale: Tensor | None = None
) -> None:
    """With `scale`, mat2 is fp8. Slow unless the weight has been packed."""
    weight = mat2 if scale is None else byte_weight(mat2, scale, rank=3)
    ops.batched_linear(mat1, weight, out=out)


@torch_op(fake=like_first)
def fused_experts_cpu(
    hidden_states: Out,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    is_vnni: bool,
) -> Tensor:
    """An id of -1 adds nothing. Method 3 takes stacks of AWQ. With `inplace` the result is
    hidden_states itself. Slow unless the weight has been packed.
    """
    return ops.fused_experts(
        hidden_states,
        weight_for(moe_comp_method, w1, w1_scale, w1_zero, block_size, topk_ids),
        weight_for(moe_comp_method, w2, w2_scale, w2_zero, block_size, topk_ids),
        topk_weights,
        topk_ids,
        act_quant=ACT_QUANT[moe_comp_method],
        out=hidden_states if inplace else None,
    )


@torch_op(fake=like_first)
def shared_expert_cpu(
    hidden_states: Out,
    w1: Tensor,
    w2: Tensor,
    fused_experts_out: Tensor,
    routed_scaling_factor: float,
    inplace: bool,
    use_int8_w8a8: bool,
    use_fp8_w8a16: bool,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    block_size: Sequence[int] | None,
    is_vnni: bool,
) -> Tensor:
    """With `inplace` the result is hidden_states itself. Slow unless the weight has been packed."""
    method = method_of(use_int8_w8a8, use_fp8_w8a16)
    first = weight_for(method, w1, w1_scale, block_size=block_size)
    second = weight_for(method, w2, w2_scale, block_size=block_size)
    gate_up = ops.linear(hidden_states, first, act_quant=ACT_QUANT[method])
    own = ops.linear(ops.silu_and_mul(gate_up), second, act_quant=ACT_QUANT[method])
    out = hidden_states if inplace else None
    return ops._add_branch(own, fused_experts_out, scale=routed_scaling_factor, out=out)
