"""`kernmill tune`: races the choices that a spec's kernels have, on this machine."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from kernmill import _cache, ops  # noqa: F401  (ops registers the ops)
from kernmill._cache import tuning_file
from kernmill._jit import eager
from kernmill._tune import timing
from kernmill._tune.inputs import rotation
from kernmill.compiler.backend import direct
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.spec_file import Source, Spec
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.passes.select import kernel_for, select
from kernmill.compiler.specs import OPS
from kernmill.errors import CompileError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.call import memo
from kernmill.runtime.program import Program
from kernmill.runtime.workers import thread_map
from kernmill.targets import Target, host
from kernmill.templates import tuning
from kernmill.templates.kernel import Call
from kernmill.templates.tuning import Knob

_TUNED = ("paged_attention", "linear", "fused_experts")  # Those that `rotation` can feed.
_WORTH_KEEPING = 0.98  # Of the rule's time. A smaller gain may well be noise.
_AGREEMENT = 0.02  # Choices differ only in rounding.


class Problem(NamedTuple):
    name: str
    knob: Knob
    call: Call
    kernel: str


def tune(spec: Source, target: Target) -> dict[str, dict[str, Any]]:
    """Each result is stored as soon as it is known, so an interrupted run loses only one."""
    device = timing.device_for(target)
    problems, results = problems_of(spec, target), {}
    with tqdm(total=sum(len(p.knob.labels) for p in problems), unit="choice", disable=None) as bar:
        for problem in problems:
            bar.set_description(problem.name)
            chosen = tuning_file.read(_cache.folder(), target)
            artifacts = candidates(problem, target, chosen, bar.update)
            seconds, rule = race(problem, artifacts, device), problem.knob.labels[0]
            best = min(seconds, key=seconds.__getitem__)
            best = best if seconds[best] < _WORTH_KEEPING * seconds[rule] else rule
            tuning_file.record(_cache.folder(), target, problem.name, best)
            results[problem.name] = {"rule": rule, "chosen": best, "seconds": seconds}
    return results


def problems_of(spec: Source, target: Target) -> list[Problem]:
    source, found = Spec(spec), dict[str, Problem]()
    for function in source.functions(target):
        with source.located(function.name):
            steps = read(function, trace(function, target)).steps
        for call in (step for step in steps if isinstance(step, Call) and step.op in _TUNED):
            kernel, _ = kernel_for(call, target, function.kernel)
            assert kernel is not None
            with tuning.using({}) as knobs:
                list(kernel.launches(call, target))
            for name, knob in knobs.items():
                found.setdefault(name, Problem(name, knob, call, kernel.name))
    return [problem for problem in found.values() if len(problem.knob.labels) > 1]


def candidates(
    problem: Problem, target: Target, chosen: Mapping[str, str], built: Callable[[], object]
) -> dict[str, Artifact]:
    """The call by itself, built with each label."""
    values = rotation(problem.call, problem.knob, "meta")[0]
    function = eager.specialize(OPS[problem.call.op], values)[0](target)
    function = dataclasses.replace(function, kernel=problem.kernel)
    traced = trace(function, target)

    def build(label: str) -> Artifact:
        with tuning.using({**chosen, problem.name: label}):
            selection = select(read(function, traced), target)
            if target.device == "cpu":
                from kernmill.compiler.pipeline import back_end

                artifact = back_end([selection], target)
            else:
                artifact = direct.link(selection, target)
        built()
        return artifact

    rule, *others = problem.knob.labels
    artifacts = {rule: build(rule)}  # First and alone: the others share most of its kernels.
    rest = thread_map(build, others, host.usable_cores())
    return artifacts | dict(zip(others, rest, strict=True))


def race(problem: Problem, artifacts: Mapping[str, Artifact], device: str) -> dict[str, float]:
    """Median seconds, with the labels taking turns. Each must first agree with the rule's."""
    sets, timers, expected = rotation(problem.call, problem.knob, device), {}, None
    for label, artifact in artifacts.items():
        call = memo.memoized(partial(Program(artifact, device).check, problem.call.op))
        result = call(sets[0])
        result = (result[0] if isinstance(result, tuple) else result).float()
        expected = result if expected is None else expected
        if not (result - expected).norm() <= _AGREEMENT * expected.norm():
            raise CompileError(f"{problem.name}: {label} disagrees with {problem.knob.labels[0]}")
        timers[label] = timing.timer(call, sets, device)
    return timing.medians(timers)
