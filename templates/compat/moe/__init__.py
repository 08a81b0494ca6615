"""Makes and reads the engines' own lists of each expert's rows."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index
from kernmill.templates.symbolic import ceil_div

_SORTERS = 64  # GPU blocks in a sort.


def _stable_sort(template: str, call: Call, target: Target) -> Iterator[Launch]:
    experts = call["experts"] or call["first_sizes"].shape[0]
    own = experts if target.device == "cpu" else ceil_div(experts, _SORTERS)
    yield Launch(
        template,
        units=ceil_div(experts, own),
        args={name: value for name, value in call.args.items() if name != "experts"},
        writes=call.writes,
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
    yield Launch("compat/moe/unalign.cc.j2", 1, call.args, call.writes, faults=faults, team=1024)


KERNELS = (
    Kernel("_align_blocks", "sort", "tuned", partial(_stable_sort, "compat/moe/align.cc.j2")),
    Kernel("_expert_problems", "sort", "tuned", partial(_stable_sort, "compat/moe/problems.cc.j2")),
    Kernel("_ids_of_blocks", "sort", "tuned", _ids_of_blocks),
)
