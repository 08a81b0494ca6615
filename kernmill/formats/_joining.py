"""Several weights as one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import RowSource, Weight, assemble
from kernmill.runtime.weights import layouts


def stack(weights: Sequence[Weight]) -> Weight:
    """Matrices [N, K] as experts [E, N, K]."""
    kind = _common_type(weights, lambda shape: shape)
    if len(kind.shape) != 2:
        raise ArgumentError(f"weights: expected matrices [N, K], got {kind}")
    if _lie_alike(kind, weights):
        return _spliced(replace(kind, shape=(len(weights), *kind.shape)), weights, axis=0)
    sources, extras = zip(*(_read_as(kind, weight) for weight in weights), strict=True)
    joined = {name: np.concatenate([own[name] for own in extras]) for name in extras[0]}
    kind = replace(kind, shape=(len(weights), *kind.shape))
    return _like(weights[0], kind, lambda expert, rows: sources[expert](0, rows), joined)


def cat(weights: Sequence[Weight]) -> Weight:
    """Weights joined along N, as for a fused projection.

    They then share their input, so a static scale for it becomes one that covers all their ranges.
    """
    kind = _common_type(weights, lambda shape: (*shape[:-2], 1, shape[-1]))
    edges = np.cumsum([0, *(weight.shape[-2] for weight in weights)]).tolist()
    kind = replace(kind, shape=(*kind.shape[:-2], edges[-1], kind.shape[-1]))
    in_panels = not any(edge % layouts.height(weights[0].layout) for edge in edges[:-1])
    if in_panels and not kind.extras and _lie_alike(kind, weights):
        return _spliced(kind, weights, axis=1)
    sources, extras = zip(*(_read_as(kind, weight) for weight in weights), strict=True)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        pieces = [
            read(expert, slice(max(rows.start, start) - start, min(rows.stop, stop) - start))
            for read, start, stop in zip(sources, edges, edges[1:], strict=False)
            if start < rows.stop and rows.start < stop
        ]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    shared = _shared({name: np.stack([own[name] for own in extras]) for name in extras[0]})
    return _like(weights[0], kind, source, shared)


def _common_type(weights: Sequence[Weight], outline: Callable[..., Any]) -> WeightType:
    """One that holds them all: the widest codes and scales, the finest groups, and any extras."""
    if not isinstance(weights, Sequence) or {type(weight) for weight in weights} != {Weight}:
        raise ArgumentError(f"weights: expected a list of one or more Weights, got {weights!r}")
    types = [weight._type for weight in weights]
    widest = max(types, key=lambda kind: kind.bits)
    biases = {kind.zero_bias for kind in types if not kind.symmetric and kind.bits == 8}

    def traits(kind: WeightType) -> tuple[Any, ...]:
        spec = replace(kind.spec, element=widest.element) if kind.element.is_integer else kind.spec
        return spec, kind.element.is_integer, outline(kind.shape), kind.sparse, kind.inputs

    for weight in weights:
        is_alike = traits(weight._type) == traits(types[0]) and weight.device == weights[0].device
        if not is_alike or len(biases) > 1:
            raise ArgumentError(f"weights: expected ones like {weights[0]}, got {weight}")
    return replace(
        widest,
        group=math.gcd(*(kind.group or 0 for kind in types)) or None,
        symmetric=all(kind.symmetric for kind in types),
        scale=widest.scale if len({kind.scale for kind in types}) == 1 else "f32",
        permuted=any(kind.permuted for kind in types),
        zero_bias=sum(biases),
        reduce_range=all(kind.reduce_range for kind in types),
        padded_k=max(kind.padded_k or 0 for kind in types) or None,
    )


def _lie_alike(kind: WeightType, weights: Sequence[Weight]) -> bool:
    """Whether they are sound torch tensors of that encoding, in one layout."""
    return all(
        (replace(each._type, shape=kind.shape), each.layout, each._flaw)
        == (kind, weights[0].layout, None)
        and hasattr(each.buffers[0], "untyped_storage")
        for each in weights
    )


def _spliced(kind: WeightType, weights: Sequence[Weight], axis: int) -> Weight:
    import torch

    parts = zip(*(weight.buffers for weight in weights), strict=True)
    return Weight(kind, weights[0].layout, [torch.cat(each, axis) for each in parts])


def _read_as(kind: WeightType, weight: Weight) -> tuple[RowSource, dict[str, Any]]:
    own, read, extras = weight._type, weight._rows(), weight._extras()
    gaps = (0, 0), (0, kind.stored_k - own.stored_k)
    if kind.permuted and weight.device != "meta":
        in_order = np.tile(np.arange(own.stored_k), (math.prod(own.shape[:-2]), 1))
        extras["permutation"] = np.pad(
            extras.get("permutation", in_order), gaps, constant_values=-1
        )
    groups = (np.arange(kind.groups) * kind.group_size // own.group_size).clip(0, own.groups - 1)
    shift = kind.zero - own.zero

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = read(expert, rows)
        if "zeros" in kind.parts:
            zeros = found.get("zeros", np.full(found["scales"].shape, own.zero)).astype(np.int16)
            found["zeros"] = zeros[:, groups] + (own.zero_bias + shift - kind.zero_bias)
        scales = found["scales"][:, groups].astype(layouts.entry_dtype(kind.parts["scales"]))
        return found | {"codes": np.pad(found["codes"] + shift, gaps), "scales": scales}

    return source, extras


def _shared(extras: dict[str, Any]) -> dict[str, Any]:
    """From arrays whose first axis runs over the weights."""
    shared = {name: array[0] for name, array in extras.items()}
    differing = {name for name, array in extras.items() if (array != shared[name]).any()}
    if "permutation" in differing:
        raise ArgumentError("weights: expected one order of columns (g_idx) for all, got several")
    if differing and "input_zero" in extras:
        low = ((-128 - extras["input_zero"]) * extras["input_scale"]).min(0)
        high = ((127 - extras["input_zero"]) * extras["input_scale"]).max(0)
        shared["input_scale"] = (high - low) / 255
        shared["input_zero"] = np.rint(-128 - low / shared["input_scale"])
    elif differing:
        shared["input_scale"] = extras["input_scale"].max(0)
    return shared


def _like(first: Weight, kind: WeightType, source: RowSource, extras: dict[str, Any]) -> Weight:
    return assemble(kind, first.layout, source, first._family, first.device, extras)
