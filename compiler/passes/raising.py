"""Gives torch's products and attention, now that their strides are known, to the tuned kernels."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes import hooks
from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import View, temporary

_LOWEST_BIAS = -1e37  # Kernels take logits in base 2, in which the lowest f32 would overflow.


def raised(graph: Graph, target: Target) -> Graph:
    steps: list[Call | Region] = []
    for step in graph.steps:
        match step:
            case Call(op="matmul"):
                steps += _product(step, target)
            case Call(op="_attention") if step["mask"]:
                steps.append(_masked(step))
            case _:
                steps.append(step)
    return replace(graph, steps=steps)


def _product(call: Call, target: Target) -> Iterator[Call]:
    """As `linear` wherever that is faster. A GPU's tensor cores repay transposing b first."""
    x, b, out = call["a"], call["b"], call["out"]
    (batch, k, n), (outer, along_k, along_n) = b.shape, b.strides
    matrices = 1 if outer == 0 else batch
    is_static = all(isinstance(size, int) for size in (matrices, k, n)) and out.dtype == x.dtype
    is_ready = matrices == 1 and along_k == 1
    if not is_static or not (is_ready or (not target.is_cpu and x.dtype != "f32")):
        yield call
        return
    weight = View(b.storage, (matrices, n, k), (outer, along_n, along_k), b.offset)
    if along_k != 1:
        weight = temporary(b.dtype, matrices, n, k)
        yield Call("transpose", {"b": replace(b, shape=(matrices, k, n)), "out": weight}, ("out",))
    views = {"x": x, "weight": weight, "out": out}
    args = {name: v.drop_axes(0, 1) if v.shape[0] == 1 else v for name, v in views.items()}
    yield Call(
        "linear" if matrices == 1 else "batched_linear", args | {"bias": call["bias"]}, call.writes
    )


def _masked(call: Call) -> Call:
    """SDPA's mask as a hook that looks it up."""
    hook, mask, names = Region(), call["mask"], ["seq", "head", "q_index", "kv_index"]
    for axis in reversed([axis for axis, size in enumerate(mask.shape) if size == 1]):
        mask = mask.drop_axes(axis, axis + 1)
        del names[axis]
    value = hook.input(mask)
    for name in names:
        value = hook.add(torch.ops.aten.index.Tensor, value, [hook.input(name)])
    if mask.dtype == "bool":
        hook.add(torch.clone, value)
    else:
        hook.add(_biased, hook.input("score"), value)
    name = "mask_mod" if mask.dtype == "bool" else "score_mod"
    return hooks.compiled(replace(call, args={**call.args, "mask": None, name: hook}))


def _biased(score: Tensor, bias: Tensor) -> Tensor:
    bias = bias.float()
    return score + bias.masked_fill((bias < _LOWEST_BIAS) & (bias != -math.inf), _LOWEST_BIAS)
