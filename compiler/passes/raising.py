"""Gives torch's products and attention, now that their strides are known, to the tuned kernels."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kernmill.compiler.graph import Graph, Ref, Region
from kernmill.compiler.passes import hooks
from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import View, temporary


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
    value = _element(hook := Region(), call["mask"])
    if call["peaks"]:
        hook.add(_biased, hook.input("score"), value, _element(hook, call["peaks"]))
    else:
        hook.add(torch.clone, value)
    name = "score_mod" if call["peaks"] else "mask_mod"
    args = {**call.args, "mask": None, "peaks": None, name: hook}
    return hooks.compiled(replace(call, args=args))


def _element(hook: Region, table: View) -> Ref:
    """Of a tensor that broadcasts to the scores."""
    names = ["seq", "head", "q_index", "kv_index"]
    for axis in reversed([axis for axis, size in enumerate(table.shape) if size == 1]):
        table = table.drop_axes(axis, axis + 1)
        del names[axis]
    value = hook.input(table)
    for name in names:
        value = hook.add(torch.ops.aten.index.Tensor, value, [hook.input(name)])
    return value


def _biased(score: Tensor, bias: Tensor, peak: Tensor) -> Tensor:
    """Rounded as in torch, and then brought near 0.

    A row of padding may hold only the lowest f32. That would overflow in the kernels' base 2, and
    the LSEs of its KV splits would keep none of their sums' digits.
    """
    return score + bias.float() - peak
