"""The typed configs that the GEMM templates read. Each docstring names the template variable."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from kernmill.templates.operands import Real, View
from kernmill.templates.rows.config import Stages


@dataclass(frozen=True)
class Operand:
    """A tensor that a hook reads as `by.name`, such as `column.bias`.

    Its shape is [experts, N] by column, [..., 1] by row, and [..., N] by element.
    """

    name: str
    by: Literal["row", "column", "element"]
    view: View | Real = field(compare=False)  # A number counts as by row.
    # Whose rows its leading axes count. These differ only in a grouped GEMM: see `Tile`.
    rows: Literal["result", "choice", "x", "source"] = "result"
    type: Literal["float", "i32"] = "float"  # By row, the type in which the body gets it.


@dataclass(frozen=True)
class Hook:
    """What the epilogue does to an accumulator, as C++ statements that update `acc`.

    `acc` is an `F`, which is a float on a GPU and a vector of columns on a CPU. It starts as `dot`,
    the accumulator in its own type.
    """

    body: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    generated: bool = False  # From PyTorch, so it calls the functions of common/elementwise.h.j2.

    def __add__(self, later: Self) -> "Hook":
        generated = self.generated or later.generated
        return Hook(self.body + later.body, self.operands + later.operands, generated)

    def by(self, axis: str) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.by == axis)

    @property
    def args(self) -> dict[str, View | Real]:
        return {operand.name: operand.view for operand in self.operands}


NO_HOOK = Hook()


@dataclass(frozen=True)
class Gating:
    """Joins the results of each gate and its up projection, which one weight holds, into one.

    Both are first rounded to the result's dtype. The hook's `acc` starts as the gated activation,
    or without one, as the gate, and it may also read `up`. Its operands have the result's columns.
    """

    stages: Stages  # Where the gates are, and perhaps an activation,
    constants: Mapping[str, Real] = field(default_factory=dict, compare=False)  # with its numbers.
    hook: Hook = NO_HOOK

    @property
    def args(self) -> dict[str, View | Real]:
        return {**self.constants, **self.hook.args}


@dataclass(frozen=True)
class GemmConfig:
    """`gemm`: the problem, as the scheduler and the epilogue of every backend see it."""

    n: int
    k: int
    packed: bool  # The weight is quantized.
    hook: Hook
    gating: Gating | None
    halves: int  # See `Problem`.
    grouped: bool  # Each tile of rows has its own expert.
    fanout: int  # See `Groups`.
    gathered: bool  # The kernel's x is a copy, with its rows in the order of the tiles.
    scatters: bool  # Results go back from the sorted rows to a row for each choice.
    routing: tuple[int, int] | None = None  # The experts and choices, if no sort has made tiles.


@dataclass(frozen=True)
class QuantizerConfig:
    """`quantizer`: how a row of x becomes int8 or fp8."""

    mode: str
    group: int  # The columns that share a scale.
    power_of_two: bool  # Scales that it finds are rounded up to one.
    given_scales: bool
    given_zeros: bool


@dataclass(frozen=True)
class GatherConfig:
    """`config` of prologue/gather.cc.j2."""

    k: int
    padded: int
    fanout: int
    scales: Literal["row", "block"] | None  # Those that it writes. Otherwise it applies them.


@dataclass(frozen=True)
class ArrangeConfig:
    """`config` of prologue/arrange.cc.j2."""

    k: int
    permutes: bool
    rounds: str | None  # To this block format,
    block: int
    as_codes: bool  # and stores its codes, not their values.
    static_scale: bool  # The weight has one for x.
    copied: tuple[
        str, ...
    ]  # "scale" and "zero": what each row gets from its expert, or its blocks.
    shares: int  # With experts, the units that share out a tile's rows.
    fanout: int


class Array(NamedTuple):
    """One of a weight's, as a panel needs it for a block."""

    name: str
    bytes: int
    columns: int  # That an entry stands for.
    in_block: int  # The most entries of a row.
    is_paired: bool  # An entry has four bits for each of two groups.


@dataclass(frozen=True)
class MmaOperands:
    """`operands`: how a GPU's matrix instructions take x and the weight."""

    half: str  # The 16-bit type in which floats are multiplied.
    bits: int  # Of the weight's codes, or 0 for a tensor.
    narrow: str | None  # `act_quant`, if the codes of both are multiplied as they lie.
    per_block: tuple[Array, ...] = ()
    per_group: tuple[Array, ...] = ()
    sparse: bool = False
    block_scaled: bool = False  # Bytes whose accumulators are scaled after every 128 columns of K.
    quantizes: bool = False  # The kernel makes x's bytes itself, in its registers.

    @property
    def acc(self) -> str:
        return "i32" if self.narrow == "int8" else "f32"

    @property
    def decoded(self) -> bool:
        """Whether the weight becomes 16-bit numbers in registers."""
        return self.bits > 0 and not self.narrow

    @property
    def fp4(self) -> bool:
        return self.narrow in ("nvfp4", "mxfp4")


@dataclass(frozen=True)
class Schedule:
    """`schedule`: how a GPU's blocks share out the tiles."""

    raster_group: int  # Tiles of rows that run side by side, and so share the weight in L2.
    cluster: int = 1  # Blocks that take the same rows, and adjacent columns.
    persistent: bool = False  # A block takes tile after tile.
    stream_k: bool = False  # Blocks may share a tile's K.


@dataclass(frozen=True)
class GemvConfig:
    """`config` of mma/gemv.cc.j2."""

    block_m: int
    panels: int  # Of 16 columns, for each warp.
    depth: int  # K blocks that a warp has on their way.
    across: int  # Warps that have different columns,
    k_splits: int  # and that share out K.
    narrow: bool = False  # The codes are so narrow that instructions, not memory, are the limit.
    prefetches: bool = False

    @property
    def block_n(self) -> int:
        return 16 * self.panels * self.across

    @property
    def warps(self) -> int:
        return self.across * self.k_splits

    @property
    def smem(self) -> int:
        return 4 * self.k_splits * self.block_m * (self.block_n + 4)


@dataclass(frozen=True)
class MmaConfig:
    """`config` of mma/gemm.cc.j2."""

    warps: int
    panels: int  # Of 16 columns, for each warp.
    stages: int
    stored_rows: int  # That pass through shared memory at a time, on their way out.
    padding: int  # The most 16-bit columns by which the rows of a stage are padded.
    block_m: int = 64

    @property
    def block_n(self) -> int:
        return 16 * self.panels * self.warps


@dataclass(frozen=True)
class WgmmaConfig:
    """`config` of sm90/wgmma.cc.j2."""

    heights: tuple[
        int, ...
    ]  # Each has a mainloop, and a tile takes the lowest that holds its rows.
    consumers: int  # Warpgroups,
    mma_tiles: int  # each with so many times 64 columns.
    stages: int
    stored_rows: int  # That pass through shared memory at a time, on their way out.
    descriptors: tuple[str, ...]  # What TMA reads.
    producer_registers: int
    gather_warps: int  # That fetch x's rows one by one, in place of TMA.
    has_copy_of_x: bool  # `Args.gathered`, whenever TMA cannot take x's strides.

    @property
    def block_m(self) -> int:
        return self.heights[-1]

    @property
    def consumer_registers(self) -> int:
        """What the producer's warpgroup leaves of those that the block was launched with."""
        groups = self.consumers + 1
        return (
            (512 // groups // 8 * 8 * groups - self.producer_registers) // self.consumers // 8 * 8
        )
