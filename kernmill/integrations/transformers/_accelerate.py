"""Goes through a model's modules, and replaces those that have a part."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kernmill.errors import ArgumentError
from kernmill.integrations.transformers import (
    _attention,
    _attention_plan,
    _describe,
    _forward,
    _mask,
    _model,
    _quantized,
    _recurrent,
    _sharing,
    _source,
)
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._describe import Unsuited
from kernmill.integrations.transformers._report import SHARED, Report

_ROUTERS = ("gate", "router", "shared_expert_gate")  # Small, and a rounded one picks other experts.
_OWN_GATE = "grouped_linear, around its own gate"
_RUNS = {
    parts.Linear: "linear",
    parts.RmsNorm: "rms_norm",
    parts.LayerNorm: "layer_norm",
    parts.Mlp: "one call for the whole MLP",
    parts.Experts: "fused_experts",
    parts.Layer: "one call for the whole layer",
}

transformers.AttentionInterface.register(_attention.NAME, _attention.attend)
transformers.AttentionMaskInterface.register(_attention.NAME, _mask.make_mask)


def accelerate(
    model: Any,
    quantize: str | None = None,
    *,
    group: int | None = None,
    symmetric: bool = True,
    act_quant: str | None = None,
) -> Report:
    """Move a model's layers onto kernmill, in place, for inference.

    `quantize` is a format of `km.quantize` for the matrices, with its `symmetric` and `group`, by
    default 32 for integers below 8 bits. `act_quant` is as for `ops.linear`. The report says what
    was replaced, and why not more.
    """
    if not isinstance(model, transformers.PreTrainedModel) and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # PEFT's wrapper.
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a model of transformers, got {type(model).__name__}")
    if any(isinstance(module, _forward.Accelerated) for module in model.modules()):
        raise ArgumentError("model: expected one that is not accelerated yet")
    return apply(model, _quantized.checked_rounding(quantize, group, act_quant, symmetric))


def apply(model: Any, rounding: _quantized.Rounding | None) -> Report:
    report = Report()
    wrappers, shared = outside = _sharing.survey(model)
    attention = _attention_plan.plan(model, outside, report)
    found = find_parts(model, shared, report)
    matrices = [*quantizable(model, found, report)] if rounding else []
    for name in matrices:
        check_finite(name, attrgetter(name)(model))

    own = [module for module in model.modules() if id(module) not in shared]
    for module in own:  # The first change of a value: nothing below refuses the model.
        module.training = False
    for parameter in model.parameters():
        if id(parameter) not in shared:
            parameter.requires_grad_(False)
    attention.apply(own + wrappers)
    _model.adopt(own + wrappers)
    for name, kind in found.items():
        _forward.replace(model.get_submodule(name), kind)
    _adopt_recurrent(model, shared, report)
    if rounding:
        _quantize(model, matrices, rounding)
    _guard_quantized(model, report)
    report.left.update(_others(model, report, found))
    return report


def find_parts(model: Any, shared: set[int], report: Report) -> dict[str, type]:
    found = {}
    for module in model.modules():
        if _describe.describer(module) in (_describe.linear, _describe.experts):
            _lay_along_k(module, shared)
    for name, module in model.named_modules():
        if describer := _describe.describer(module):
            try:
                if id(module) in shared:
                    raise Unsuited(SHARED)
                part = _describe.describe(module)
                if describer is _describe.layer and (why := report.left.get(f"{name}.self_attn")):
                    raise Unsuited(why)
                has_own_gate = isinstance(part, parts.Experts) and part.activation is None
                found[name] = type(part)
                report.replaced[name] = _OWN_GATE if has_own_gate else _RUNS[type(part)]
            except Unsuited as why:
                report.left[name] = str(why)
    return found


def _lay_along_k(module: nn.Module, shared: set[int]) -> None:
    """A matrix [K, N] keeps its shape and its values, and gets the strides that kernels read."""
    for name in _describe.matrices(module) if _describe.is_transposed(module) else ():
        if type(weight := getattr(module, name, None)) is nn.Parameter and id(weight) not in shared:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.detach().mT.contiguous().mT


def _adopt_recurrent(model: Any, shared: set[int], report: Report) -> None:
    for name, module in model.named_modules():
        if name not in report.replaced and (used := _recurrent.ops_in(type(module).forward)):
            if id(module) in shared or "forward" in vars(module):
                report.left[name] = SHARED if id(module) in shared else "its forward is replaced"
                continue
            _forward.adopt(module, _forward.Recurrent)
            report.replaced[name] = f"its own code, on {' and '.join(sorted(used))}"
            convolutions = (n for n, m in module.named_children() if isinstance(m, nn.Conv1d))
            report.replaced.update({f"{name}.{each}": "causal_conv1d" for each in convolutions})


def quantizable(model: Any, found: dict[str, type], report: Report) -> Iterator[str]:
    """The names of the matrices that only kernels read."""
    for name, kind in found.items():
        if kind not in (parts.Linear, parts.Experts):
            continue
        own = name.replace(".base_layer", "")  # A layer that PEFT has wrapped goes by its old name.
        line = _attention_plan.lineage(model, own)
        is_adapter = any(hasattr(module, "base_layer") for module in [*line.values()][:-1])
        if is_adapter or own.rpartition(".")[2] in _ROUTERS:
            continue
        if is_weight_read(model, own):
            report.replaced[name] += ", not quantized since the model's own code reads its weight"
            continue
        yield from (f"{name}.{key}" for key in _describe.matrices(model.get_submodule(name)))


def is_weight_read(model: Any, name: str) -> bool:
    """By code around the module. One in a list or a dict goes by its container's name."""
    line = [*_attention_plan.lineage(model, name).values()]
    is_item = isinstance(line[-2], nn.ModuleList | nn.ModuleDict)
    return any(name.split(".")[-1 - is_item] in _source.weights_read(m.__class__) for m in line)


