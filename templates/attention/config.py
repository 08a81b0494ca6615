"""What an attention template reads: `problem`, which describes the call, and its `config`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kernmill.runtime.dtypes import DTYPES
from kernmill.templates.attention.variants.base import Hook, RowOperand
from kernmill.templates.symbolic import Size

MOST_SPLITS = 128


@dataclass(frozen=True)
class Problem:
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    block_size: int
    mixed: bool  # Sequences may have many queries.
    cache_dtype: str
    layout: str = "rows"  # Or "split", or "latent", in which a value is the start of its key.
    dtype: str = "bf16"
    hooks: tuple[Hook, ...] = ()
    top_left: bool = False
    act_quant: bool = False  # q is rounded to fp8.
    cascade: str = ""  # Which of its two passes this is: "prefix" or "rest". See launches.py.
    # Which of the optional arguments the call has.
    block_table: bool = True
    table_rows: bool = False
    query_counts: bool = False
    first_key: bool = False
    k_new: bool = False
    sinks: bool = False
    lse: bool = False
    shared_prefix: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}/{self.value_size}"
        layout = "" if self.layout == "rows" else f", {self.layout}"
        return f"{heads}, {self.cache_dtype} blocks of {self.block_size}{layout}"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_wide(self) -> bool:
        return max(self.head_size, self.value_size) > 256

    @property
    def cached_bytes(self) -> int:
        return DTYPES[self.cache_dtype].size

    @property
    def operand(self) -> str:
        """What a GPU multiplies. An fp8 cache widens to f16 in one instruction, whatever q is."""
        return "f16" if self.cached_bytes == 1 else self.dtype

    @property
    def row_operands(self) -> list[RowOperand]:
        return [operand for hook in self.hooks for operand in hook.operands]

    @property
    def can_cascade(self) -> bool:
        """Whether all queries that see a shared prefix see all of it alike, wherever they are."""
        scores = " ".join([*self.parts("scale"), *self.parts("score_mod")])
        by_row = self.row_operands or self.parts("kv_begin") or self.parts("mask_mod")
        return self.shared_prefix and not by_row and "q_index" not in scores

    @property
    def is_surveyed(self) -> bool:
        """Whether a launch first finds the tiles that masks hide or show whole."""
        return any(hook.mask_mod and not hook.by_page for hook in self.hooks)

    @property
    def masks_by_head(self) -> bool:
        return any(hook.mask_mod and hook.by_head for hook in self.hooks)

    def parts(self, name: str) -> list[str]:
        """One field of all the hooks that have it."""
        return [part for hook in self.hooks if (part := getattr(hook, name))]


@dataclass(frozen=True)
class Schedule:
    """How a kernel wants the work cut into units: see scheduler/work.h.j2."""

    block_m: int
    wanted_units: Size  # Keys are split to give about so many. On a GPU, those that run at once.
    most_splits: Size = MOST_SPLITS
    shortest_split: int = 256
    heads_together: int = 1  # KV heads in a unit.
    gathered_rows: int = 0  # In a mixed batch, a unit of so few rows may take all KV heads.
    persistent: bool = False  # A GPU's blocks stay, and claim unit after unit.
    merge_threads: int = 0  # Of a GPU's block, that can merge partials without a launch.
    merge_loads: int = 8  # Of eight floats, that each of those has under way.

    @property
    def merge_cells(self) -> int:
        """Those threads read so many eights of floats in about the time that a launch takes."""
        return 5 * self.merge_threads * self.merge_loads

    @property
    def most_waves(self) -> int:
        """That a GPU's split tiles may fill. Where each unit is a block, spare ones cost time."""
        return 4 if self.persistent else 2


@dataclass(frozen=True, kw_only=True)
class Config:
    """That of the portable kernel. Each of the others adds its own fields."""

    template: ClassVar[str] = "attention/plain.cc.j2"
    schedule: Schedule
    team: int = 32
    scratch: int = 0

    @property
    def entry(self) -> dict[str, Any]:
        """The constants that a kernel's entry point and primitives read."""
        return {"uneven": True}

    def survey_sets(self, problem: Problem) -> int:
        """Of the heads, whose masks are surveyed apart. A unit's heads are all in one."""
        is_apart = problem.masks_by_head and not self.schedule.gathered_rows
        return problem.kv_heads // self.schedule.heads_together if is_apart else 1
