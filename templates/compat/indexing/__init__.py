"""Gathers of rows and of columns, in which an index of -1 gives zeros."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch, bad_index, sole_kernels, team_for
from kernmill.templates.symbolic import ceil_div

_STAGED_BYTES = 64 << 10  # The longest row that a gather first copies to shared memory.


def _select_rows(call: Call, target: Target) -> Iterator[Launch]:
    rows, width = call["out"].shape
    yield call.launch(
        "compat/indexing/select_rows.cc.j2",
        rows,
        constants={"width": width},
        faults={"BAD_ROW": bad_index(call.op, "order", "-1 or a row of x")},
        work=max(width, 16),
        team=team_for(2 * width),
    )


def _select_columns(call: Call, target: Target) -> Iterator[Launch]:
    columns, chosen = call["x"].shape[-1], call["out"].shape[-1]
    size = columns * DTYPES[call["x"].dtype].size
    yield call.launch(
        "compat/indexing/select_columns.cc.j2",
        call["x"].rows,
        args={"rows": call["x"].rows},
        constants={"columns": columns, "chosen": chosen},
        faults={"BAD_COLUMN": bad_index(call.op, "order", "-1 or a column of x")},
        work=chosen,
        team=team_for(ceil_div(chosen, 2)),
        scratch=0 if target.is_cpu or size > _STAGED_BYTES else size,
    )


KERNELS = sole_kernels("rows", _select_rows, _select_columns)