def check_finite(name: str, weight: Any) -> None:
    if isinstance(weight, Tensor) and not weight.is_meta:
        ends = (weight if weight.stride(-1) == 1 else weight.mT).detach().aminmax()
        if not all(end.isfinite() for end in ends):
            raise ArgumentError(f"{name}: expected finite values to quantize")


def rounded(
    model: Any, name: str, weight: Tensor, rounding: _quantized.Rounding
) -> _quantized.Quantized:
    """What takes the place of the named matrix."""
    module = model.get_submodule(name.rpartition(".")[0])
    chosen = rounding.for_head() if module is model.get_output_embeddings() else rounding
    value = chosen(weight.mT if _describe.is_transposed(module) else weight)
    return _quantized.Quantized(value, chosen, weight.dtype)


def install(model: Any, name: str, quantized: _quantized.Quantized) -> None:
    owner, _, key = name.rpartition(".")
    delattr(module := model.get_submodule(owner), key)
    setattr(module, key, quantized)


def _quantize(model: Any, matrices: list[str], rounding: _quantized.Rounding) -> None:
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding))
    tied = {id(weight) for embedding in embeddings for weight in embedding.parameters()}
    for name in matrices:
        if id(weight := attrgetter(name)(model)) in tied:
            install(model, name, _quantized.Tied(weight, rounding.for_head()))
        elif isinstance(weight, Tensor):
            install(model, name, rounded(model, name, weight, rounding))


def _guard_quantized(model: Any, report: Report) -> None:
    for name, module in model.named_modules():
        held = [each for each in module.children() if isinstance(each, _quantized.Quantized)]
        if held:
            runs = report.replaced.get(name, "a lookup")
            report.replaced[name] = ", ".join([runs, *dict.fromkeys(str(q.rounding) for q in held)])
            _quantized.guard_loading(_attention_plan.lineage(model, name))
            if module is model.get_output_embeddings() or isinstance(module, nn.Embedding):
                model.resize_token_embeddings = _quantized.refuse_to_resize


def _others(model: Any, report: Report, found: dict[str, type]) -> Iterator[tuple[str, str]]:
    """The modules that compute something, and that nothing so far accounts for."""
    covered = tuple(f"{name}." for name in found)
    for name, module in model.named_modules():
        if name in report.replaced or name in report.left or name.startswith(covered):
            continue
        if isinstance(module, _quantized.Quantized):
            continue
        if isinstance(module, nn.Embedding):
            yield name, "a lookup, which torch does as fast"
        elif module._parameters or not (module._modules or isinstance(module, nn.Dropout)):
            yield name, f"kernmill has nothing that is known to equal {type(module).__name__}"
