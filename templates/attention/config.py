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
    # Which of the optional tensors the call has.
    block_table: bool = True
    table_rows: bool = False
    query_counts: bool = False
    first_key: bool = False
    k_new: bool = False
    sinks: bool = False
    lse: bool = False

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
    def row_operands(self) -> list[RowOperand]:
        return [operand for hook in self.hooks for operand in hook.operands]

    def parts(self, name: str) -> list[str]:
        """One field of all the hooks that have it."""
        return [part for hook in self.hooks if (part := getattr(hook, name))]


@dataclass(frozen=True)
class Schedule:
    """How a kernel wants the work cut into units: see scheduler/work.h.j2."""

    block_m: int
    wanted_units: Size  # Keys are split until there are about this many.
    most_splits: Size = MOST_SPLITS
    shortest_split: int = 256
    heads_together: int = 1  # KV heads in a unit.
    gathered_rows: int = 0  # In a mixed batch, a unit of so few rows may take all KV heads.
    balanced: bool = False  # Decode on a GPU: see scheduler/balance.h.j2.
    persistent: bool = False  # At most `wanted_units` GPU blocks stay, and claim unit after unit.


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
