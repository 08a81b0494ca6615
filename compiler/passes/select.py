"""Stage 3: a kernel for each call, and the reason for each one passed over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernmill.compiler.backend.spirv import support
from kernmill.compiler.frontend.indexing import copy
from kernmill.compiler.graph import Graph, Output, Region
from kernmill.compiler.passes import hooks
from kernmill.compiler.passes.aten import decompose
from kernmill.compiler.passes.fuse import Fusion, fuse
from kernmill.compiler.specs import OPS
from kernmill.errors import SpecError, UnsupportedError, _unknown
from kernmill.runtime.artifact.manifest import Choice
from kernmill.targets import Target, spirv
from kernmill.templates import KERNELS
from kernmill.templates.kernel import Call, Kernel
from kernmill.templates.operands import Packed, Real, View, temporary
from kernmill.templates.symbolic import plain

GENERATED = "generated"
# torch ops for which generated code is many times slower than a microkernel.
_HEAVY = {"linear", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "baddbmm", "einsum", "tensordot"}
_HEAVY |= {"scaled_dot_product_attention"}


@dataclass(frozen=True)
class Selection:
    graph: Graph  # Its regions hold primitives, and the calls that generated code serves.
    choices: tuple[Choice, ...]
    meaning: str = ""  # In a library: that of the graph as it was given, by which targets compare.


def select(graph: Graph, target: Target) -> Selection:
    steps: list[Call | Region] = []
    choices: dict[int, Choice | None] = {}  # By the id of a step.
    for step in graph.steps:
        if target.device in spirv.DEVICES:
            steps.append(step)
            choices[id(step)] = _spirv_choice(step, graph, target)
        elif isinstance(step, Region):
            steps.append(step)
            choices[id(step)] = _region_choice(step)
        else:
            step = hooks.compiled(step)
            kernel, passed_over = kernel_for(step, target, graph.kernel)
            steps += [step] if kernel else _generate(step)
            if step.op in OPS:
                choices[id(step)] = _call_choice(step, kernel, passed_over, target)
    decomposed = decompose(replace(graph, steps=steps), target)
    if target.device not in spirv.DEVICES:
        decomposed, fusions = fuse(decomposed, partial(_serves_both, target, graph.kernel))
        for fusion in fusions:
            _report(fusion, decomposed, choices)
    listed = list(filter(None, choices.values()))
    if target.device != "cpu" and any(map(_is_serial_scatter, decomposed.steps)):
        reason = "would add in no fixed order, so one thread takes each column's updates in turn"
        call, passed_over = "torch's scatter with a reduction", (("atomics", reason),)
        listed.append(Choice(call, "aten", "portable", passed_over=passed_over, slow=True))
    return Selection(decomposed, tuple(dict.fromkeys(listed)))


def _serves_both(target: Target, wanted: str | None, call: Call, fused: Call) -> bool:
    kernels = (kernel_for(each, target, wanted)[0] for each in (call, fused))
    return len({kernel and kernel.name for kernel in kernels}) == 1


def _report(fusion: Fusion, graph: Graph, choices: dict[int, Any]) -> None:
    """A fused group is one item. What is left of its region says why."""
    call, source, fused, reason = fusion
    if fused:
        group = f"{choices[id(call)].call} + torch({', '.join(fused)})"
        choices[id(call)] = replace(choices[id(call)], call=group)
    left = [step for step in graph.steps if isinstance(step, Region) and step.source is source]
    gone = set(fused).difference(*(region.origins.values() for region in left))
    choice = replace(choices[id(source)], call=source.summary(without=gone))
    if reason:
        choice = replace(choice, passed_over=(*choice.passed_over, ("linear's epilogue", reason)))
    choices[id(source)] = choice if left else None


def _is_serial_scatter(step: Call | Region) -> bool:
    return isinstance(step, Call) and step.op == "scatter" and step["reduce"] != "store"


def kernel_for(
    call: Call, target: Target, wanted: str | None
) -> tuple[Kernel | None, tuple[tuple[str, str], ...]]:
    """The first kernel whose needs are met, or None for generated code."""
    op, passed_over = OPS.get(call.op), list[tuple[str, str]]()
    kernels = [k for k in KERNELS if k.op == call.op and k.is_for(target)]
    generable = bool(op and op.generated and all(call[name] is None for name in op.writes))
    names = [kernel.name for kernel in kernels] + [GENERATED] * generable
    if op and wanted and wanted not in names:
        raise SpecError(f"{call.op}: {_unknown('kernel', wanted, names)}")
    for kernel in kernels:
        if op and wanted and kernel.name != wanted:
            reasons = [f"is not {wanted}, which the spec asks for"]
        elif not (reasons := [*kernel.unmet(call, target)] or [*_too_large(kernel, call, target)]):
            return kernel, tuple(passed_over)
        passed_over.append((kernel.name, ", and ".join(reasons)))
    if GENERATED in names and wanted in (None, GENERATED):
        return None, tuple(passed_over)
    explained = "; ".join(f"{name} {reason}" for name, reason in passed_over)
    raise UnsupportedError(f"no kernel serves {_describe(call)} on {target.name}: {explained}")


def _too_large(kernel: Kernel, call: Call, target: Target) -> Iterator[str]:
    if target.shared_bytes:
        live = (launch for launch in kernel.launches(call, target) if plain(launch.when) != 0)
        if (needed := max((launch.scratch for launch in live), default=0)) > target.shared_bytes:
            has = target.shared_bytes // 1024
            yield f"needs {-(-needed // 1024)} KiB of shared memory, and {target.name} has {has}"


def _spirv_choice(step: Call | Region, graph: Graph, target: Target) -> Choice | None:
    """On Vulkan and Metal all code is generated. As elsewhere, copies are not listed."""
    if isinstance(step, Region):
        choice = _region_choice(step)
    elif step.op not in OPS:
        choice = None
    elif graph.kernel not in (None, GENERATED):
        raise UnsupportedError(f"{target.name} has only generated code, no kernel {graph.kernel!r}")
    else:
        choice = Choice(_describe(step), GENERATED, GENERATED, slow=OPS[step.op].heavy)
    if reason := next(support.unmet(step, graph), None):
        call = choice.call if choice else "a copy"
        raise UnsupportedError(f"no code is generated for {call} on {target.name}: {reason}")
    return choice and replace(
        choice, passed_over=(("microkernels", f"do not run on {target.name}"),)
    )


def _describe(call: Call) -> str:
    typed = (call[name] for name in OPS[call.op].types)
    return f"{call.op}({', '.join(str(v.type) for v in typed if isinstance(v, View | Packed))})"


def _call_choice(
    call: Call, kernel: Kernel | None, passed_over: tuple[tuple[str, str], ...], target: Target
) -> Choice:
    if kernel is None:
        return Choice(_describe(call), GENERATED, GENERATED, passed_over=passed_over)
    launches = [launch for launch in kernel.launches(call, target) if plain(launch.when) != 0]
    forms = tuple(dict.fromkeys(launch.form for launch in launches if launch.form))
    slow = OPS[call.op].heavy and kernel.tier != "tuned"
    return Choice(_describe(call), kernel.name, kernel.tier, forms, passed_over, slow)


def _region_choice(region: Region) -> Choice:
    call = region.summary()
    if not any(instruction.name in _HEAVY for instruction in region.instructions):
        return Choice(call, GENERATED, GENERATED)
    advice = "serve only GEMMs with a static [N, K] weight, and ops.paged_attention"
    return Choice(call, GENERATED, GENERATED, passed_over=(("microkernels", advice),), slow=True)


def _generate(call: Call) -> Iterator[Call | Region]:
    """The op's own definition as a region."""
    region, out = Region(), call["out"]
    args = {
        name: region.input(value) if isinstance(value, View | Real) else value
        for name, value in call.args.items()
        if name != "out"
    }
    result = temporary(out.dtype, *out.shape)
    value = region.add(OPS[call.op].definition, **args)
    region.outputs.append(Output(value, tuple(range(len(out.shape))), result.storage))
    yield region
    yield copy(result, out)
