"""Stage 3: a kernel for each call, and the reason for each one passed over."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from kernmill.compiler.backend.spirv import support
from kernmill.compiler.frontend.indexing import copy
from kernmill.compiler.graph import GENERATED, Graph, Output, Region
from kernmill.compiler.passes import hooks
from kernmill.compiler.passes.aten import decompose
from kernmill.compiler.passes.forward import forwarded
from kernmill.compiler.passes.fuse import fuse
from kernmill.compiler.passes.loops import as_loops
from kernmill.compiler.passes.raising import raised
from kernmill.compiler.specs import OPS
from kernmill.errors import SpecError, UnsupportedError, _unknown
from kernmill.runtime.artifact.manifest import Choice
from kernmill.targets import Target, spirv
from kernmill.templates import KERNELS
from kernmill.templates.kernel import Call, Kernel
from kernmill.templates.operands import Packed, Real, View, temporary
from kernmill.templates.symbolic import plain

# torch's ops that have microkernels of their own, with the arguments that describe a call.
_OF_TORCH = {"matmul": ("a", "b"), "sort": ("keys",), "scan": ("x",)}


@dataclass(frozen=True)
class Selection:
    graph: Graph  # Any regions that are left hold primitives, for IREE to generate code from.
    choices: tuple[Choice, ...]
    meaning: str = ""  # In a library: that of the graph as it was given, by which targets compare.


def select(graph: Graph, target: Target) -> Selection:
    if target.device in spirv.DEVICES:
        for step in graph.steps:
            _check_for_spirv(step, graph, target)
        decomposed = decompose(graph, target)
        choices = [_spirv_choice(step, target) for step in graph.steps]
        return Selection(decomposed, tuple(dict.fromkeys(filter(None, choices))))
    steps = [each for step in graph.steps for each in _served(step, target, graph.kernel)]
    graph = replace(graph, steps=steps)
    if graph.kernel == GENERATED:
        graph = decompose(graph, target)
        return Selection(graph, _choices(graph, target))
    graph = raised(forwarded(decompose(graph, target)), target)
    graph = fuse(graph, partial(_refusal, target, graph.kernel))
    return Selection(as_loops(graph, target), _choices(graph, target))


def _served(step: Call | Region, target: Target, wanted: str | None) -> Iterator[Call | Region]:
    """Regions are copied, since passes note on them what they find for one target."""
    if isinstance(step, Region):
        yield replace(step)
        return
    kernel, passed_over = kernel_for(call := hooks.compiled(step), target, wanted)
    yield from [call] if kernel else _generate(call, passed_over)


def _refusal(target: Target, wanted: str | None, fused: Call, *calls: Call) -> str | None:
    """Why calls cannot be replaced. The kernel that the first would get must take the fused one."""
    own, *others = (cast(Kernel, kernel_for(call, target, wanted)[0]) for call in calls)
    if foreign := next((kernel for kernel in others if kernel.name != "rows"), None):
        return f"would take the place of {foreign.name}"
    kernels = (k for k in KERNELS if (k.op, k.name) == (fused.op, own.name) and k.is_for(target))
    if (kernel := next(kernels, None)) is None:
        return f"is {own.name}, which fuses nothing"
    return _unmet(kernel, fused, target) or None


def _choices(graph: Graph, target: Target) -> tuple[Choice, ...]:
    """A fused group is one item, and so is all that is left of a region."""
    left = defaultdict[Region, dict[str, None]](dict)
    for step in graph.steps:
        if isinstance(step, Region):
            left[step.source or step] |= dict.fromkeys(filter(None, step.origins.values()))
    choices: list[Choice] = []
    for step in graph.steps:
        if isinstance(step, Call):
            choices += _call_choices(step, target, graph.kernel)
        else:
            choice, names = (step.source or step).choice, left[step.source or step] or ["clone"]
            choices.append(replace(choice, call=choice.call or f"torch({', '.join(names)})"))
    return tuple(dict.fromkeys(choices))


def kernel_for(
    call: Call, target: Target, wanted: str | None
) -> tuple[Kernel | None, tuple[tuple[str, str], ...]]:
    """The first kernel whose needs are met, or None for generated code."""
    op, passed_over = OPS.get(_main_op(call)), list[tuple[str, str]]()
    kernels = [k for k in KERNELS if k.op == call.op and k.is_for(target)]
    generable = bool(op and op.generated and all(call[name] is None for name in op.writes))
    names = [kernel.name for kernel in kernels] + [GENERATED] * generable
    if op and wanted and wanted not in names:
        raise SpecError(f"{call.op}: {_unknown('kernel', wanted, names)}")
    for kernel in kernels:
        if op and wanted and kernel.name != wanted:
            reason = f"is not {wanted}, which the spec asks for"
        elif not (reason := _unmet(kernel, call, target)):
            return kernel, tuple(passed_over)
        passed_over.append((kernel.name, reason))
    if GENERATED in names and wanted in (None, GENERATED):
        return None, tuple(passed_over)
    explained = "; ".join(f"{name} {reason}" for name, reason in passed_over)
    raise UnsupportedError(f"no kernel serves {_describe(call)} on {target.name}: {explained}")


def _unmet(kernel: Kernel, call: Call, target: Target) -> str:
    return ", and ".join([*kernel.unmet(call, target)] or _too_large(kernel, call, target))


def _too_large(kernel: Kernel, call: Call, target: Target) -> Iterator[str]:
    if target.shared_bytes:
        live = (launch for launch in kernel.launches(call, target) if plain(launch.when) != 0)
        if (needed := max((launch.scratch for launch in live), default=0)) > target.shared_bytes:
            has = target.shared_bytes // 1024
            yield f"needs {-(-needed // 1024)} KiB of shared memory, and {target.name} has {has}"


def _check_for_spirv(step: Call | Region, graph: Graph, target: Target) -> None:
    if isinstance(step, Call) and step.op in OPS and graph.kernel not in (None, GENERATED):
        raise UnsupportedError(f"{target.name} has only generated code, no kernel {graph.kernel!r}")
    if reason := next(support.unmet(step, graph), None):
        call = choice.call if (choice := _spirv_choice(step, target)) else "a copy"
        raise UnsupportedError(f"no code is generated for {call} on {target.name}: {reason}")


def _spirv_choice(step: Call | Region, target: Target) -> Choice | None:
    """On Vulkan and Metal all code is generated. As elsewhere, copies are not listed."""
    passed_over = (("microkernels", f"do not run on {target.name}"),)
    if isinstance(step, Region):
        return replace(step.choice, call=step.summary(), passed_over=passed_over)
    if step.op not in OPS:
        return None
    return Choice(_describe(step), GENERATED, GENERATED, (), passed_over, OPS[step.op].heavy)


def _main_op(call: Call) -> str:
    return call.op if call.op in OPS else call.op.removeprefix("fused_")


def _describe(call: Call) -> str:
    op = _main_op(call)
    typed = (call[name] for name in _OF_TORCH.get(op) or OPS[op].types)
    own = f"{op}({', '.join(str(v.type) for v in typed if isinstance(v, View | Packed))})"
    return " + ".join([*(call["before"] or ()), own, *(call["after"] or ())])


def _call_choices(call: Call, target: Target, wanted: str | None) -> Iterator[Choice]:
    """Copies and the like are not listed, unless they are slow."""
    if call.op == "scatter" and call["reduce"] != "store" and not target.is_cpu:
        reason = "would add in no fixed order, so one thread takes each column's updates in turn"
        yield _slow("torch's scatter with a reduction", "atomics", reason)
    if call.op == "transpose" and call["b"].storage.name:
        reason = "need rows along K, so it is transposed at every call: store it as [N, K]"
        yield _slow(f"a product's operand {call['b'].type}", "tensor cores", reason)
    if (op := OPS.get(_main_op(call))) is None and call.op not in _OF_TORCH:
        return
    kernel, passed_over = kernel_for(call, target, wanted)
    assert kernel is not None
    launches = [launch for launch in kernel.launches(call, target) if plain(launch.when) != 0]
    forms = tuple(dict.fromkeys(launch.form for launch in launches if launch.form))
    slow = kernel.tier != "tuned" and (op is None or op.heavy)
    if slow and call.op == "matmul":
        passed_over = (("tensor cores", "need f16 or bf16, and a right operand of static sizes"),)
    passed_over += (call["apart"],) if call["apart"] else ()
    yield Choice(_describe(call), kernel.name, kernel.tier, forms, passed_over, slow)


def _slow(call: str, passed_over: str, reason: str) -> Choice:
    return Choice(call, "aten", "portable", passed_over=((passed_over, reason),), slow=True)


def _generate(call: Call, passed_over: tuple[tuple[str, str], ...]) -> Iterator[Call | Region]:
    """The op's own definition as a region."""
    choice = Choice(_describe(call), GENERATED, GENERATED, passed_over=passed_over)
    region, out = Region(choice=choice), call["out"]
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
