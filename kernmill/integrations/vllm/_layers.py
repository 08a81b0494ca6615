"""Linears, norms, rotary embedding and activations.

A module keeps all that its op reads in plain attributes and partial functions, which is where
`km.jit` looks when it decides whether one layer's trace serves another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import activation, layernorm, linear, vocab_parallel_embedding
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)

from kernmill import ops


def matrix(layer: Any, name: str) -> Any:
    """The packed weight, or else the parameter as it is now."""
    return layer.matrices[name] if name in layer.matrices else getattr(layer, name)


class _Product:
    """It has no state, so that all layers can share one. `_matrices.py` gives them their own."""

    def __init__(self) -> None:
        pass

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, matrix(layer, "weight"), bias, act_quant=layer.act_quant)


class Linear(_Product, linear.UnquantizedLinearMethod):
    pass


class Head(_Product, vocab_parallel_embedding.UnquantizedEmbeddingMethod):
    pass


LINEAR, HEAD = Linear(), Head()


def _rms_norm(norm: Any, options: dict[str, Any], x: Tensor, residual: Any = None) -> Any:
    weight = norm.weight if getattr(norm, "has_weight", True) else None
    y = ops.rms_norm(x, weight, eps=norm.variance_epsilon, residual=residual, **options)
    return y if residual is None else (y, residual)


def _for_rms_norm(norm: Any, **options: Any) -> Callable[..., Any] | None:
    if getattr(norm, "variance_size_override", None):
        return None
    return partial(_rms_norm, norm, options)


def _layer_norm(norm: Any, x: Tensor) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps=norm.eps)


def _for_layer_norm(norm: Any) -> Callable[..., Any] | None:
    return partial(_layer_norm, norm) if len(norm.normalized_shape) == 1 else None


def _rotate(rotary: Any, positions: Tensor, query: Tensor, key: Any = None) -> tuple[Tensor, Any]:
    heads = positions.shape[0], -1, rotary.head_size
    q, k = query.view(heads), None if key is None else key.view(heads)
    ops.rotary_embedding(positions, q, k, rotary.cos_sin_cache, neox=rotary.is_neox_style)
    return query, key


def _for_rotary(rotary: Any) -> Callable[..., Any]:
    return partial(_rotate, rotary)


def _gated(name: str, **options: Any) -> Callable[..., Any]:
    return partial(ops.gated_activation, activation=name, **options)


def _plain(name: str) -> Callable[..., Any]:
    return partial(ops.activation, activation=name)


_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_MAKERS: dict[Any, Callable[[Any], Callable[..., Any] | None]] = {
    layernorm.RMSNorm: _for_rms_norm,
    layernorm.GemmaRMSNorm: partial(_for_rms_norm, unit_offset=True),
    layernorm.LayerNorm: _for_layer_norm,
    RotaryEmbedding: _for_rotary,
    DeepseekScalingRotaryEmbedding: _for_rotary,
    activation.SiluAndMul: lambda _: _gated("silu"),
    activation.MulAndSilu: lambda _: _gated("silu", gate="second"),
    activation.GeluAndMul: lambda op: _gated(_GELUS[op.approximate]),
    activation.NewGELU: lambda _: _plain("gelu_new"),
    activation.FastGELU: lambda _: _plain("gelu_fast"),
    activation.QuickGELU: lambda _: _plain("gelu_quick"),
}
# By definition and not by class: a subclass that computes something else has its own.
_BY_DEFINITION = {kind.forward_native: make for kind, make in _MAKERS.items()}


def take_over(module: Any) -> bool:
    """Put a module on its op, if kernmill has one."""
    if type(module) is torch.nn.LayerNorm:
        attribute, function = "forward", _for_layer_norm(module)
    else:
        make = _BY_DEFINITION.get(getattr(type(module), "forward_native", None))
        attribute, function = "_forward_method", make and make(module)
    if function:
        setattr(module, attribute, function)
    return bool(function)
