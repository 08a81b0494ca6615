"""Goes through a model's modules, and replaces those that have a part."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.integrations import moe

import kernmill as km
from kernmill import _cache
from kernmill.compiler.specs.attention import MAX_HEAD_SIZE
from kernmill.errors import ArgumentError
from kernmill.integrations.transformers import _attention, _describe, _forward
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._describe import Quantized, Unsuited
from kernmill.integrations.transformers._report import Report

_NAME = "kernmill"
_INT4_GROUP = 32
_ROUTERS = ("gate", "router", "shared_expert_gate")  # Small, and a rounded one picks other experts.
_ODD_MASKS = ("attention_chunk_size", "use_bidirectional_attention", "local_attention")
_MATRICES = {parts.Linear: ("weight",), parts.Experts: ("gate_up_proj", "down_proj")}
_RUNS = {
    parts.Linear: "linear",
    parts.RmsNorm: "rms_norm",
    parts.LayerNorm: "layer_norm",
    parts.Mlp: "one call for the whole MLP",
    parts.Experts: "fused_experts",
    parts.Layer: "one call for the whole layer",
}

transformers.AttentionInterface.register(_NAME, _attention.attend)
transformers.AttentionMaskInterface.register(_NAME, _attention.make_mask)
moe.ExpertsInterface.register(_NAME, _forward.run_experts)


class _Rounding(NamedTuple):
    format: str
    group: int | None
    act_quant: str | None

    def __call__(self, weight: torch.Tensor) -> Quantized:
        rounded = km.quantize(weight.detach(), self.format, group=self.group)
        return Quantized(rounded.to(weight.device), self.act_quant)

    def __str__(self) -> str:
        groups = f" in groups of {self.group}" * bool(self.group)
        return self.format + groups + f", {self.act_quant} activations" * bool(self.act_quant)


def accelerate(
    model: Any,
    quantize: str | None = None,
    *,
    group: int | None = None,
    act_quant: str | None = None,
) -> Report:
    """Move a model's attention, linears, norms and experts onto kernmill, in place, for inference.

    `quantize` is a format of `km.quantize` for the matrices, `group` its group, by default 32 for
    int4, and `act_quant` as for `ops.linear`. The report says what was replaced, and why not more.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a model of transformers, got {type(model).__name__}")
    if any(isinstance(vars(m).get("forward"), _forward.Replacement) for m in model.modules()):
        raise ArgumentError("model: expected one that is not accelerated yet")
    rounding, report = _rounding(quantize, group, act_quant), Report()
    obstacle = _attention_obstacle(model, report)
    found = _find_parts(model, report, obstacle)
    matrices = dict(_matrices(model, found)) if rounding else {}
    model.eval().requires_grad_(False)  # The first change: nothing below refuses the model.
    if not obstacle:
        model.set_attn_implementation(_NAME)
    for name, kind in found.items():
        module: Any = model.get_submodule(name)
        if kind is parts.Experts:
            module.config._experts_implementation_internal = _NAME
        else:
            module.forward = (_forward.Layer if kind is parts.Layer else _forward.Rows)(module)
        report.replaced[name] = _RUNS[kind]
        if rounding and name in matrices:
            chosen = _for_head(rounding) if module is model.get_output_embeddings() else rounding
            for key in matrices[name]:
                quantized = chosen(getattr(module, key))
                delattr(module, key)
                setattr(module, key, quantized)
            report.replaced[name] += f", {chosen}"
    report.left.update(_others(model, report, found))
    return report


def _rounding(format: str | None, group: int | None, act_quant: str | None) -> _Rounding | None:
    """Checked here, before the model changes."""
    if format is None:
        if group is not None or act_quant is not None:
            raise ArgumentError("group and act_quant: expected None, since quantize is None")
        return None
    group = _INT4_GROUP if group is None and format == "int4" else group
    rounding, trial = _Rounding(format, group, act_quant), torch.empty(64, 1024, device="meta")
    token = _cache.PRECOMPILING.set(())
    try:
        km.ops.linear(trial, rounding(trial).value, act_quant=act_quant)
    finally:
        _cache.PRECOMPILING.reset(token)
    return rounding


def _matrices(model: Any, found: dict[str, type]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The modules to quantize, each with the names of its matrices."""
    for name, kind in found.items():
        if kind in _MATRICES and name.rpartition(".")[2] not in _ROUTERS:
            for key in _MATRICES[kind]:
                weight = model.get_parameter(f"{name}.{key}").detach()
                if not weight.is_meta and not all(end.isfinite() for end in weight.aminmax()):
                    raise ArgumentError(f"{name}.{key}: expected finite values to quantize")
            yield name, _MATRICES[kind]


def _for_head(rounding: _Rounding) -> _Rounding:
    """The logits suffer most from 4 bits, so the head keeps 8."""
    if not rounding.format.endswith("4"):
        return rounding
    return _Rounding("int8", None, "int8" if rounding.act_quant == "int8" else None)


def _attention_obstacle(model: Any, report: Report) -> str | None:
    """Why attention cannot be replaced, if so. Either way it goes into the report."""
    names = [
        name
        for name, module in model.named_modules()
        if "Attention" in type(module).__name__
        and not any("Attention" in type(child).__name__ for child in module.children())
    ]
    models = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
    sizes = (getattr(m, key, 0) for m in model.modules() for key in ("head_dim", "qk_head_dim"))
    obstacle = None
    if not all(m._supports_attention_backend and m._can_set_attn_implementation() for m in models):
        obstacle = "the model does not take an attention function from outside"
    elif odd := [key for key in _ODD_MASKS for m in models if getattr(m.config, key, None)]:
        obstacle = f"its {odd[0]} asks for masks that the kernels lack"
    elif any(hasattr(module, "_hf_hook") for module in model.modules()):
        obstacle = "its device_map moves masks between devices"
    elif any(isinstance(size, int) and size > MAX_HEAD_SIZE for size in sizes):
        obstacle = f"a head is larger than {MAX_HEAD_SIZE}"
    (report.left if obstacle else report.replaced).update(
        dict.fromkeys(names, obstacle or "paged_attention")
    )
    return obstacle


def _find_parts(model: Any, report: Report, attention_obstacle: str | None) -> dict[str, type]:
    found = {}
    for name, module in model.named_modules():
        if describer := _describe.describer(module):
            try:
                if describer is _describe.layer and attention_obstacle:
                    raise Unsuited(attention_obstacle)
                _forward.check_forward(module)
                found[name] = type(_forward.describe(module))
            except Unsuited as why:
                report.left[name] = str(why)
    if any(_describe.describer(model.get_submodule(n)) is _describe.experts for n in report.left):
        for name in [name for name, kind in found.items() if kind is parts.Experts]:
            report.left[name] = "transformers switches all experts at once, and others are unsuited"
            del found[name]
    return found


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
