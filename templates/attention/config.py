"""What an attention template is told of a call, and how it wants the work cut up."""

from typing import Any, NamedTuple

from kernmill.templates.symbolic import Size

MOST_SPLITS = 128


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    block_size: int
    mixed: bool  # Sequences may have many queries.
    cache_dtype: str
    layout: str = "rows"  # Or "split", or "latent", in which a value is the start of its key.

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


class Config(NamedTuple):
    """See scheduler/work.h.j2."""

    template: str
    block_m: int
    heads_together: int = 1  # KV heads in a unit.
    gathered_rows: int = 0  # In a mixed batch, a unit of so few rows may take all KV heads.
    wanted_units: Size = 64  # Keys are split until there are about this many.
    most_splits: Size = MOST_SPLITS
    shortest_split: int = 256
    balanced: bool = False  # Decode on a GPU: see scheduler/balance.h.j2.
    blocks: Size = 0  # If not 0, at most so many GPU blocks stay, and claim unit after unit.
    team: int = 32
    scratch: int = 0
    constants: tuple[tuple[str, Any], ...] = ()
