"""From a module of transformers to the part that computes the same, or to the reason for none.

Norms, activations and gates are recognized by running them. Larger modules go by class, among
the architectures that the tests compare with transformers' own code.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.compiler.specs import OPS
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._quantized import Quantized
from kernmill.integrations.transformers._source import is_patched
from kernmill.runtime.dtypes import FLOATS, short_name

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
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


def stock_class(module: nn.Module) -> Any:
    """Its class before it was accelerated."""
    base = type(module).__bases__[-1]
    return base if getattr(type(module), "stock_class", None) is base else type(module)


def describer(module: nn.Module) -> Any:
    """The function here that may make a part of the module, if there is one."""
    name = type(module).__name__
    if isinstance(module, nn.Linear | Conv1D):
        return linear
    if name.endswith("Norm"):
        return norm
    if name.endswith("DecoderLayer"):
        return layer
    if name.endswith("MLP") and architecture(type(module)):
        return mlp
    has_interface = hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")
    return experts if has_interface or takes_all_tokens(module) else None


def takes_all_tokens(module: nn.Module) -> bool:
    """Llama 4's experts each get every token, which is zero unless it chose that expert."""
    return type(module).__name__ == "Llama4TextExperts"


def matrices(module: nn.Module) -> tuple[str, ...]:
    """The names of those of a linear, or of experts."""
    if describer(module) is linear:
        return ("weight",)
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: nn.Module) -> bool:
    """Whether they are [K, N]."""
    is_known = isinstance(module, Conv1D) or takes_all_tokens(module)
    return is_known or getattr(module, "is_transposed", False) is True


def describe(module: nn.Module) -> Any:
    """The module's part. One that bypasses code must not bypass what users hung on it."""
    if not (function := describer(module)):
        raise Unsuited("it has become a module of another kind")
    if function in (layer, mlp, experts) and any(GLOBAL_HOOKS):
        raise Unsuited("all modules have hooks, so its submodules run one by one")
    for inner in module.modules():
        if isinstance(inner, Quantized):
            continue
        # Where the module is accelerated, a new forward of its own is called before ours.
        if "forward" in vars(inner) and (inner is not module or stock_class(inner) is type(inner)):
            raise Unsuited("another library has replaced a forward in it")
        if _is_taken_on_trust(inner) and is_patched(stock_class(inner).forward):
            raise Unsuited(f"the forward of {type(inner).__name__} is not the library's own")
        hooks = (*inner._forward_hooks.values(), *inner._forward_pre_hooks.values())
        if inner is not module and any(map(_is_users, hooks)):
            raise Unsuited("a submodule has hooks, so its submodules run one by one")
    try:
        return function(module)
    except AttributeError as why:
        raise Unsuited(f"it lacks a piece: {why}") from why


def _is_taken_on_trust(module: nn.Module) -> bool:
    """Whether it is recognized by its class, and not by a trial."""
    kind, function = stock_class(module), describer(module)
    return (
        kind in (nn.Linear, Conv1D)
        or function is experts
        or (function is not norm and bool(architecture(kind)))
    )


def _is_users(hook: Any) -> bool:
    return getattr(hook, "__name__", "") != "output_capturing_hook"  # That is transformers' own.


def _parameter(module: nn.Module, name: str, axis: int = -1) -> Any:
    value = getattr(module, name, None)
    if type(value) is not nn.Parameter or short_name(value.dtype) not in FLOATS:
        raise Unsuited(f"its {name} is not a plain parameter of f32, f16 or bf16")
    if value.stride(axis) != 1:
        raise Unsuited(f"the rows of its {name} are not contiguous")
    return value


def _bias(module: nn.Module, name: str = "bias") -> Any:
    return None if getattr(module, name, None) is None else _parameter(module, name)


def _matrix(module: nn.Module, name: str) -> tuple[Any, str | None]:
    """The weight as [N, K], and its `act_quant`."""
    if isinstance(held := getattr(module, name, None), Quantized):
        return held.value, held.rounding.act_quant
    if not is_transposed(module):
        return _parameter(module, name), None
    view = (stored := _parameter(module, name, axis=-2)).mT
    if not is_tracing():
        view.transposes = stored
    return view, None


def _expect(module: nn.Module, family: str | None, *children: str) -> None:
    if not family or architecture(type(module)) != family:
        raise Unsuited(f"{type(module).__name__} is not of the architecture around it")
    if others := sorted(set(module._modules) - set(children)):
        raise Unsuited(f"{type(module).__name__} has submodules that are not known: {others}")


def _same(actual: Any, expected: Tensor) -> bool:
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return alike and torch.allclose(actual, expected, rtol=2e-5, atol=2e-5)


def _has_state(module: Any, *known: Any) -> bool:
    """Whether it has other tensors, which may be written to after a trial."""
    inside = module.modules() if isinstance(module, nn.Module) else ()
    values = (v for m in inside for t in (vars(m), m._parameters, m._buffers) for v in t.values())
    return any(isinstance(v, Tensor) and id(v) not in map(id, known) for v in values)


def _waves(*shape: int, phase: float) -> Tensor:
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return torch.sin(steps * 1.7 + phase).view(shape)


def linear(module: nn.Module) -> parts.Linear:
    if stock_class(module) not in (nn.Linear, Conv1D):
        raise Unsuited(f"{type(module).__name__} is not plain nn.Linear")
    weight, act_quant = _matrix(module, "weight")
    return parts.Linear(weight, _bias(module), act_quant)


