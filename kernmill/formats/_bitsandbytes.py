"""The checkpoints of bitsandbytes: NF4, its own FP4, and LLM.int8's weights."""

import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._raw import Raw
from kernmill.formats._recipe import Layer, Recipe, Settings
from kernmill.formats._scaled import from_int8
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.formats import FORMATS

_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}
MARKS = ("SCB", *(f"weight.quant_state.bitsandbytes__{kind}" for kind in _FORMATS))


def bitsandbytes(settings: Settings, layer: Layer) -> Recipe:
    """Each layer's tensors say all that the config does."""
    if layer.has("SCB"):
        layout = ["weight_format"] * layer.has("weight_format")
        return layer.recipe(_from_8_bits, "weight", "peaks=SCB", *layout)
    names = ["absmax", "quant_map"]
    names += ["nested_absmax", "nested_quant_map"] * layer.has("weight.nested_absmax")
    state = f"state={next(filter(layer.has, MARKS))}"
    return layer.recipe(_from_4_bits, "weight", state, *(f"{n}=weight.{n}" for n in names))


def _from_8_bits(weight: Tensor, peaks: Tensor, weight_format: Tensor | None = None) -> Weight:
    if weight_format is not None and weight_format.any():
        raise UnsupportedError("weight_format: expected rows, and not the tiles of an old release")
    return from_int8(weight, peaks.float() / 127)


def _from_4_bits(
    weight: Tensor, state: Tensor, absmax: Tensor, quant_map: Tensor, **nested: Tensor
) -> Weight | Tensor:
    """Its blocks run through the whole tensor. Where they cross rows, no encoding holds them."""
    try:
        facts = Settings("state", json.loads(state.numpy().tobytes()))
    except (ValueError, TypeError) as why:
        raise ArgumentError(f"state: expected JSON ({why})") from None
    name = _FORMATS[facts.choice("quant_type", *_FORMATS)]
    shape, block, spec = facts.get("shape", list), facts.get("blocksize", int), FORMATS[name]
    if not shape or not all(type(size) is int and size > 0 for size in (*shape, block)):
        raise ArgumentError(f"state: expected positive sizes, got {shape} and {block}")
    count, table, data = (
        math.prod(shape),
        torch.tensor(spec.element.table),
        weight.view(torch.uint8),
    )
    _check_count("weight", data, -(-count // 2))
    _check_count("absmax", absmax, -(-count // block))
    if quant_map.tolist() != table.tolist():
        raise UnsupportedError(f"quant_map: expected the values of {name}")
    scales = _expanded(absmax, facts, **nested) if nested else absmax.float()
    assert spec.group
    if len(shape) not in (2, 3) or shape[-1] % spec.group or block % spec.group:
        codes = torch.from_numpy(_nibbles(data.flatten().numpy())[:count])
        values = table[codes.int()] * scales.repeat_interleave(block)[:count]
        dtype = getattr(torch, facts.choice("dtype", "float32", "float16", "bfloat16"))
        return values.view(shape).to(dtype)
    raw = Raw("weight", data.view(*shape[:-1], -1), "u8")
    scales = scales.repeat_interleave(block // spec.group)[: count // spec.group]
    by_row = scales.view(raw.experts, raw.rows, -1).numpy()

    def source(expert: int, rows: slice) -> dict[str, Any]:
        return {"codes": _nibbles(raw.first[expert, rows]), "scales": by_row[expert, rows]}

    return raw.weight(raw.type(name, *shape[-2:]), source)


def _expanded(
    absmax: Tensor, facts: Settings, nested_absmax: Tensor, nested_quant_map: Tensor
) -> Tensor:
    """Double quantization: the scales are codes too, with scales and an offset of their own."""
    if absmax.dtype != torch.uint8 or (block := facts.get("nested_blocksize", int)) < 1:
        raise ArgumentError("absmax: expected dtype u8, in blocks of a positive size")
    _check_count("nested_absmax", nested_absmax, -(-len(absmax) // block))
    _check_count("nested_quant_map", nested_quant_map, 256)
    outer = nested_absmax.float().repeat_interleave(block)[: len(absmax)]
    return nested_quant_map.float()[absmax.int()] * outer + facts.get("nested_offset", float)


def _check_count(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ArgumentError(f"{name}: expected {count} entries, got {tensor.numel()}")


def _nibbles(data: Any) -> Any:
    """The high one of each byte comes first."""
    return np.stack((data >> 4, data & 15), -1).reshape(*data.shape[:-1], -1)
