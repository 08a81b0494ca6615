"""An RMSNorm before a `linear`. For one row, a GPU's GEMV takes it in: see norm.h.j2."""

from collections.abc import Iterator
from dataclasses import replace

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.operands import View, temporary
from kernmill.templates.rows import fused
from kernmill.templates.rows.config import Stages
from kernmill.templates.symbolic import Size, at_most, plain

_GEMV = "gemm/mma/gemv.cc.j2"
_LONGEST_ROW = 4096  # Every block reads it. At this length, that costs as much as a launch.


def with_norm(kernel: Kernel) -> Kernel:
    """The kernel, which also takes a call that has `eps`, and perhaps a `norm_weight`."""

    def one_row(call: Call, target: Target) -> list[Launch]:
        rows = {name: call[name].drop_axes(0, -1).insert_axes(0, [1]) for name in ("x", "out")}
        launches = kernel.launches(replace(call, args={**call.args, **rows}), target)
        return [launch for launch in launches if plain(launch.when) != 0]

    def launches(call: Call, target: Target) -> Iterator[Launch]:
        if not call["eps"]:
            yield from kernel.launches(call, target)
            return
        x, weight, eps = call["x"], call["norm_weight"], call["eps"]
        for gemv in one_row(call, target):
            args = {**gemv.args, "norm_weight": weight, "eps": eps}
            form = "GEMV with the norm, for one row"
            yield replace(gemv, args=args, when=gemv.when * _is_one_row(x), form=form)
        normed = temporary(x.dtype, *x.shape)
        norm = fused.launch(
            Stages(norm="rms"), {"x": x, "weight": weight, "eps": eps, "out": normed}, target
        )
        others = kernel.launches(replace(call, args={**call.args, "x": normed}), target)
        for launch in (replace(norm, form="the norm, for more rows"), *others):
            yield replace(launch, when=launch.when * (1 - _is_one_row(x)))

    def unmet(call: Call, target: Target) -> Iterator[str]:
        yield from (reasons := [*kernel.unmet(call, target)])
        if reasons or not call["eps"]:
            return
        if target.is_cpu:
            yield "would repeat the norm for every few columns, which costs more than a launch"
        elif _is_one_row(call["x"]) == 0:
            yield "takes a norm only for one row"
        elif (k := call["x"].shape[-1]) % 8 or k > _LONGEST_ROW:
            yield f"takes the norm of a multiple of 8 columns up to {_LONGEST_ROW}, not of {k}"
        elif any(launch.template != _GEMV for launch in one_row(call, target)):
            yield "takes a norm only where the GEMV reads x as it is given"

    return replace(kernel, launches=launches, unmet=unmet)


def _is_one_row(x: View) -> Size:
    return at_most(x.rows, 1) * at_most(1, x.rows)
