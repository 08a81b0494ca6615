"""From a module of transformers to the part that computes the same, or to the reason for none.

Norms and activations are recognized by running them. Larger modules are recognized by class, among
the architectures that the tests compare with transformers' own code.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import moe

from kernmill.errors import UnsupportedError
from kernmill.integrations.transformers import _parts as parts
from kernmill.runtime.dtypes import FLOATS, short_name
from kernmill.runtime.weight import Weight

_LATENT = ("deepseek_v2", "deepseek_v3")
ARCHITECTURES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "granite"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", *_LATENT),
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class Unsuited(Exception):
    """Why a module stays as it is."""


def architecture(kind: type) -> str | None:
    """Which of the known ones a class belongs to. Code from a hub belongs to none."""
    package = kind.__module__.rpartition(".")[0]
    return next((a for a in ARCHITECTURES if package == f"transformers.models.{a}"), None)


def describer(module: nn.Module) -> Any:
    """The function here that may make a part of the module, if there is one."""
    name = type(module).__name__
    if isinstance(module, nn.Linear):
        return linear
    if name.endswith("Norm"):
        return norm
    if name.endswith("DecoderLayer"):
        return layer
    if name.endswith("MLP") and architecture(type(module)):
        return mlp
    return experts if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate") else None


class Quantized(nn.Module):
    """Stands in the place of a quantized parameter, and moves with its model."""

    def __init__(self, value: Weight, act_quant: str | None) -> None:
        super().__init__()
        self.held, self.act_quant = {"value": value}, act_quant

    @property
    def value(self) -> Weight:
        return self.held["value"]

    def extra_repr(self) -> str:
        return repr(self.value)

    def _apply(self, fn: Any, recurse: bool = True) -> "Quantized":
        self.held["value"] = self.value.to(fn(torch.empty(0, device=self.value.device)).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise UnsupportedError(
            f"{prefix[:-1]} is quantized, so the model has no state dict: save it before accelerate"
        )


def _parameter(module: nn.Module, name: str) -> Any:
    value = getattr(module, name, None)
    if type(value) is not nn.Parameter or short_name(value.dtype) not in FLOATS:
        raise Unsuited(f"its {name} is not a plain parameter of f32, f16 or bf16")
    if value.stride(-1) != 1:
        raise Unsuited(f"the rows of its {name} are not contiguous")
    return value


def _bias(module: nn.Module) -> Any:
    return None if getattr(module, "bias", None) is None else _parameter(module, "bias")


def _matrix(module: nn.Module, name: str) -> tuple[Any, str | None]:
    """The weight, and its `act_quant`."""
    if isinstance(held := getattr(module, name, None), Quantized):
        return held.value, held.act_quant
    return _parameter(module, name), None


def _expect(module: nn.Module, *children: str) -> None:
    if not architecture(type(module)):
        raise Unsuited(f"{type(module).__name__} is of no known architecture")
    if others := sorted(set(module._modules) - set(children)):
        raise Unsuited(f"{type(module).__name__} has submodules that are not known: {others}")


def _same(actual: Any, expected: Tensor) -> bool:
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return alike and torch.allclose(actual, expected, rtol=2e-5, atol=2e-5)


def _waves(*shape: int, phase: float) -> Tensor:
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return torch.sin(steps * 1.7 + phase).view(shape)


def linear(module: nn.Module) -> parts.Linear:
    if type(module) is not nn.Linear:
        raise Unsuited(f"{type(module).__name__} is not plain nn.Linear")
    weight, act_quant = _matrix(module, "weight")
    return parts.Linear(weight, _bias(module), act_quant)


def norm(module: nn.Module) -> parts.RmsNorm | parts.LayerNorm:
    weight, bias = _parameter(module, "weight"), _bias(module)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    inputs = len(inspect.signature(type(module).forward).parameters) - 1
    if weight.dim() != 1 or not isinstance(eps, float) or inputs != 1 or module._modules:
        raise Unsuited("it is not a norm of one input, with a weight of one axis and an eps")
    w, b = _waves(len(weight), phase=1), None if bias is None else _waves(len(weight), phase=2)
    x = _waves(2, 3, len(weight), phase=0) + 0.5
    x[0] *= eps**0.5  # Rows in which eps counts.
    twin: Any = copy.copy(module)
    twin._parameters = {"weight": w, "bias": b}
    try:
        actual = type(module).forward(twin, x)
    except Exception as why:
        raise Unsuited(f"it failed on a trial input: {why}") from why
    if _same(actual, functional.layer_norm(x, w.shape, w, b, eps)):
        return parts.LayerNorm(weight, bias, eps)
    for unit_offset in (False, True):
        if _same(actual, functional.rms_norm(x, w.shape, w + unit_offset, eps)):
            return parts.RmsNorm(weight, eps, unit_offset)
    raise Unsuited("on a trial input it is neither an RMS norm nor a layer norm")


def _activation(module: Any) -> str:
    x = torch.linspace(-30, 30, 241, dtype=torch.float32, device="cpu")
    if not any(True for _ in getattr(module.act_fn, "parameters", tuple)()):
        for name, function in _ACTIVATIONS.items():
            if _same(module.act_fn(x.clone()), function(x)):
                return name
    raise Unsuited(f"its activation is none of {', '.join(_ACTIVATIONS)}")


def mlp(module: Any) -> parts.Mlp:
    _expect(module, "gate_proj", "up_proj", "down_proj", "act_fn")
    gate, up, down = map(linear, (module.gate_proj, module.up_proj, module.down_proj))
    return parts.Mlp(gate, up, down, _activation(module))


def experts(module: Any) -> parts.Experts:
    usual = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}
    usual |= {"has_post_expert_norm": False, "_is_expert_parallel": False}
    for name, value in usual.items():
        if getattr(module, name, value) != value:
            raise Unsuited(f"its experts have {name}={not value}")
    if getattr(type(module), "_apply_gate", None) is not moe._default_apply_gate:
        raise Unsuited("its experts have a gate of their own")
    (w13, act_quant), (w2, _) = _matrix(module, "gate_up_proj"), _matrix(module, "down_proj")
    return parts.Experts(w13, w2, _activation(module), act_quant)


def _mixture(module: Any) -> parts.Mixture:
    _expect(module, "gate", "router", "experts", "shared_expert", "shared_expert_gate")
    router = getattr(module, "gate", None) or module.router
    shared = hasattr(module, "shared_expert")
    _expect(router)
    _expect(module.experts, "act_fn", "gate_up_proj", "down_proj")
    return parts.Mixture(
        parts.Linear(_parameter(router, "weight"), None, None),
        router.top_k,
        bool(getattr(router, "norm_topk_prob", True)),
        experts(module.experts),
        (mlp(module.shared_expert), linear(module.shared_expert_gate)) if shared else None,
    )


def layer(module: Any) -> parts.Layer:
    family = architecture(type(module))
    if family is None:
        raise Unsuited("its architecture is not known, so its submodules run one by one")
    if family in _LATENT:
        raise Unsuited("it has latent attention, so its submodules run one by one")
    attention, block = module.self_attn, getattr(module, "mlp", None) or module.block_sparse_moe
    norms = ["input_layernorm", None, "post_attention_layernorm", None]
    if family in ("gemma2", "gemma3"):
        norms[1:] = norms[2], "pre_feedforward_layernorm", "post_feedforward_layernorm"
    _expect(module, "self_attn", "mlp", "block_sparse_moe", *filter(None, norms))
    _expect(attention, "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")

    def optional(owner: nn.Module, name: str | None) -> Any:
        return norm(getattr(owner, name)) if name and hasattr(owner, name) else None

    found = [optional(module, name) for name in norms]
    scale = float(getattr(module, "residual_multiplier", 1))
    softcap = attention.attn_logit_softcapping if family == "gemma2" else None
    return parts.Layer(
        parts.Branch(found[0], found[1], scale),
        linear(attention.q_proj),
        linear(attention.k_proj),
        linear(attention.v_proj),
        optional(attention, "q_norm"),
        optional(attention, "k_norm"),
        parts.Attention(float(attention.scaling), softcap and float(softcap), None),
        linear(attention.o_proj),
        parts.Branch(found[2], found[3], scale),
        _mixture(block) if hasattr(block, "experts") else mlp(block),
    )
