"""From logits to tokens and their log-probabilities."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index
from kernmill.templates.symbolic import ceil_div

_MOST_GROUPS = 8192  # Their maxima fit every GPU's shared memory.


def _by_rows(template: str, call: Call, target: Target, ids: str | None = None) -> Launch:
    vocabulary = call["logits"].shape[-1]
    least = 8 * target.lanes if target.device == "cpu" else 32
    group = least * -(-vocabulary // (least * _MOST_GROUPS))
    groups = -(-vocabulary // group)
    return Launch(
        f"sampling/{template}.cc.j2",
        units=call["logits"].rows,
        args=call.args,
        writes=("out",),
        constants={"vocabulary": vocabulary, "group": group},
        faults={"BAD_ID": bad_index(call.op, ids, "columns of logits")} if ids else {},
        work=vocabulary,
        team=min(1024, -(-groups // 32) * 32),
        scratch=4 * groups,
    )


def _sample(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("sample", call, target)


def _verify_drafts(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("sample", call, target, "drafts")
    yield Launch(
        "sampling/truncate.cc.j2",
        units=ceil_div(call["out"].shape[0], 1 if target.device == "cpu" else 32),
        args={name: call[name] for name in ("drafts", "out")},
        writes=("out",),
        work=8,
    )


def _log_probs(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("log_probs", call, target, "ids")


KERNELS = (
    Kernel("sample", "rows", "tuned", _sample),
    Kernel("verify_drafts", "rows", "tuned", _verify_drafts),
    Kernel("log_probs", "rows", "tuned", _log_probs),
)
