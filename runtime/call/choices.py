"""The kernels that have served this process's calls."""

from collections.abc import Sequence

from kernmill.runtime.artifact.manifest import Choice
from kernmill.runtime.call import status

_used: dict[Choice, None] = {}


def warn_of_slow(choices: Sequence[Choice]) -> None:
    for choice in choices:
        if choice.slow:
            reasons = "; ".join(f"{name} {reason}" for name, reason in choice.passed_over)
            status.slow_path(f"{choice.call} runs on {choice.tier} code: {reasons}")


def note_used(choices: Sequence[Choice]) -> None:
    _used.update(dict.fromkeys(choices))


def kernels_used() -> tuple[Choice, ...]:
    """The kernel behind each kind of call that this process has made, in the order of first use.

    Each has the `call` with its types, the `kernel` and its `tier`, whether that is `slow`, and as
    `passed_over` the better kernels, with what each one needs.
    """
    return tuple(_used)
