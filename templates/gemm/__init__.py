"""`linear`, and the grouped products that `fused_experts` is made of."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal

from kernmill.targets import Target
from kernmill.templates.gemm import cpu, inputs, mma, plain, waves, wgmma
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Call, Kernel, Launch, vector_isa

_Needs = Callable[[Product, Target], Iterable[str]]


def _for_vector(product: Product, target: Target) -> Iterator[str]:
    return vector_isa(target)


def kernels(
    op: str, launches: Callable[[Method, Call, Target], Iterable[Launch]], *weights: str
) -> tuple[Kernel, ...]:
    """An op's kernels, one for each way of multiplying."""

    def kernel(
        name: str,
        tier: Literal["tuned", "portable"],
        method: Method,
        device: str | None,
        *needs: _Needs,
    ) -> Kernel:
        def unmet(call: Call, target: Target) -> Iterable[str]:
            reasons: list[str] = []

            def ask(product: Product, target: Target) -> Iterable[Launch]:
                reasons.extend(why for n in (*needs, method.unmet) for why in n(product, target))
                return ()

            list(launches(inputs.arranged(method._replace(launches=ask)), call, target))
            return dict.fromkeys(reasons)

        return Kernel(op, name, tier, partial(launches, inputs.arranged(method)), device, unmet)

    return (
        kernel("vector", "tuned", cpu.METHOD, "cpu", _for_vector),
        kernel("wgmma", "tuned", wgmma.METHOD, "cuda"),
        kernel("mma", "tuned", mma.METHOD, "cuda"),
        kernel("mma", "tuned", waves.METHOD, "hip"),
        kernel("simd", "portable", cpu.METHOD, "cpu"),
        kernel("plain", "portable", plain.METHOD, None),
    )


def _linear(method: Method, call: Call, target: Target) -> Iterable[Launch]:
    product = Product(call["x"], call["weight"], call["bias"], call["out"], call["act_quant"])
    return method.launches(product, target)


def _scaled_linear(method: Method, call: Call, target: Target) -> Iterable[Launch]:
    return method.launches(inputs.quantized_product(call), target)


KERNELS = (*kernels("linear", _linear), *kernels("_scaled_linear", _scaled_linear))
