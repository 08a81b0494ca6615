"""How the CPU's kernel walks a packed weight, and what it makes of the codes."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernmill.runtime.dtypes import Part, WeightType
from kernmill.targets import Target
from kernmill.templates import policy
from kernmill.templates.symbolic import ceil_div

BLOCK_K = 32  # Columns of K in a block of the weight's layout.
_LEAST_K_CHUNK = BLOCK_K // 2
_LONGEST_EXACT_K = 1 << 16  # For a whole row's products of bytes, summed in 32 bits.


def unmet(weight: WeightType) -> Iterator[str]:
    if weight.groups > 1 and weight.group_size % _LEAST_K_CHUNK:
        yield f"needs a group size that is a multiple of {_LEAST_K_CHUNK}, not {weight.group_size}"


@dataclass(frozen=True)
class Decoder:
    """`decoder` of the CPU's templates. A zero point counts as a minimum."""

    weight: WeightType
    target: Target
    integers: bool  # The activations are int8,
    one_x_scale: bool  # with one scale a row.
    on_matrices: bool = False  # The target's matrix unit multiplies.

    @property
    def planes(self) -> list[Part]:
        """The parts that have bits for each column: the codes, and perhaps a second."""
        return [part for part in self.weight.parts.values() if part.per == "column"]

    @property
    def grouped(self) -> list[Part]:
        """The parts that make up a group's scale and minimum."""
        return [part for part in self.weight.parts.values() if part.per == "group"]

    @property
    def width(self) -> int:
        """The bits that the part "codes" has for each column."""
        return self.planes[0].bits // self.planes[0].step

    @property
    def has_minimum(self) -> bool:
        return not self.weight.symmetric

    @property
    def unit(self) -> float:
        """What elements are multiples of. fp8 is taken as the f16 number that has its bits."""
        element = self.weight.element
        return 256 if element.dtype == "fp8" else element.unit or 1

    @property
    def elements(self) -> list[float]:
        """What each code stands for, in units. Floats of 8 and 16 bits are converted instead."""
        if table := self.weight.element.table:
            return [value / self.unit + 0.0 for value in table]
        return [code - self.weight.zero for code in range(1 << self.weight.bits)]

    @property
    def _fits_bytes(self) -> bool:
        return not self.weight.element.table or self.weight.element.unit is not None

    @property
    def zero(self) -> int:
        """A code is decoded to an unsigned byte: its element plus this."""
        return -int(min(self.elements)) if self.weight.element.table else self.weight.zero

    @property
    def largest(self) -> int:
        """Of those bytes."""
        is_narrow = self.weight.bits < 8 and self._fits_bytes
        return int(max(self.elements)) + self.zero if is_narrow else 255

    @property
    def is_small(self) -> bool:
        """Whether they have 7 bits at most, so that a pair's products fit 16 bits."""
        return self.largest < 128

    @property
    def lowered(self) -> int:
        """What is taken from the codes of a reduced range, to make them as small."""
        return 64 * (self.weight.reduce_range and self.integers and not self.target.dot_products)

    @property
    def flipped(self) -> int:
        """What is taken from them for a dot product that has no unsigned operand."""
        return 128 * (self.integers and not self.is_small and "sdot" in self.target.instructions)

    @property
    def quads_in_16_bits(self) -> int:
        """How many products of pairs can be summed before they are widened."""
        return max(n for n in (1, 2, 4, 8) if n == 1 or 2 * n * self.largest * 128 < 1 << 15)

    @property
    def looks_up_floats(self) -> bool:
        """Whether codes index a table of floats: if one vector holds it, or if bytes cannot."""
        is_quick = self.weight.bits <= 4 and self.target.lanes == 16
        return not self.integers and (is_quick or not self._fits_bytes)

    @property
    def looks_up_bytes(self) -> bool:
        return bool(self.weight.element.table) and not self.looks_up_floats

    @property
    def limbs(self) -> bool:
        """Whether a few rows of floats are cut into bytes, for mainloop/limb_dots.h.j2."""
        return self.is_small and not self.integers and self.target.isa == "avx2"

    @property
    def staged(self) -> bool:
        """Whether a few rows meet the weight through loader/staged.h.j2."""
        return self.weight.element.dtype == "fp8" and self.target.isa == "avx2"

    @property
    def gathers(self) -> bool:
        """Whether they meet it through loader/gathered.h.j2."""
        in_pairs = self.target.isa == "avx2" and not self.target.dot_products
        return self.integers and self.weight.sparse and in_pairs

    @property
    def is_ready(self) -> bool:
        """Whether any count of rows is best multiplied by the codes as they lie."""
        return self.integers and self.width == 8 and not self.flipped and not self.on_matrices

    @property
    def k_chunk(self) -> int:
        """The columns that are summed before a scale is applied. The last chunk may be short."""
        weight, k = self.weight, self.weight.shape[-1]
        longest = policy.cpu_k_chunk(self.on_matrices, self.integers or self.limbs, self.staged)
        if weight.groups == 1:
            block = 2 * BLOCK_K if self.on_matrices else BLOCK_K
            return int(block * ceil_div(ceil_div(k, block), ceil_div(k, longest)))
        step = _LEAST_K_CHUNK if weight.group_size % BLOCK_K else BLOCK_K
        return max(n for n in range(step, longest + 1, step) if weight.group_size % n == 0)

    @property
    def kr(self) -> int:
        """The columns of one unrolled step along K: at least a word of codes."""
        if self.integers or self.limbs:
            return _LEAST_K_CHUNK if self.k_chunk % BLOCK_K or self.width == 8 else BLOCK_K
        return _LEAST_K_CHUNK if self.planes[1:] else 32 // self.width

    @property
    def carries(self) -> bool:
        """Whether integer accumulators can run through all K chunks, and be scaled once."""
        is_exact = self.k_chunk < self.weight.shape[-1] <= _LONGEST_EXACT_K
        has_one_scale = self.weight.groups == 1 and self.one_x_scale
        return self.integers and is_exact and has_one_scale and not self.on_matrices

    @property
    def biased(self) -> bool:
        """Whether dot products and scales are small enough for the BIAS of terms.h.j2."""
        short = self.k_chunk <= 64 and self.weight.scale not in ("f32", "bf16")
        return self.integers and short and self.target.isa != "generic"  # It takes a fused product.
