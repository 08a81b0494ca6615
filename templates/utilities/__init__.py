"""The Hadamard transform, and the ops on logits."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.symbolic import ceil_div

_TILE = 4096  # Elements of a unit, unless a row is longer.
_STAGED_BYTES = 64 << 10  # The longest row that a gather first copies to shared memory.
_BINS = 2048


def _passes(pieces: int) -> tuple[tuple[int, int], ...]:
    """The stride and radix of each pass. The first and last, which touch memory, stride far."""
    bits, found = pieces.bit_length() - 1, []
    for left in range(max(1, ceil_div(bits, 3)), 0, -1):
        taken = ceil_div(bits, left)
        bits -= taken
        found.append((1 << bits, 1 << taken))
    return (*found[:-2], found[-1], found[-2]) if len(found) > 2 else tuple(found)


def _hadamard_transform(call: Call, target: Target) -> Iterator[Launch]:
    n, piece = call["x"].shape[-1], target.lanes or 8
    pieces, rows = ceil_div(n, piece), max(1, _TILE // max(n, piece))
    passes = _passes(pieces)
    yield Launch(
        "utilities/hadamard.cc.j2",
        units=ceil_div(call["x"].rows, rows),
        args={**call.args, "rows": call["x"].rows},
        writes=("out",),
        constants={"n": n, "rows": rows, "passes": passes},
        work=4 * rows * n,
        team=min(512, rows * pieces // max(radix for _, radix in passes)),
        scratch=4 * piece * rows * pieces * 9 // 8 if len(passes) > 1 else 0,
    )


def _select_columns(call: Call, target: Target) -> Iterator[Launch]:
    columns, chosen = call["x"].shape[-1], call["out"].shape[-1]
    size = columns * DTYPES[call["x"].dtype].size
    staged = target.device != "cpu" and size <= _STAGED_BYTES
    yield Launch(
        "utilities/select_columns.cc.j2",
        units=call["x"].rows,
        args={**call.args, "rows": call["x"].rows},
        writes=("out",),
        constants={"columns": columns, "chosen": chosen},
        faults={"BAD_COLUMN": bad_index(call.op, "order", "-1 or a column of x")},
        work=chosen,
        team=team_for(ceil_div(chosen, 2)),
        scratch=size if staged else 0,
    )


def _penalize(call: Call, target: Target) -> Iterator[Launch]:
    seqs, vocabulary = call["logits"].shape
    yield Launch(
        "utilities/penalize.cc.j2",
        units=seqs * ceil_div(vocabulary, _TILE),
        args=call.args,
        writes=("logits",),
        constants={"vocabulary": vocabulary, "tile": _TILE},
        work=_TILE,
        team=128,
    )


def _top_k_indices(call: Call, target: Target) -> Iterator[Launch]:
    team = 512
    room = 12 * team  # Of a GPU's shortlist.
    yield Launch(
        "utilities/top_k.cc.j2",
        units=call["logits"].rows,
        args=call.args,
        writes=("indices",),
        constants={"k": call["indices"].shape[1], "bins": _BINS, "room": room},
        faults={"BAD_RANGE": bad_index(call.op, "starts and ends", "columns of logits")},
        team=team,
        scratch=0 if target.device == "cpu" else 8 * (room + team) + 4 * (_BINS + 4),
    )


def _select_rows(call: Call, target: Target) -> Iterator[Launch]:
    width = call["x"].shape[1]
    yield Launch(
        "utilities/select_rows.cc.j2",
        units=call["out"].rows,
        args={name: call[name] for name in ("x", "order", "out")},
        writes=("out",),
        constants={"width": width},
        faults={"BAD_ROW": bad_index(call.op, "order", "-1 or a row of x")},
        work=max(width, 16),
        team=team_for(2 * width),
    )


KERNELS = (
    Kernel("_select_rows", "rows", "tuned", _select_rows),
    Kernel("hadamard_transform", "rows", "tuned", _hadamard_transform),
    Kernel("_select_columns", "rows", "tuned", _select_columns),
    Kernel("_penalize", "rows", "tuned", _penalize),
    Kernel("_top_k_indices", "rows", "tuned", _top_k_indices),
)
