"""The lists that vLLM's sparse attention takes."""

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out
from kernmill.errors import ArgumentError


def convert_vertical_slash_indexes_mergehead(
    block_count: Out,
    block_offset: Out,
    column_count: Out,
    column_index: Out,
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    vertical_indexes: Tensor,
    slash_indexes: Tensor,
    vertical_indices_count: Tensor | None,
    slash_indices_count: Tensor | None,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool,
) -> None:
    """A row with more blocks than `block_offset` has room for is an error."""
    if block_size_M < 1 or block_count.shape[2:] != (-(-context_size // block_size_M),):
        raise ArgumentError(
            f"block_count: expected a row for each {block_size_M} of {context_size} queries,"
            f" got {list(block_count.shape)}"
        )
    ops._vertical_slash(
        *(block_count, block_offset, column_count, column_index, q_seqlens, kv_seqlens),
        *(vertical_indexes, slash_indexes, vertical_indices_count, slash_indices_count),
        height=block_size_M,
        width=block_size_N,
        causal=causal,
    )


def convert_vertical_slash_indexes(
    block_count: Out,
    block_offset: Out,
    column_count: Out,
    column_index: Out,
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    vertical_indexes: Tensor,
    slash_indexes: Tensor,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool,
) -> None:
    """A row with more blocks than `block_offset` has room for is an error."""
    convert_vertical_slash_indexes_mergehead(
        *(block_count, block_offset, column_count, column_index, q_seqlens, kv_seqlens),
        *(vertical_indexes, slash_indexes, None, None),
        *(context_size, block_size_M, block_size_N, causal),
    )
