"""Ops on logits: penalties and top-k."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch, bad_index, sole_kernels
from kernmill.templates.symbolic import ceil_div

_TILE = 4096  # Elements of a unit.
_BINS = 2048


def _penalize(call: Call, target: Target) -> Iterator[Launch]:
    seqs, vocabulary = call["logits"].shape
    units, sizes = seqs * ceil_div(vocabulary, _TILE), {"vocabulary": vocabulary, "tile": _TILE}
    yield call.launch(
        "compat/sampling/penalize.cc.j2", units, constants=sizes, work=_TILE, team=128
    )


def _top_k_indices(call: Call, target: Target) -> Iterator[Launch]:
    team = 512
    room = 12 * team  # Of a GPU's shortlist.
    yield call.launch(
        "compat/sampling/top_k.cc.j2",
        call["logits"].rows,
        constants={"k": call["indices"].shape[1], "bins": _BINS, "room": room},
        faults={"BAD_RANGE": bad_index(call.op, "starts and ends", "columns of logits")},
        team=team,
        scratch=0 if target.is_cpu else 8 * (room + team) + 4 * (_BINS + 4),
    )


KERNELS = sole_kernels("rows", _penalize, _top_k_indices)
