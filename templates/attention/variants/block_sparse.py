"""The block-sparse attention of Phi-3-small, as vLLM's x-split decode takes it."""

from functools import partial
from typing import Any

from kernmill.errors import ArgumentError
from kernmill.templates.attention.variants.base import Hook, RowOperand, Variant, argument

_constant = partial(argument, "int", default=0, ops=("_split_attention",))


class BlockSparse(Variant):
    """A head sees only some blocks of `sparse_block` keys: the last `sparse_local`, and one in each
    stride. Which one moves by `sparse_step` from head to head, or if that is negative, from KV head
    to KV head. `rank` such sets of heads come before these. A page is in its first key's block.
    """

    sparse_stride: int = _constant()
    sparse_block: int = _constant()
    sparse_local: int = _constant()
    sparse_step: int = _constant()
    rank: int = _constant()

    def __bool__(self) -> bool:
        return self.sparse_stride > 1

    def check(self) -> None:
        if self.sparse_block < 1 or self.rank < 0:
            raise ArgumentError(
                "expected a sparse block of 1 or more keys, and a rank of 0 or more"
            )

    def mask_mod(self, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        heads, page = self.sizes["heads"], self.sizes["block_size"]
        together = heads // self.sizes["kv_heads"] if self.sparse_step < 0 else 1
        number = (self.rank * heads + head) // together
        block = kv_index // page * page // self.sparse_block
        is_strided = (block + number * abs(self.sparse_step) + 1) % self.sparse_stride == 0
        return is_strided | (q_index // self.sparse_block - block < self.sparse_local)

    def hook(self) -> Hook:
        stride, size = self.sparse_stride, self.sparse_block
        number = f"({self.rank}ll * HEADS + head) / {'GROUP' if self.sparse_step < 0 else 1}"
        phase = f"({number} * {abs(self.sparse_step) % stride} + 1) % {stride}"
        block = f"kv_index / BLOCK_SIZE * BLOCK_SIZE / {size}"
        is_local = f"q_index / {size} - {block} < {self.sparse_local}"
        mask = f"({block} + phase) % {stride} == 0 || {is_local}"
        return Hook((RowOperand("int", "phase", phase),), mask_mod=mask, by_page=True)
