"""What vLLM's CPU runner asks of its C++ extension. Its bookkeeping is in NumPy here.

Arguments are positional, in vLLM's order. For each request of the batch, `rows` is its row in the
runner's tables, and `starts` is where its tokens start.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kernmill import ops

if TYPE_CHECKING:
    Tensor = Any
else:
    from torch import Tensor  # It gives an op its schema, but the function gets an array.

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def _op(*writes: str) -> Callable[[Any], None]:
    """Defines an op by a function of arrays, unless an official wheel has defined it."""

    def define(function: Any) -> None:
        def call(*args: Any) -> torch.Tensor | None:
            result = function(*(x.numpy() if isinstance(x, torch.Tensor) else x for x in args))
            return None if result is None else torch.from_numpy(result)

        if not hasattr(torch.ops._C, name := function.__name__):
            _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=writes))
            _LIBRARY.impl(name, call, "CompositeExplicitAutograd")

    return define


def _tokens(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: its request's row, and its place in that request's query."""
    starts = starts[: len(rows) + 1]
    counts = starts[1:] - starts[:-1]
    return rows.repeat(counts), np.arange(starts[-1]) - starts[:-1].repeat(counts)


@_op()
def init_cpu_memory_env(nodes: list[int]) -> None:
    """No NUMA policy is set."""


@_op("out")
def gather_block_table_cpu(
    table: Tensor, out: Tensor, rows: Tensor, used: Tensor, padded_rows: int
) -> None:
    out[: len(rows)] = table[rows] * (np.arange(table.shape[1]) < used[rows, None])


@_op("slots")
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots[:] = padding
    if enabled:
        owner, _ = _tokens(rows, starts)
        page, offset = np.divmod(positions[: len(owner)], block_size)
        slots[: len(owner)] = table[owner, page].astype(np.int64) * block_size + offset


@_op("input_ids", "upcoming")
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    upcoming: Tensor,
    rows: Tensor,
    starts: Tensor,
    history: Tensor,
    prompt_lens: Tensor,
    done: Tensor,
) -> None:
    for index in np.flatnonzero(done[rows] < prompt_lens[rows]):
        row, (start, stop) = rows[index], starts[index : index + 2]
        rest = history[row, done[row] :]
        input_ids[start:stop] = rest[: stop - start]
        ahead = rest[stop - start : prompt_lens[row] - done[row]][: len(upcoming)]
        upcoming[:, row] = 0
        upcoming[: len(ahead), row] = ahead


@_op()
def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, rows: Tensor, done: Tensor, history: Tensor
) -> Tensor:
    owner, place = _tokens(rows, starts)
    following = np.minimum(done[owner] + place + 1, history.shape[1] - 1)
    return history[owner, following].astype(np.int64)


@_op("positions", "seq_lens")
def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, done: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    owner, place = _tokens(rows, starts)
    positions[: len(owner)] = done[owner] + place
    seq_lens[:] = 0
    seq_lens[: len(rows)] = done[rows] + np.diff(starts[: len(rows) + 1])


@_op("input_ids")
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    latest: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prompt_lens: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    sampled_count: int,
) -> Tensor:
    """Gives each request's last row. kernmill's runner adds the drafts."""
    starts = starts[: len(rows) + 1].astype(np.int64)
    decodes = seq_lens[: len(rows)] - np.diff(starts) >= prompt_lens[rows]
    input_ids[starts[:-1][decodes]] = latest.reshape(-1)[rows[decodes]]
    return starts[1:] - 1


@_op("done", "latest", "counts", "history", "lengths")
def post_update_cpu(
    rows: Tensor,
    done: Tensor,
    latest: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    history: Tensor,
    lengths: Tensor,
) -> None:
    live = rows >= 0
    fed = 0 if starts is None else np.diff(starts[: len(rows) + 1])
    done[rows[live]] += (fed - rejected_counts)[live]
    for column in range(sampled.shape[1]):
        chosen = live & (sampled_counts > column)
        owner, tokens = rows[chosen], sampled[chosen, column]
        history[owner, lengths[owner]] = latest[owner, 0] = tokens
        lengths[owner] += 1
        if counts is not None:
            counts[owner, tokens] += 1


@_op("logits")
def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stop_ids: Tensor,
    any_may_restore: bool,
) -> None:
    for scores, row, position in zip(logits, rows, positions, strict=True):
        if count := allowed_counts[row]:
            scores[~np.isin(np.arange(len(scores)), allowed[row, :count])] = -np.inf
        np.add.at(scores, bias_ids[row, : bias_counts[row]], biases[row, : bias_counts[row]])
        if position + 1 < min_lens[row]:
            stops = stop_ids[row, : stop_counts[row]]
            before, scores[stops] = scores[stops], -np.inf
            if may_restore[row] and scores.max() == -np.inf:
                scores[stops] = before


def _activate(name: str, out: Tensor, x: Tensor) -> None:
    ops.activation(x, name, out=out)


for _name in "gelu_new", "gelu_fast", "gelu_quick":  # Their layers look them up when they are made.
    if not hasattr(torch.ops._C, _name):
        _LIBRARY.define(f"{_name}(Tensor(a!) out, Tensor x) -> ()")
        _LIBRARY.impl(_name, partial(_activate, _name), "CPU")
