"""A quantized model's tensors and settings, as compressed-tensors stores them."""

import json
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from kernmill.formats._export import scheme_of, tensors_of
from kernmill.integrations.transformers import _describe
from kernmill.integrations.transformers._packed import Packed
from kernmill.integrations.transformers._quantized import Quantized, Tied


def exported(
    model: Any, state: dict[str, Any] | None
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Under the names of the architecture's checkpoints. A tied head is its embedding."""
    state = dict(model.state_dict() if state is None else state)
    groups: dict[str, list[str]] = defaultdict(list)  # By scheme, as JSON.
    expanded = _take_quantized(model, state, groups)
    ignored = [n for n, m in model.named_modules() if _is_dense_linear(m, state.get(f"{n}.weight"))]
    for target, source in model.all_tied_weights_keys.items():
        if _is_same(state.get(target), state.get(source)):
            del state[target]
    tensors: dict[str, Tensor] = {}
    for name, value in revert_weight_conversion(model, state).items():
        layer = name.removesuffix(".weight")
        if isinstance(value, Packed):
            groups[json.dumps(scheme_of(value.weight, value.act_quant))].append(layer)
            own = tensors_of(value.weight, value.act_quant)
            own["weight_scale"] = _in_dtype(own["weight_scale"], model.dtype)
            tensors |= {f"{layer}.{key}": each for key, each in own.items()}
        else:
            tensors[name] = value
            ignored += [layer] * (layer != name and value.ndim == 2)
    if expanded:
        warnings.warn(
            f"{len(expanded)} weights, such as {expanded[0]}, are saved as their dense values:"
            " compressed-tensors has no form of them that transformers loads",
            stacklevel=3,
        )
    return tensors, _settings(groups, ignored) if groups else None


def _take_quantized(model: Any, state: dict[str, Any], groups: dict[str, list[str]]) -> list[str]:
    """Each becomes one entry of the state. Gives the names of those that become dense."""
    expanded, dense = [], {}
    for name, held in model.named_modules(remove_duplicate=False):
        if not isinstance(held, Quantized) or isinstance(held, Tied):
            continue
        for key in "descriptor", *range(len(held.value.buffers)):
            state.pop(f"{name}.{key}", None)
        owner = model.get_submodule(layer := name.rpartition(".")[0])
        scheme = scheme_of(held.value, held.rounding.act_quant)
        if scheme and _is_stored_as_linears(model, name, owner, held):
            state[name] = Packed(held.value, held.rounding.act_quant)
            groups[json.dumps(scheme)] += [layer] * isinstance(owner, nn.Linear)
            continue
        if id(held) not in dense:
            dense[id(held)] = held.value.dequantize().to("cpu", held.dtype)
        state[name] = dense[id(held)].mT if _describe.is_transposed(owner) else dense[id(held)]
        expanded.append(name)
    return expanded


def _is_stored_as_linears(model: Any, name: str, owner: nn.Module, held: Quantized) -> bool:
    if isinstance(owner, nn.Linear):
        embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding))
        return not any(held in each.children() for each in embeddings)
    if len(held.shape) != 3 or _describe.is_transposed(owner):
        return False
    pieces = revert_weight_conversion(model, {name: torch.empty(held.shape, device="meta")})
    # transformers reads experts of integers or fp8, without zero points.
    is_read = held.value.symmetric and not held.value._type.spec.group
    return is_read and all(piece.ndim == 2 for piece in pieces.values())


def _in_dtype(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The model's, if that loses nothing. The library decodes a weight in that of its scales."""
    is_exact = scales.itemsize > 1 and torch.equal(scales.to(dtype).float(), scales.float())
    return scales.to(dtype) if is_exact else scales


def _is_dense_linear(module: nn.Module, weight: Any) -> bool:
    return isinstance(module, nn.Linear) and not isinstance(weight, Packed)


def _is_same(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.is_set_to(other)


def _settings(groups: dict[str, list[str]], ignored: list[str]) -> dict[str, Any]:
    """The commonest scheme is that of all linears which no other one names."""
    schemes = sorted(groups, key=lambda scheme: -len(groups[scheme]))
    tables = [json.loads(each) | {"targets": sorted({*groups[each]})} for each in schemes]
    tables[0]["targets"] = ["Linear"]
    forms = {table["format"] for table in tables}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": forms.pop() if len(forms) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": table for n, table in enumerate(tables)},
        "ignore": sorted({*ignored}),
    }