def norm(module: nn.Module) -> parts.RmsNorm | parts.LayerNorm:
    weight, bias = _parameter(module, "weight"), _bias(module)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    inputs = len(inspect.signature(stock_class(module).forward).parameters) - 1
    if weight.dim() != 1 or not isinstance(eps, float) or inputs != 1 or module._modules:
        raise Unsuited("it is not a norm of one input, with a weight of one axis and an eps")
    if _has_state(module, weight, bias):
        raise Unsuited("it has tensors besides a weight and a bias")
    w, b = _waves(len(weight), phase=1), None if bias is None else _waves(len(weight), phase=2)
    x = _waves(2, 3, len(weight), phase=0) + 0.5
    x[0] *= eps**0.5  # Rows in which eps counts.
    twin: Any = copy.copy(module)
    twin._parameters = {"weight": w, "bias": b}
    try:
        actual = stock_class(module).forward(twin, x)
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
    if not _has_state(module.act_fn):
        for name, function in _ACTIVATIONS.items():
            if _same(module.act_fn(x.clone()), function(x)):
                return name
    raise Unsuited(f"its activation is none of {', '.join(_ACTIVATIONS)}")


def mlp(module: Any) -> parts.Mlp:
    _expect(module, architecture(type(module)), "gate_proj", "up_proj", "down_proj", "act_fn")
    gate, up, down = map(linear, (module.gate_proj, module.up_proj, module.down_proj))
    return parts.Mlp(gate, up, down, _activation(module))


def ungated_experts(module: Any) -> parts.Experts:
    """All but what lies between their two products, which `gate_of` gives."""
    for name in "has_post_expert_norm", "_is_expert_parallel":
        if getattr(module, name, False):
            raise Unsuited(f"its experts have {name}=True")
    if is_patched(stock_class(module).forward):
        raise Unsuited(f"the forward of {type(module).__name__} is not the library's own")
    (w13, first), (w2, second) = (_matrix(module, name) for name in matrices(module))
    has_bias = getattr(module, "has_bias", False)
    b13, b2 = (_bias(module, f"{name}_bias") if has_bias else None for name in matrices(module))
    return parts.Experts(w13, w2, b13, b2, first if first == second else None)


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    if takes_all_tokens(module):
        return lambda both: module.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]
    return module._apply_gate if module.has_gate else module.act_fn


def experts(module: Any) -> parts.Experts:
    part = ungated_experts(module)
    own = [getattr(module, name) for name in matrices(module)]
    if not getattr(module, "has_gate", True) or _has_state(
        module, *own, part.w13_bias, part.w2_bias
    ):
        return part
    sizes = torch.logspace(-2, 5, width := part.w13.shape[1], device="cpu")  # Beyond any clamp.
    x = torch.cat([_waves(16, width, phase=0) * scale for scale in (4, 30, sizes, sizes.flip(0))])
    actual, kernel = gate_of(module)(x.clone()), OPS["gated_activation"].definition
    for activation, gate in product((*_ACTIVATIONS, "swigluoai"), ("first", "second", "even")):
        if _same(actual, kernel(x, activation, gate=gate)):
            return part._replace(activation=activation, gate=gate)
    return part


def _mixture(module: Any, family: str) -> parts.Mixture:
    shared, name = family == "qwen2_moe", "router" if family == "granitemoe" else "gate"
    router = getattr(module, name)
    _expect(module, family, name, "experts", "shared_expert", "shared_expert_gate")
    _expect(router, family)
    _expect(module.experts, family, "act_fn", "gate_up_proj", "down_proj")
    if (routed := experts(module.experts)).activation is None:
        raise Unsuited("its experts have a gate of their own, so its submodules run one by one")
    return parts.Mixture(
        parts.Linear(_parameter(router, "weight"), None, None),
        router.top_k,
        not family.startswith("qwen") or bool(router.norm_topk_prob),
        routed,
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
    heads = ["q_norm", "k_norm"] if family in ("qwen3", "qwen3_moe", "gemma3") else [None, None]
    _expect(module, family, "self_attn", "mlp", "block_sparse_moe", *filter(None, norms))
    _expect(attention, family, "q_proj", "k_proj", "v_proj", "o_proj", *filter(None, heads))
    code = sys.modules[type(module).__module__]
    if is_patched(code.apply_rotary_pos_emb) or is_patched(code.rotate_half):
        raise Unsuited("its rotary embedding is not the library's own")

    def optional(owner: nn.Module, name: str | None) -> Any:
        return norm(getattr(owner, name)) if name else None

    found = [optional(module, name) for name in norms]
    scale = float(module.residual_multiplier) if family.startswith("granite") else 1.0
    softcap = attention.attn_logit_softcapping if family == "gemma2" else None
    return parts.Layer(
        parts.Branch(found[0], found[1], scale),
        linear(attention.q_proj),
        linear(attention.k_proj),
        linear(attention.v_proj),
        optional(attention, heads[0]),
        optional(attention, heads[1]),
        parts.Attention(float(attention.scaling), softcap and float(softcap), None),
        linear(attention.o_proj),
        parts.Branch(found[2], found[3], scale),
        _mixture(block, family) if hasattr(block, "experts") else mlp(block),
    )
