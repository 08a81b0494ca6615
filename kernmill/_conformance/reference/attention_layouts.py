"""Attention on engines' layouts: a list of keys for each sequence, and a mask over it."""

import numpy as np

from kernmill._conformance.reference.common import Array
from kernmill._conformance.reference.kv_cache import split_places


def _attend_masked(
    q: Array, k: Array, v: Array, bias: Array, scale: float | None = None,
    softcap: float | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The rows and their LSEs. `bias` is [queries, heads, keys], with -inf for hidden ones."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    z = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[2] ** -0.5)
    z = (softcap * np.tanh(z / softcap) if softcap else z) + bias
    lse = np.logaddexp.reduce(z, axis=2, initial=-np.inf)
    return np.einsum("qhk,khd->qhd", np.exp(z - np.nan_to_num(lse)[..., None]), v), lse


def _attention(
    q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array,
    query_start: Array = None, value_size: int | None = None,
    table_rows: Array = None, query_counts: Array = None, k_new: Array = None,
    v_new: Array = None, first_key: Array = None, top_left: bool = False,
    lookahead: int = 0, window: float = np.inf, softcap: float | None = None,
    causal: bool = True, return_lse: bool = False, scale: float | None = None,
    k_scale: float = 1, v_scale: float = 1,
) -> Array | tuple[Array, ...]:  # fmt: skip
    size, block_size = value_size or v_cache.shape[3], k_cache.shape[1]
    out, lse = np.zeros((*q.shape[:2], size)), np.full(q.shape[:2], -np.inf)
    starts = np.arange(len(q) + 1) if query_start is None else query_start
    for seq, count in enumerate(np.diff(starts) if query_counts is None else query_counts):
        rows, first = starts[seq] + np.arange(count), 0 if first_key is None else first_key[seq]
        row = seq if table_rows is None else table_rows[seq]
        if not count or row == -1:
            continue
        keys = np.arange(seq_lens[seq] - first)
        fresh = rows[max(count - len(keys), 0) :] if k_new is not None else []
        pages = (first + keys[: len(keys) - len(fresh)]) // block_size
        if block_table is not None:
            pages = block_table[row, pages]
        positions = np.arange(count) + (0 if top_left else len(keys) - count)
        place = pages[pages >= 0], ((first + keys[: len(pages)]) % block_size)[pages >= 0]
        keys = np.delete(keys, np.flatnonzero(pages < 0))

        def gathered(cache: Array, new: Array, place: Array = place, rows: Array = fresh) -> Array:
            return cache[place] if new is None else np.concatenate([cache[place], new[rows]])

        k = gathered(k_cache, k_new)
        v = k[..., :size] if value_size else gathered(v_cache, v_new)
        ahead = keys - positions[:, None, None]
        bias = np.where((-window < ahead) & ((ahead <= lookahead) | (not causal)), 0, -np.inf)
        out[rows], lse[rows] = _attend_masked(
            q[rows], k * k_scale, v * v_scale, bias, scale=scale, softcap=softcap
        )
    return (out, lse) if return_lse else out


def _split_attention(
    q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array, piece: int,
    scale: float | None = None, alibi_slopes: Array = None, k_scales: Array = 1,
    v_scales: Array = 1, sparse_stride: int = 0, sparse_block: int = 1, sparse_local: int = 0,
    sparse_step: int = 0, rank: int = 0,
) -> Array:  # fmt: skip
    (_, heads, size), (_, kv_heads, page) = q.shape, k_cache.shape
    block_size, out, head = page // size, np.zeros(q.shape), np.arange(heads)[:, None]
    in_keys, in_values = split_places(size, block_size, piece)
    k_cache = k_cache[:, :, in_keys] * np.reshape(k_scales, (-1, 1, 1))
    v_cache = v_cache[:, :, in_values] * np.reshape(v_scales, (-1, 1, 1))
    if sparse_step >= 0:
        offset = (rank * heads + head) * sparse_step + 1
    else:
        offset = (rank * kv_heads + head // (heads // kv_heads)) * -sparse_step + 1
    for seq, length in enumerate(seq_lens):
        keys = np.flatnonzero(block_table[seq, np.arange(length) // block_size] >= 0)
        place = block_table[seq, keys // block_size], slice(None), keys % block_size
        bias = (keys - length + 1) * (0 * head if alibi_slopes is None else alibi_slopes[:, None])
        if sparse_stride > 1:
            block, last = (
                keys // block_size * block_size // sparse_block,
                (length - 1) // sparse_block,
            )
            is_seen = ((block + offset) % sparse_stride == 0) | (block > last - sparse_local)
            bias = np.where(is_seen, bias, -np.inf)
        out[seq] = _attend_masked(q[seq, None], k_cache[place], v_cache[place], bias, scale)[0]
    return out


def _walk(
    verticals: Array, slashes: Array, first: int, queries: int, keys: int, height: int, width: int,
    causal: bool,
) -> tuple[list[int], list[int]]:  # fmt: skip
    """Upstream's four steps, for one block of queries."""
    top = first + height + keys - (queries if causal else 0)
    parked = top if causal else keys
    blocks, columns, verticals = list[int](), list[int](), list(verticals)
    start = next((i for i, slash in enumerate(slashes) if slash < top), len(slashes) - 1)
    slash, *rest = slashes[start:] if len(slashes) else [top + 1]
    low = parked if slash > top else max(top - slash, height) - height
    high = low + (width if slash > top else height)
    while True:
        while verticals and verticals[0] < high:
            columns += [v] if (v := verticals.pop(0)) < low else []
        if rest and (causal or rest[0] >= first):
            end = max(top - rest.pop(0), height)
            if end > high + height:
                blocks += range(low, min(high, keys), width)
                low, high = end - height, end
            elif end > high:
                high += height
            continue
        blocks += range(low, min(high, keys), width)
        if causal or (low, high) == (parked, parked + width):
            return blocks, columns
        low, high = parked, parked + width


def _vertical_slash(
    block_count: Array, block_offset: Array, column_count: Array, column_index: Array,
    q_lens: Array, kv_lens: Array, verticals: Array, slashes: Array, height: int, width: int,
    causal: bool, vertical_counts: Array = None, slash_counts: Array = None,
) -> None:  # fmt: skip
    for seq, head, row in np.ndindex(block_count.shape):
        if row * height < q_lens[seq]:
            own = verticals[seq, head], slashes[seq, head]
            if vertical_counts is not None:
                counts = max(vertical_counts[head], 0), max(slash_counts[head], 0)
                own = own[0][: counts[0]], own[1][: counts[1]]
            blocks, columns = _walk(
                *own, row * height, q_lens[seq], kv_lens[seq], height, width, causal
            )
            block_count[seq, head, row], column_count[seq, head, row] = len(blocks), len(columns)
            block_offset[seq, head, row, : len(blocks)] = blocks
            column_index[seq, head, row, : len(columns)] = columns
