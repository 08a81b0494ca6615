"""Which matrix each linear and each stack of experts multiplies by.

Such a layer gets `matrices`, its `Weight`s by the names of vLLM's parameters, and
`act_quant`. A parameter that is packed keeps its shape, dtype and device, but is *hollow*: it has
one NaN for each row, and a last stride of 0.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kernmill.errors import ArgumentError
from kernmill.integrations.vllm._layers import HEAD, LINEAR
from kernmill.runtime.weight import Weight

_NAMES = {
    LinearBase: ("weight",),
    VocabParallelEmbedding: ("weight",),  # A head is one, and any other may serve as a head.
    RoutedExperts: ("w13_weight", "w2_weight"),
}
# Rounding a router changes which experts run, and MLA multiplies by slices of kv_b_proj.
_DENSE = "gate", "router", "shared_expert_gate", "kv_b_proj"


def _names_in(layer: Module) -> tuple[str, ...]:
    return next((names for kind, names in _NAMES.items() if isinstance(layer, kind)), ())


def each(model: Module) -> Iterator[tuple[str, Any, str]]:
    """Every such parameter: its layer's name, that layer, and its own name."""
    for path, layer in model.named_modules():
        yield from ((path, layer, name) for name in _names_in(layer))


def claim(packs: bool, layer: Any, name: str, parameter: Parameter) -> None:
    """A hook for torch, which calls it when a layer that is being built registers a parameter.

    vLLM has no registry for the kernels of dense linears, and its own would repack their weights.
    """
    if name not in _names_in(layer) or (hasattr(layer, "matrices") and name in layer._parameters):
        return
    layer.matrices, layer.act_quant = {}, None
    if not isinstance(layer, RoutedExperts):
        layer.quant_method = HEAD if isinstance(layer, VocabParallelEmbedding) else LINEAR
    if packs and may_pack(layer):
        hollow(parameter)


def may_pack(layer: Any) -> bool:
    if isinstance(layer, LinearBase):
        is_padded = getattr(layer, "padding_size", 0)
        return layer.prefix.rpartition(".")[2] not in _DENSE and not is_padded
    return isinstance(layer, RoutedExperts)


def hollow(parameter: Tensor) -> None:
    rows = parameter.new_full([math.prod(parameter.shape[:-1])], math.nan)
    parameter.data = rows.view(*parameter.shape[:-1], 1).expand(parameter.shape)


def is_hollow(parameter: Tensor) -> bool:
    return parameter.stride(-1) == 0


def store(layer: Any, name: str, value: Tensor | Weight, act_quant: str | None) -> None:
    """A reloaded `Weight` goes into the old one's buffers, whose addresses CUDA graphs hold."""
    old, parameter = layer.matrices.get(name), getattr(layer, name)
    if isinstance(value, Weight):
        value = value.to(parameter.device)
    if old is not None:
        if not isinstance(value, Weight) or value.descriptor != old.descriptor:
            got = value if isinstance(value, Weight) else "a dense one"
            raise ArgumentError(
                f"expected a weight like the one that it replaces, {old}, got {got}"
            )
        for buffer, new in zip(old.buffers, value.buffers, strict=True):
            buffer.copy_(new)
    elif isinstance(value, Weight):
        if layer.matrices and layer.act_quant != act_quant:
            raise ArgumentError("expected the same act_quant for both of the experts' products")
        layer.matrices[name], layer.act_quant = value, act_quant
        hollow(parameter)
    else:
        parameter.data = value


def settle(model: Module, rounding: Any) -> None:
    """After loading. What another loader than kernmill's has left dense is rounded only now."""
    for _, layer, name in each(model):
        if rounding and may_pack(layer) and name not in layer.matrices:
            store(layer, name, rounding(getattr(layer, name).data), rounding.act_quant)
