"""Goes through a model's modules, and replaces those that have a part."""

from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from kernmill.errors import ArgumentError
from kernmill.integrations.transformers import (
    _attention,
    _attention_plan,
    _describe,
    _forward,
    _mask,
    _quantized,
    _sharing,
    _source,
)
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._describe import Unsuited
from kernmill.integrations.transformers._report import SHARED, Report

_ROUTERS = ("gate", "router", "shared_expert_gate")  # Small, and a rounded one picks other experts.
_MATRICES = {parts.Linear: ("weight",), parts.Experts: ("gate_up_proj", "down_proj")}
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
    act_quant: str | None = None,
) -> Report:
    """Move a model's attention, linears, norms and experts onto kernmill, in place, for inference.

    `quantize` is a format of `km.quantize` for the matrices, `group` its group, by default 32 for
    integers below 8 bits, and `act_quant` as for `ops.linear`. The report says what was replaced,
    and why not more.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a model of transformers, got {type(model).__name__}")
    if any(isinstance(module, _forward.Accelerated) for module in model.modules()):
        raise ArgumentError("model: expected one that is not accelerated yet")
    rounding, report = _quantized.checked_rounding(quantize, group, act_quant), Report()
    wrappers, shared = outside = _sharing.survey(model)
    attention = _attention_plan.plan(model, outside, report)
    found = _find_parts(model, shared, report)
    matrices = dict(_matrices(model, found, report)) if rounding else {}

    own = [module for module in model.modules() if id(module) not in shared]
    for module in own:  # The first change: nothing below refuses the model.
        module.training = False
    for parameter in model.parameters():
        if id(parameter) not in shared:
            parameter.requires_grad_(False)
    attention.apply(own + wrappers)
    for name, kind in found.items():
        _forward.replace(model.get_submodule(name), kind)
    if rounding:
        _quantize(model, matrices, rounding, report)
    report.left.update(_others(model, report, found))
    return report


def _find_parts(model: Any, shared: set[int], report: Report) -> dict[str, type]:
    found = {}
    for name, module in model.named_modules():
        if describer := _describe.describer(module):
            try:
                if id(module) in shared:
                    raise Unsuited(SHARED)
                kind = type(_describe.describe(module))
                if describer is _describe.layer and (why := report.left.get(f"{name}.self_attn")):
                    raise Unsuited(why)
                found[name], report.replaced[name] = kind, _RUNS[kind]
            except Unsuited as why:
                report.left[name] = str(why)
    return found


def _matrices(
    model: Any, found: dict[str, type], report: Report
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The modules to quantize, each with the names of its matrices."""
    for name, kind in found.items():
        if kind not in _MATRICES or name.rpartition(".")[2] in _ROUTERS:
            continue
        if _is_weight_read(model, name):
            report.replaced[name] += ", not quantized since the model's own code reads its weight"
            continue
        for key in _MATRICES[kind]:
            weight = model.get_parameter(f"{name}.{key}").detach()
            if not weight.is_meta and not all(end.isfinite() for end in weight.aminmax()):
                raise ArgumentError(f"{name}.{key}: expected finite values to quantize")
        yield name, _MATRICES[kind]


def _is_weight_read(model: Any, name: str) -> bool:
    """By code around the module. One in a list or a dict goes by its container's name."""
    line = [*_attention_plan.lineage(model, name).values()]
    is_item = isinstance(line[-2], nn.ModuleList | nn.ModuleDict)
    return any(name.split(".")[-1 - is_item] in _source.weights_read(m.__class__) for m in line)


def _quantize(
    model: Any, matrices: dict[str, tuple[str, ...]], rounding: _quantized.Rounding, report: Report
) -> None:
    head = model.get_output_embeddings()
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding))
    tied = {id(weight) for embedding in embeddings for weight in embedding.parameters()}
    for name, keys in matrices.items():
        module = model.get_submodule(name)
        chosen = rounding.for_head() if module is head else rounding
        for key in keys:
            weight = getattr(module, key)
            kind = _quantized.Tied if id(weight) in tied else _quantized.Quantized
            quantized = kind(weight, chosen)
            delattr(module, key)
            setattr(module, key, quantized)
        report.replaced[name] += f", {chosen}"
        if module is head:
            model.resize_token_embeddings = _quantized.refuse_to_resize
        _quantized.guard_loading(_attention_plan.lineage(model, name))


def _others(model: Any, report: Report, found: dict[str, type]) -> Iterator[tuple[str, str]]:
    """The modules that compute something, and that nothing so far accounts for."""
    covered = tuple(f"{name}." for name in found)
    for name, module in model.named_modules():
        if name in report.replaced or name in report.left or name.startswith(covered):
            continue
        if isinstance(module, nn.Embedding):
            yield name, "a lookup, which torch does as fast"
        elif module._parameters or not (module._modules or isinstance(module, nn.Dropout)):
            yield name, f"kernmill has nothing that is known to equal {type(module).__name__}"
