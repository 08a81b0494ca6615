"""How the CPU's kernel walks a packed weight: the constants of gemm/dequant/cpu_packed.h.j2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernmill.runtime.dtypes import WeightType
from kernmill.targets import Target
from kernmill.templates.symbolic import ceil_div

BLOCK = 32  # Columns of K in a block of the weight's layout.
_LEAST_K_CHUNK = BLOCK // 2
_LONGEST_EXACT_K = 1 << 16  # For a whole row's products of bytes, summed in 32 bits.
_FP4_ZERO = 12  # Twice an e2m1 number, plus this, is a byte.


def unmet(weight: WeightType) -> Iterator[str]:
    if weight.groups > 1 and weight.group_size % _LEAST_K_CHUNK:
        yield f"needs a group size that is a multiple of {_LEAST_K_CHUNK}, not {weight.group_size}"


@dataclass(frozen=True)
class Decoder:
    weight: WeightType
    target: Target
    integers: bool  # The activations are int8.
    on_matrices: bool = False  # The target's matrix unit multiplies.

    @property
    def width(self) -> int:
        """The bits that the part "codes" has for each column."""
        return self.weight.low_bits // (2 if self.weight.sparse else 1)

    @property
    def has_second_plane(self) -> bool:
        return self.weight.sparse or self.weight.bits > self.weight.low_bits

    @property
    def has_minimum(self) -> bool:
        """A zero point counts as one."""
        return not self.weight.symmetric

    @property
    def _is_flipped(self) -> bool:
        """Whether codes are made signed, for a dot product that has no unsigned operand."""
        return self.integers and self.weight.bits == 8 and "sdot" in self.target.instructions

    @property
    def unpacks_to_bytes(self) -> bool:
        """Whether many rows of integers share each decoded block."""
        return self.integers and (self.width < 8 or self._is_flipped or self.on_matrices)

    @property
    def limbs(self) -> bool:
        """Whether a few rows of floats are cut into bytes, for cpu/limb_gemv.h.j2."""
        is_narrow = self.weight.bits < 8 and not self.weight.sparse
        return is_narrow and not self.integers and self.target.isa == "avx2"

    @property
    def _is_staged(self) -> bool:
        """Whether a K chunk of codes becomes f16 in memory, before a few rows meet it."""
        return self.weight.element.dtype == "fp8" and self.target.isa == "avx2"

    @property
    def k_chunk(self) -> int:
        """The columns that are summed before a scale is applied. The last chunk may be short."""
        weight, k = self.weight, self.weight.shape[-1]
        longest = 512 if self.on_matrices else 256 if self.integers or self.limbs else 1024
        if self._is_staged:
            longest = 128
        if weight.groups == 1:
            block = 2 * BLOCK if self.on_matrices else BLOCK
            return int(block * ceil_div(ceil_div(k, block), ceil_div(k, longest)))
        step = _LEAST_K_CHUNK if weight.group_size % BLOCK else BLOCK
        return max(n for n in range(step, longest + 1, step) if weight.group_size % n == 0)

    @property
    def carries(self) -> bool:
        """Whether integer accumulators can run through all K chunks, and be scaled once."""
        is_whole = (
            self.weight.groups == 1 and self.k_chunk < self.weight.shape[-1] <= _LONGEST_EXACT_K
        )
        return self.integers and is_whole and not self.on_matrices

    @property
    def kr(self) -> int:
        """The columns of one unrolled step along K: at least a word of codes."""
        if self.integers or self.limbs:
            return _LEAST_K_CHUNK if self.k_chunk % BLOCK or self.width == 8 else BLOCK
        return _LEAST_K_CHUNK if self.has_second_plane else 32 // self.width

    @property
    def _is_biased(self) -> bool:
        """Whether dot products and scales are small enough for the BIAS of cpu/terms.h.j2."""
        short = self.k_chunk <= 64 and self.weight.scale not in ("f32", "bf16")
        return self.integers and short and self.target.isa != "generic"  # It takes a fused product.

    def decoded_k_chunks(self, nr: int, room: int) -> tuple[int, int]:
        """How many K chunks of an NR block are unpacked together, and their bytes."""
        size = nr * (self.k_chunk + (8 if self.has_minimum else 4))
        count = max(room // size, 1) if self.unpacks_to_bytes else 0
        return count, count * size

    def constants(self) -> dict[str, Any]:
        weight = self.weight
        zero = _FP4_ZERO if weight.element.dtype == "fp4" else weight.zero
        largest = 2 * zero if weight.element.dtype == "fp4" else (1 << weight.bits) - 1
        return {
            "width": self.width,
            "kr": self.kr,
            "limbs": self.limbs,
            "gathers": self.integers and weight.sparse and self.target.isa == "avx2",
            "staged": self._is_staged,
            "zero": zero,
            "flipped": 128 * self._is_flipped,  # How much smaller that makes them.
            # Codes of 7 bits are made to start at 0, so that a pair's products fit 16 bits.
            "lowered": 64
            * (weight.reduce_range and self.integers and not self.target.dot_products),
            "has_minimum": self.has_minimum,
            "paired_zeros": any(p.name == "zeros" and p.bits == 4 for p in weight.parts.values()),
            "biased": self._is_biased,
            # A vector can be the table of all elements.
            "tabled": not self.integers and weight.bits <= 4 and self.target.lanes == 16,
            "unsettled": max(n for n in (1, 2, 4, 8) if n == 1 or 2 * n * largest * 128 < 1 << 15),
        }
