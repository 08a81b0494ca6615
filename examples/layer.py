"""The function that layer.toml compiles: ordinary PyTorch, which may call kernmill's ops."""

from torch import Tensor

from kernmill import Weight, ops


def mlp_block(x: Tensor, norm: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    hidden = ops.silu_and_mul(ops.linear(ops.rms_norm(x, norm, eps=1e-5), gate_up))
    return x + ops.linear(hidden, down)
