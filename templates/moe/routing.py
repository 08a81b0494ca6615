"""Routers, which are one template."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.symbolic import round_up


def _select(call: Call, target: Target) -> Iterator[Launch]:
    weights, ids = (call[name] or call[f"{name}_out"] for name in ("weights", "ids"))
    experts, k = call["logits"].shape[-1], ids.shape[-1]
    scoring, groups = call.args.get("scoring", "softmax"), call["groups"] or 1
    # Otherwise logits rank as the scores do, but neither saturate nor underflow.
    by_scores = call["bias"] or call["group_k"] == 2 or (call.op, scoring) == ("_route", "sigmoid")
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
            "by_logits": not by_scores,
            "groups": groups,
            "top_groups": call["top_groups"] or groups,
            "group_k": call["group_k"],
            "renormalize": call["renormalize"],
        },
        work=4 * experts * k,
        scratch=4 * (2 * round_up(experts, 8) + k + groups),
    )


KERNELS = tuple(
    Kernel(op, "rows", "tuned", _select) for op in ("topk_softmax", "select_experts", "_route")
)
