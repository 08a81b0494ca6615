"""How the GPU's tuned GEMMs take the weight and the activations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weights.tiling import PANEL
from kernmill.targets import Target
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.config import Array, GatherConfig, GemmConfig, Hook, MmaOperands
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.gemm.prologue import is_quantized
from kernmill.templates.kernel import Launch, team_for, tensor_core_dtype
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, ceil_div, round_up

BLOCK_K = 64  # Columns of K in a block of the weight's layout.
_LONGEST_EXACT_K = 1 << 16  # For a whole row's products of bytes, summed in 32 bits.


def unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(float_view(problem))
    if not isinstance(problem.weight, Packed):
        return
    weight, dtype = problem.weight.type, float_view(problem).dtype
    if weight.groups > 1 and weight.group_size % 16:
        yield f"needs a group size that is a multiple of 16, not {weight.group_size}"
    if weight.bits == 16 and weight.element.dtype != dtype:
        yield f"needs {weight.element.dtype} activations for such a weight, not {dtype}"


def float_view(problem: Problem) -> View:
    """The operand that sets the type in which floats are multiplied."""
    return problem.out if is_quantized(problem.x) else problem.x


def is_sparse(problem: Problem) -> bool:
    return isinstance(problem.weight, Packed) and problem.weight.type.sparse


def byte_mode(problem: Problem) -> str | None:
    """`act_quant`, if the tensor cores multiply the codes of both operands as they lie.

    Otherwise quantized activations go on as the 16-bit values that their codes stand for.
    """
    if not isinstance(problem.weight, Packed) or problem.bits != 8:
        return None
    weight = problem.weight.type
    if problem.act_quant == "fp8":
        return "fp8" if weight.groups == 1 or weight.group_size % (2 * BLOCK_K) == 0 else None
    return problem.act_quant if weight.groups == 1 and problem.k <= _LONGEST_EXACT_K else None


def has_blocks(problem: Problem) -> bool:
    """Whether bytes are multiplied, and their accumulators scaled after every 128 columns."""
    return bool(byte_mode(problem)) and not _is_row_scaled(problem)


def per_block(problem: Problem) -> tuple[Array, ...]:
    return tuple(_arrays(problem, "column"))


def per_group(problem: Problem) -> tuple[Array, ...]:
    """Those that are not left to the end."""
    left_out = {"scales": _is_row_scaled(problem), "zeros": byte_mode(problem)}
    return tuple(array for array in _arrays(problem, "group") if not left_out.get(array.name))


def _arrays(problem: Problem, per: str) -> Iterator[Array]:
    parts = problem.weight.type.parts.values() if isinstance(problem.weight, Packed) else ()
    for part in (part for part in parts if part.per == per):
        is_paired = per == "group" and part.bits == 4
        bits, step = part.bits << is_paired, part.step << is_paired
        is_whole = per == "group" and step >= problem.k
        entries = 1 if is_whole or step % BLOCK_K == 0 else max(2, ceil_div(BLOCK_K, step))
        yield Array(part.name, PANEL * entries * bits // 8, step, entries, is_paired)


def _is_row_scaled(problem: Problem) -> bool:
    weight = problem.weight.type if isinstance(problem.weight, Packed) else None
    return weight is not None and weight.groups == 1 and weight.spec.has_plain_scales


class GpuDecoder(NamedTuple):
    """`decoder` of dequant/gpu_*.h.j2, and of the loaders that include them."""

    weight: WeightType
    k_chunk: int  # The columns of K that never cross a group.
    row_scaled: bool  # A row has one scale, which the epilogue applies.
    scales_first: bool  # Elements are scaled before the mma, instead of accumulators after it.


class Operands(NamedTuple):
    """What a GPU's kernels for one problem have in common."""

    preparation: tuple[Launch, ...]  # Of x.
    x: dict[str, View]  # x as the kernels read it, with the scales that their mainloops apply.
    gemm: GemmConfig
    mma: MmaOperands
    decoder: GpuDecoder | None
    variables: Mapping[str, Any] = {}  # For the target's primitives.

    def args(self, problem: Problem, height: Size) -> dict[str, Any]:
        return self.x | problem.args(height) | self.gemm.hook.args

    def constants(self, **configs: Any) -> dict[str, Any]:
        own = {"gemm": self.gemm, "operands": self.mma, "decoder": self.decoder}
        return {**self.variables, **own, **configs}


