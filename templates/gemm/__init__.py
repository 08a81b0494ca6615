"""`linear`, and the grouped GEMMs that `fused_experts` is made of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from kernmill.targets import Target
from kernmill.templates.gemm import cpu, epilogue, mma, plain, prologue, sm90
from kernmill.templates.gemm.config import NO_HOOK
from kernmill.templates.gemm.mma import hip
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.gemm.prologue.norm import with_norm
from kernmill.templates.kernel import Call, Kernel, Launch, vector_isa

_Needs = Callable[[Problem, Target], Iterable[str]]


def _for_vector(problem: Problem, target: Target) -> Iterator[str]:
    return vector_isa(target)


def kernels(
    op: str, launches: Callable[[Backend, Call, Target], Iterable[Launch]], *weights: str
) -> tuple[Kernel, ...]:
    """An op's kernels, one for each backend."""

    def kernel(
        name: str,
        tier: Literal["tuned", "portable"],
        backend: Backend,
        device: str | None,
        *needs: _Needs,
    ) -> Kernel:
        def unmet(call: Call, target: Target) -> Iterable[str]:
            reasons: list[str] = []

            def ask(problem: Problem, target: Target) -> Iterable[Launch]:
                for need in (*needs, backend.unmet, backend.gating_unmet):
                    reasons.extend(need(problem, target))
                return ()

            list(launches(prologue.arranged(backend._replace(launches=ask)), call, target))
            return dict.fromkeys(reasons)

        return Kernel(op, name, tier, partial(launches, prologue.arranged(backend)), device, unmet)

    return (
        kernel("vector", "tuned", cpu.BACKEND, "cpu", _for_vector),
        kernel("wgmma", "tuned", sm90.BACKEND, "cuda"),
        kernel("mma", "tuned", mma.BACKEND, "cuda"),
        kernel("mma", "tuned", hip.BACKEND, "hip"),
        kernel("simd", "portable", cpu.BACKEND, "cpu"),
        kernel("plain", "portable", plain.BACKEND, None),
    )


def _linear(backend: Backend, call: Call, target: Target) -> Iterable[Launch]:
    problem = Problem(call["x"], call["weight"], call["bias"], call["out"], call["act_quant"])
    hook = call["hook"] or NO_HOOK
    if call["gate"]:
        return backend.launches(replace(problem, gating=epilogue.gating(call, hook)), target)
    return backend.launches(replace(problem, fused=hook), target)


KERNELS = (*kernels("linear", _linear), *map(with_norm, kernels("fused_linear", _linear)))
