"""Describes an entry point to the runtime."""

import math
from collections.abc import Iterator

import sympy

from kernmill.compiler.backend.entry import EntryPoint, Step, sites_of
from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes.place import Placement
from kernmill.runtime.artifact.manifest import (
    SMS,
    Check,
    Choice,
    ScalarParameter,
    Signature,
    TensorParameter,
)
from kernmill.runtime.call.check import MAX_SIZE
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.expr import evaluate
from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, substitute, to_expr

_MAX_COUNT, _MAX_SMS = 2**32 - 1, 1024


def moving_inputs(graph: Graph, placement: Placement) -> list[str]:
    buffers = [*graph.arguments, *(result.name for result in placement.results)]
    scalars = [p.name for p in graph.parameters if isinstance(p, ScalarParameter)]
    return [f"{name}.address" for name in buffers] + [f"{name}.value" for name in scalars]


def fixed_inputs(graph: Graph) -> list[str]:
    """All that an entry may use."""
    tensors = [p for p in graph.parameters if isinstance(p, TensorParameter)]
    strides = [f"{p.name}.stride{axis}" for p in tensors for axis in range(len(p.type.shape) - 1)]
    return [*dynamic_sizes(graph), *strides]


def thread_inputs(target: Target) -> tuple[str, ...]:
    """A CPU entry's last inputs."""
    return ("cpu.threads", "cpu.workgroups") if target.device == "cpu" else ()


def describe(
    graph: Graph,
    placement: Placement,
    steps: list[Step],
    entry: EntryPoint,
    choices: tuple[Choice, ...],
) -> Signature:
    sizes = dynamic_sizes(graph)
    idle = [size for size in sizes if all(_is_idle(step, size, placement) for step in steps)]
    generated = [n for step in steps if isinstance(step, Region) for n in step.tensor_sizes()]
    generated += graph.nonempty
    return Signature(
        parameters=tuple(graph.parameters),
        positional=graph.positional,
        results=tuple(TensorType(r.dtype, tuple(map(to_expr, r.shape))) for r in placement.results),
        returns=placement.returns,
        moving=tuple(moving_inputs(graph, placement)),
        fixed=tuple(name for name in fixed_inputs(graph) if name in entry.inputs),
        spans=entry.spans,
        checks=(*graph.checks, *_offset_checks(sizes), *_count_checks(steps, sizes)),
        idle_if_zero=tuple(idle),
        never_zero=tuple(s for s in sizes if s not in idle and any(_zero(n, s) for n in generated)),
        choices=choices,
        tape_bytes=_command_list_bytes(steps),
        takes_sms=SMS in entry.inputs,
    )


def _command_list_bytes(steps: list[Step]) -> int:
    """Room for each `Dispatch` of templates/cpu.cc.j2, and the null that ends them."""
    sites = sites_of(steps)
    if any(isinstance(step, Region) for step in steps) or not sites or sites[0].device != "cpu":
        return 0
    return sum(8 + 8 * len(s.temporaries) + 4 * len(s.words) + 4 for s in sites) + 8


def dynamic_sizes(graph: Graph) -> list[str]:
    shapes = (p.type.shape for p in graph.parameters if isinstance(p, TensorParameter))
    return list(dict.fromkeys(s for shape in shapes for s in shape if isinstance(s, str)))


def _offset_checks(sizes: list[str]) -> Iterator[Check]:
    """torch takes "seqs+1" for a size of its own."""
    for size in sizes:
        base, _, extra = size.partition("+")
        if extra and base in sizes:
            yield Check(("add", base, int(extra)), size, f"expected {{}} for {size}, got {{}}")


def _count_checks(steps: list[Step], sizes: list[str]) -> Iterator[Check]:
    """A launch takes its counts in 32 bits, which a product of sizes could overflow."""
    largest = dict.fromkeys(sizes, MAX_SIZE)
    counts = dict.fromkeys(count for site in sites_of(steps) for count in site.counts())
    for count in (substitute(count, SMS, _MAX_SMS) for count in counts):
        if all(str(name) in largest for name in sympy.sympify(count).free_symbols):
            expr, message = to_expr(count), "expected at most {} rows for a kernel, got {}"
            if evaluate(expr, largest) > _MAX_COUNT:
                yield Check(("min", expr, _MAX_COUNT), expr, message)


def destinations(call: Call) -> list[View]:
    """The indices that say where a call writes. If its cache is empty, they are at fault."""
    return [call[name] for name in ("slots", "pairs") if call[name]]


def _zero(amount: Size, size: str) -> bool:
    return substitute(amount, size, 0) == 0


def _stored_count(view: View) -> Size:
    """A loop nest's tensors have all of its axes, with no stride along those that it reduces."""
    return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride != 0)


def _is_idle(step: Step, size: str, placement: Placement) -> bool:
    """Whether a step changes nothing when a size is zero."""
    if isinstance(step, Region):
        results = (o.storage for o in step.outputs if o.storage in placement.generated_results)
        return all(_zero(View.whole(result).size, size) for result in results)
    call, sites = step
    if call.op == "loops":  # Only what the caller sees counts, as for a region.
        seen = (call[name] for name in call.writes if call[name].storage.name)
        return all(_zero(_stored_count(view), size) for view in seen)
    empty = not destinations(call) and all(_zero(call[name].size, size) for name in call.writes)
    return empty or all(_zero(site.launch.units, size) for site in sites)
