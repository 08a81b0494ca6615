"""The engines' own lists of each expert's rows, and the GEMM over ranges of rows."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm.problem import Backend, Groups, Problem, Stack
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index
from kernmill.templates.moe.grouped_gemm import _tiles
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import ceil_div, least

_SORTERS = 64  # GPU blocks in a sort.


def _stable_sort(template: str, call: Call, target: Target) -> Iterator[Launch]:
    experts = call["experts"] or call["first_sizes"].shape[0]
    own = experts if target.device == "cpu" else ceil_div(experts, _SORTERS)
    yield call.launch(
        template,
        ceil_div(experts, own),
        args={"experts": None},
        constants={
            "experts": experts,
            "k": call["ids"].shape[1],
            "own": own,
            "drops_unknown": call.op == "_align_blocks",
        },
        faults={
            "BAD_ID": bad_index(call.op, "ids", "-1 or the id of an expert"),
            "BAD_MAP": bad_index(call.op, "expert_map", "-1 or the id of an expert"),
            "NO_ROOM": f"{call.op}: expected room for every block in the results, got less",
        },
        team=512,
        scratch=4 * experts,
    )


def _ids_of_blocks(call: Call, target: Target) -> Iterator[Launch]:
    faults = {"BAD_ROW": bad_index(call.op, "sorted_rows", "rows in blocks that have experts")}
    yield call.launch("compat/moe/unalign.cc.j2", 1, faults=faults, team=1024)


def _ranged_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    rows, (count, n, k), scale = call["x"].rows, call["weight"].shape, call["x_scale"]
    stack = Stack((call["weight"],))
    block_m = backend.block_m(rows, stack)
    order, tiles = temporary("i32", rows), _tiles(rows, block_m, count)
    expected = "ranges of rows by the weight's shape that do not overlap"
    yield Launch(
        "compat/moe/ranges.cc.j2",
        units=least(rows, 1),
        args={name: call[name] for name in ("starts", "sizes")}
        | {"order": order, "tiles": tiles, "block_m": block_m},
        writes=("order", "tiles"),
        constants={"experts": count, "n": n, "k": k},
        faults={"BAD_RANGE": bad_index(call.op, "sizes", expected)},
        team=1024,
    )
    groups, mode = Groups(stack, order, tiles, 1, first=True), "fp8" if scale else None
    problem = Problem(call["x"], call["weight"], None, call["y"], mode, groups, x_scale=scale)
    yield from backend.launches(problem, target)


KERNELS = (
    *gemm.kernels("_ranged_linear", _ranged_linear),
    Kernel("_align_blocks", "sort", "tuned", partial(_stable_sort, "compat/moe/align.cc.j2")),
    Kernel("_expert_problems", "sort", "tuned", partial(_stable_sort, "compat/moe/problems.cc.j2")),
    Kernel("_ids_of_blocks", "sort", "tuned", _ids_of_blocks),
)
