"""What the launches over sequences share: see sequence.h.j2."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.symbolic import Size, least

_Launches = Callable[[Call, Target], Iterable[Launch]]
_BATCHED = ("x", "u", "delta", "B", "C", "z", "q", "k", "v", "g", "beta", "out")


def count(call: Call, batch: Size, tokens: Size) -> Size:
    """Of the sequences, or 0 if there are no tokens."""
    seqs = call["query_start"].shape[0] - 1 if call["query_start"] else batch
    return seqs * least(tokens, 1)


def cleared(launches: _Launches) -> _Launches:
    """The launches, after one that gives zeros to the tokens of no sequence."""

    def both(call: Call, target: Target) -> Iterator[Launch]:
        if call["query_start"] and (out := call["out"]):
            tokens_last = call.op == "selective_scan"
            constants: dict[str, Any] = {"tokens_last": tokens_last}
            if not tokens_last:
                constants |= {"width": out.shape[-1], "rows_each": math.prod(out.shape[2:-1])}
            tokens = out.shape[2 if tokens_last else 1]
            args = {"query_start": call["query_start"], "out": out, "tokens": tokens}
            yield Launch("ssm/clear.cc.j2", out.rows, args, ("out",), constants, work=1)
        yield from launches(call, target)

    return both


def launch(template: str, call: Call, tokens: Size, **fields: Any) -> Launch:
    args: dict[str, Any] = call.operands()
    if call["query_start"]:  # One row needs no stride.
        args |= {n: args[n].drop_axes(0, 1).insert_axes(0, [1]) for n in _BATCHED if n in args}
    return Launch(
        template,
        args=args | {"tokens": tokens, "block_size": call["block_size"]},
        writes=call.writes,
        faults={
            "BAD_START": bad_index(call.op, "query_start", "rising positions among the tokens"),
            "BAD_SLOT": bad_index(call.op, "slots", "-1 or an index of states"),
            "BAD_COLUMN": bad_index(call.op, "columns", "-1 or a column of slot_table"),
        },
        **fields,
    )
