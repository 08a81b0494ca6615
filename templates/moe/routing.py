"""Routers, and the sorts whose results engines see."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.symbolic import ceil_div, round_up

_SORTERS = 64  # GPU blocks in a sort.


def _select(call: Call, target: Target) -> Iterator[Launch]:
    weights, ids = (call[name] or call[f"{name}_out"] for name in ("weights", "ids"))
    experts, k = call["logits"].shape[-1], ids.shape[-1]
    scoring, groups = call.args.get("scoring", "softmax"), call["groups"] or 1
    yield Launch(
        "moe/select.cc.j2",
        units=ids.rows,
        args={name: call[name] for name in ("logits", "bias", "scale", "places")}
        | {"weights": weights, "ids": ids},
        writes=("weights", "ids", "places"),
        constants={
            "experts": experts,
            "k": k,
            "scoring": scoring,
            # They rank as the probabilities do, and never underflow.
            "by_logits": scoring == "softmax" and not call["bias"] and call["group_k"] != 2,
            "groups": groups,
            "top_groups": call["top_groups"] or groups,
            "group_k": call["group_k"],
            "renormalize": call["renormalize"],
        },
        work=4 * experts * k,
        scratch=4 * (2 * round_up(experts, 8) + k + groups),
    )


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
    yield Launch("moe/unalign.cc.j2", 1, call.args, call.writes, faults=faults, team=1024)


def _widen_ranges(call: Call, target: Target) -> Iterator[Launch]:
    (rows, k), experts = call["x"].shape, call["starts"].shape[0]
    yield Launch(
        "moe/widen_fp4.cc.j2",
        units=rows,
        args=call.args,
        writes=call.writes,
        constants={"experts": experts, "k": k},
        faults={"BAD_ROW": bad_index(call.op, "scale_starts", "rows of scales")},
        work=k,
        team=team_for(k),
    )


KERNELS = (
    *(Kernel(op, "rows", "tuned", _select) for op in ("topk_softmax", "select_experts", "_route")),
    Kernel("_align_blocks", "sort", "tuned", partial(_stable_sort, "moe/align.cc.j2")),
    Kernel("_expert_problems", "sort", "tuned", partial(_stable_sort, "moe/problems.cc.j2")),
    Kernel("_ids_of_blocks", "sort", "tuned", _ids_of_blocks),
    Kernel("_widen_ranges", "rows", "tuned", _widen_ranges),
)
