"""What the launches over sequences share: see sequence.h.j2 and chores.h.j2."""

import math
from typing import Any

from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import Size, ceil_div, least

_BATCHED = ("x", "u", "delta", "B", "C", "z", "q", "k", "v", "g", "beta", "out")
_CLEARED_TOKENS, _MOST_CLEARERS = 16, 32


def count(call: Call, batch: Size, tokens: Size) -> Size:
    """Of the sequences, or 0 if there are no tokens."""
    seqs = call["query_start"].shape[0] - 1 if call["query_start"] else batch
    return seqs * least(tokens, 1)


def drafts(call: Call) -> int:
    """The slots that each sequence has."""
    return math.prod(call["slots"].shape[1:]) if call["slots"] else 1


def _chores(call: Call, tokens: Size, own_units: Size) -> dict[str, Any]:
    """The arguments of the units that follow the kernel's own."""
    starts, slots = call["query_start"], call["slots"] or call["slot_table"]
    if not (starts or slots):
        return {}
    return {
        "own_units": own_units,
        "seqs": starts.shape[0] - 1 if starts else slots.shape[0],
        "owners": slots and temporary("i32", call["states"].shape[0]),
        "clearers": starts and call["out"] and _clearers(tokens),
    }


def _clearers(tokens: Size) -> Size:
    return least(ceil_div(tokens, _CLEARED_TOKENS), _MOST_CLEARERS)


def launch(
    template: str, call: Call, tokens: Size, units: Size, constants: dict[str, Any], **fields: Any
) -> Launch:
    args: dict[str, Any] = call.operands()
    if call["query_start"]:  # One row needs no stride.
        args |= {n: args[n].drop_axes(0, 1).insert_axes(0, [1]) for n in _BATCHED if n in args}
    if chores := _chores(call, tokens, units):
        units += least(tokens, 1) + (chores["clearers"] or 0)
    tokens_last = "u" in args
    out_row = args["out"].shape[2:] if "out" in args and not tokens_last else None
    return Launch(
        template,
        units,
        args | chores | {"tokens": tokens, "block_size": call["block_size"]},
        writes=(*call.writes, "owners"),
        constants=constants
        | {"tokens_last": tokens_last, "out_row": out_row, "drafts": drafts(call)},
        faults={
            "BAD_START": bad_index(call.op, "query_start", "rising positions among the tokens"),
            "BAD_SLOT": bad_index(call.op, "slots", "-1 or an index of states"),
            "BAD_COLUMN": bad_index(call.op, "columns", "-1 or a column of slot_table"),
            "BAD_ACCEPTED": bad_index(call.op, "accepted", "a count from 1 to slots' width"),
            "SHARED_SLOT": f"{call.op}: slots: expected each sequence to have its own,"
            " or -1 for padding, got one that two sequences share",
        },
        **fields,
    )