def mma_operands(problem: Problem, target: Target) -> MmaOperands:
    # Without tensor cores for fp8, both operands' codes go on as 16-bit numbers, which is exact.
    widens = byte_mode(problem) == "fp8" and "fp8_mma" not in target.instructions
    return MmaOperands(
        half=float_view(problem).dtype,
        bits=problem.bits * isinstance(problem.weight, Packed),
        narrow=None if widens else byte_mode(problem),
        per_block=per_block(problem),
        per_group=per_group(problem),
        sparse=is_sparse(problem),
        block_scaled=has_blocks(problem),
    )


def gemv_quantizes(problem: Problem, target: Target) -> bool:
    """Whether NVIDIA's GEMV can: to fp8, with a scale that it finds for each 128 columns."""
    mma = mma_operands(problem, target)
    is_plain = not (mma.sparse or problem.x_scale or is_quantized(problem.x))
    in_groups = problem.act_group == 2 * BLOCK_K and problem.k % problem.act_group == 0
    return mma.narrow == "fp8" and mma.block_scaled and is_plain and in_groups


def unprepared(problem: Problem, target: Target) -> Operands:
    """For a GEMV that reads the caller's x. With `act_quant`, it must be one that quantizes."""
    mma = replace(mma_operands(problem, target), quantizes=bool(problem.act_quant))
    gemm = problem.config(scales=_late_scales(problem, None, target))
    variables = {"quantizer": problem.quantizer}
    return Operands((), {"x": problem.x}, gemm, mma, _decoder(problem), variables)


def prepare(problem: Problem, target: Target, when: Size = 1, sorts: bool = True) -> Operands:
    """Unless it `sorts`, each token is quantized once, and not for each of its experts."""
    if not problem.act_quant:
        return unprepared(problem, target)
    mma = mma_operands(problem, target)
    launch, x = gather(problem, when, bool(mma.narrow), sorts)
    scales = _late_scales(problem, x.pop("terms", None), target)
    return Operands((launch,), x, problem.config(sorts, scales), mma, _decoder(problem))


def _decoder(problem: Problem) -> GpuDecoder | None:
    if not isinstance(weight := problem.weight, Packed):
        return None
    k_chunk = problem.k_chunk(BLOCK_K, longest=BLOCK_K)
    scales_first = k_chunk < 32 or not weight.type.spec.has_plain_scales
    return GpuDecoder(weight.type, k_chunk, _is_row_scaled(problem), scales_first)


def _late_scales(problem: Problem, terms: View | None, target: Target) -> Hook:
    """What the mainloop leaves to the epilogue. `terms` has the scale and the sum of x's rows."""
    hook, weight, arrays = Hook(), problem.weight, problem.arrays
    # A sparse weight's codes are made signed, and so are all on AMD's chips.
    if terms and byte_mode(problem) == "int8" and not is_sparse(problem):
        assert isinstance(weight, Packed)
        zero = weight.type.zero_bias if "zeros" in arrays else weight.type.zero
        zero -= 128 * (target.device == "hip")
        hook += epilogue.weight_zero_point(arrays.get("zeros"), zero, replace(terms, offset=1))
    if terms:
        hook += epilogue.activation_scale(terms)
    if _is_row_scaled(problem):
        hook += epilogue.weight_scale(arrays["scales"])
    return hook


def gather(
    problem: Problem, when: Size, in_bytes: bool = False, sorts: bool = True
) -> tuple[Launch, dict[str, Any]]:
    """Copy or quantize x to aligned rows, in the order of the tiles. Also gives the operands."""
    rows, padded = (problem.out if sorts else problem.x).rows, round_up(problem.k, BLOCK_K)
    dtype = problem.quantized_dtype if in_bytes else float_view(problem).dtype
    values, scales = temporary(dtype, rows * when, padded), {}
    if has_blocks(problem):
        scales["act_scales"] = temporary("f32", ceil_div(problem.k, 2 * BLOCK_K), round_up(rows, 4))
    elif byte_mode(problem):
        scales["terms"] = temporary("f32", rows, 2)
    kind: Any = "block" if has_blocks(problem) else "row" if scales else None
    fanout = problem.fanout * sorts
    order = problem.groups.order if problem.groups and fanout else None
    launch = Launch(
        "gemm/prologue/gather.cc.j2",
        units=rows,
        args={"x": problem.x, "order": order, "values": values} | scales | problem.quantizer_args(),
        writes=("values", *scales),
        constants={
            "config": GatherConfig(problem.k, padded, fanout, kind),
            "quantizer": problem.quantizer,
        },
        team=team_for(padded // 4),
        scratch=padded // 2 if problem.act_quant and problem.act_group < problem.k else 0,
        when=when,
    )
    return launch, {"x": values, **scales}
