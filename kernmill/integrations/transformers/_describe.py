"""From a module of transformers to the part that computes the same, or to the reason for none.

Norms, activations and gates are recognized by running them. MLPs and layers are their own code.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.compiler.specs import OPS
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._attention import BYSTANDERS, NAME
from kernmill.integrations.transformers._dry_run import dry_run
from kernmill.integrations.transformers._own import Code, Own
from kernmill.integrations.transformers._quantized import Quantized
from kernmill.integrations.transformers._source import is_patched, reading
from kernmill.runtime.dtypes import FLOATS, short_name

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_APART = "so its submodules run one by one"
_NOT_READ = {"config", "layer_idx", "training", "_kernmill", "_kernel_funcs", *vars(nn.Module())}


class Unsuited(Exception):
    """Why a module stays as it is."""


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
    if name.endswith("MLP"):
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
    return stock_class(module) in (nn.Linear, Conv1D) or describer(module) is experts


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
    for activation, gate in product((*parts.ACTIVATIONS, "swigluoai"), ("first", "second", "even")):
        if _same(actual, kernel(x, activation, gate=gate)):
            return part._replace(activation=activation, gate=gate)
    return part


def mlp(module: Any) -> parts.Mlp:
    part = parts.Mlp(_own(module))
    first = next((each for each in part.own.children.values() if type(each) is parts.Linear), None)
    if first is None or len(inspect.signature(stock_class(module).forward).parameters) != 2:
        raise Unsuited(f"it is not a function of one input, {_APART}")
    if any(describer(each) is experts for each in module.modules()):
        raise Unsuited(f"transformers may record its routing, {_APART}")
    _tried(module, part, first.weight.shape[1])
    return part


def layer(module: Any) -> parts.Layer:
    names = inspect.signature(stock_class(module).forward).parameters.keys()
    cache = next((name for name in ("cache", "past_key_values") if name in names), None)
    if not cache or "position_embeddings" not in names or not hasattr(module, "self_attn"):
        raise Unsuited(f"it is not self-attention with rotary positions and a cache, {_APART}")
    part = parts.Layer(_own(module), cache, tuple(sorted(names & BYSTANDERS)))
    if not hasattr(module.self_attn, "head_dim"):
        raise Unsuited(f"its attention has no one size of head, {_APART}")
    cache_shape(module, part)
    return part


def cache_shape(module: Any, part: parts.Layer) -> tuple[int, int]:
    """The count of heads that it caches, and their size."""
    attention = module.self_attn
    return _tried(module, part, attention.config.hidden_size, attention.head_dim)


def _tried(module: nn.Module, part: Any, width: int, head_size: int = 0) -> tuple[int, int]:
    matrices: list[Any] = [each for each in module.modules() if isinstance(each, Quantized)]
    matrices += (each for each in module.parameters() if each.ndim > 1)
    if isinstance(outcome := dry_run(part, width, matrices[0].dtype, head_size), str):
        raise Unsuited(f"its code does not run as one function ({outcome}), {_APART}")
    return outcome


def _own(module: nn.Module) -> Own:
    """What its submodules' code names counts too, since they may read each other."""
    readings = [reading(stock_class(each)) for each in module.modules() if _is_traced(each)]
    if flaw := next((each.flaw for each in readings if each.flaw), None):
        raise Unsuited(f"{flaw}, {_APART}")
    return _as_own(module, frozenset().union(*(each.names for each in readings)))


def _is_traced(module: nn.Module) -> bool:
    return describer(module) not in (linear, experts) and not isinstance(module, Quantized)


def _as_own(module: Any, names: frozenset[str]) -> Own:
    held = vars(module) | module._parameters | module._buffers
    named = {name: held[name] for name in sorted(names & held.keys() - _NOT_READ)}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_contiguous():
            raise Unsuited(f"its {name} is not a plain, contiguous tensor, {_APART}")
    constants = {name: value for name, value in named.items() if name not in tensors}
    settings = _settings(module.config, names) if "config" in held else {}
    kind = stock_class(module)
    text = f"{kind.__name__} {reading(kind).digest} {_text(constants)} {_text(settings)}"
    # The `kernels` package gives a module slots for functions. New ones call the library's own.
    slots = {"_kernel_funcs": {n: type(f)() for n, f in held.get("_kernel_funcs", {}).items()}}
    code = Code(text, kind, copy.deepcopy(constants) | slots, copy.deepcopy(settings))
    children = {n: _child(each, names) for n, each in module._modules.items() if each is not None}
    return Own(code, tensors, children)


def _settings(config: Any, names: frozenset[str]) -> dict[str, Any]:
    """Tensors have a `dtype` too, and the config's says only how the model was loaded."""
    try:
        found = {key: getattr(config, key) for key in names - {"dtype"} if hasattr(config, key)}
    except Exception as why:  # Such as a setting that differs among the layers.
        raise Unsuited(f"its config cannot be read ({type(why).__name__}), {_APART}") from why
    plain = {key: each for key, each in found.items() if not callable(each) and "__" not in key}
    return plain | {"_attn_implementation": NAME}


def _child(module: nn.Module, names: frozenset[str]) -> Any:
    if (function := describer(module)) is linear:
        return linear(module)
    if function is experts:
        if takes_all_tokens(module) or (part := experts(module)).activation is None:
            raise Unsuited(f"its experts are not one kernel, {_APART}")
        return part
    with suppress(Unsuited):
        if function is norm:
            return norm(module)
    if type(module).__module__ == "transformers.activations" and not _has_state(module):
        x = torch.linspace(-30, 30, 241, dtype=torch.float32, device="cpu")
        for name, activation in parts.ACTIVATIONS.items():
            if _same(module(x.clone()), activation(x)):
                return parts.Activation(name)
    return _as_own(module, names)


def _text(value: Any) -> str:
    """Of a constant, the same in every process."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key}={_text(each)}" for key, each in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    raise Unsuited(f"its code reads an object of the class {type(value).__name__}, {_APART}")
