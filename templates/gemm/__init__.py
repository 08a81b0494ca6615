"""`linear`, and the grouped products that `fused_experts` is made of."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.gemm import cpu, mma, plain, wgmma
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Call, Kernel, Launch, hopper, tensor_core_dtype, vector_isa
from kernmill.templates.operands import Packed, View


def _aligned_groups(weights: Iterable[View | Packed]) -> Iterator[str]:
    sizes = {w.type.group_size for w in weights if isinstance(w, Packed) and w.type.groups > 1}
    for size in sorted(sizes):
        if size % 32:
            yield f"needs a group size that is a multiple of 32, not {size}"


def kernels(
    op: str, launches: Callable[[Method, Call, Target], Iterable[Launch]], *weights: str
) -> tuple[Kernel, ...]:
    """An op's kernels, one for each way of multiplying."""

    def groups(call: Call, target: Target) -> Iterator[str]:
        return _aligned_groups(call[name] for name in weights)

    def for_vector(call: Call, target: Target) -> list[str]:
        return [*vector_isa(target), *groups(call, target)]

    def for_mma(call: Call, target: Target) -> list[str]:
        return [*tensor_core_dtype(call["x"]), *groups(call, target)]

    def for_wgmma(call: Call, target: Target) -> list[str]:
        own = (why for name in weights for why in wgmma.unmet(call[name], call["act_quant"]))
        return [*hopper(target), *for_mma(call, target), *dict.fromkeys(own)]

    return (
        Kernel(op, "vector", "tuned", partial(launches, cpu.METHOD), "cpu", for_vector),
        Kernel(op, "wgmma", "tuned", partial(launches, wgmma.METHOD), "cuda", for_wgmma),
        Kernel(op, "mma", "tuned", partial(launches, mma.METHOD), "cuda", for_mma),
        Kernel(op, "simd", "portable", partial(launches, cpu.METHOD), "cpu", groups),
        Kernel(op, "plain", "portable", partial(launches, plain.METHOD)),
    )


def _linear(method: Method, call: Call, target: Target) -> Iterable[Launch]:
    product = Product(call["x"], call["weight"], call["bias"], call["out"], call["act_quant"])
    return method.launches(product, target)


KERNELS = kernels("linear", _linear, "weight")
