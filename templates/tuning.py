"""Choices, such as tile sizes, that a rule makes unless `kernmill tune` has measured a better."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kernmill.errors import _unknown
from kernmill.runtime.call import status

T = TypeVar("T")


class Knob(NamedTuple):
    """A choice that a kernel made, and the size of call at which to measure it."""

    labels: tuple[str, ...]  # The rule's is the first.
    tokens: int
    length: int  # For attention: the keys of each sequence.


@dataclass
class _Scope:
    chosen: Mapping[str, str]
    asked: dict[str, Knob] = field(default_factory=dict)


_SCOPE: ContextVar[_Scope | None] = ContextVar("tuning", default=None)


@contextmanager
def using(chosen: Mapping[str, str]) -> Iterator[dict[str, Knob]]:
    """Build with these labels for these problems. Gives the knobs that the build comes upon."""
    token = _SCOPE.set(scope := _Scope(chosen))
    try:
        yield scope.asked
    finally:
        _SCOPE.reset(token)


def choose(
    problem: str,
    rule: T,
    others: Iterable[T],
    *,
    tokens: int,
    length: int = 0,
    unlikely: Iterable[T] = (),
) -> T:
    """`rule`, or the one of `others` that was measured to be faster. Each must give right results.

    Users' tuning files hold `problem` and the label of a number or a named tuple, so once released,
    neither is reworded. A file may also name one of the `unlikely`, which are not measured.
    """
    if (scope := _SCOPE.get()) is None:
        return rule
    candidates = {_label(value): value for value in (rule, *others)}
    scope.asked[problem] = Knob(tuple(candidates), tokens, length)
    known = {_label(value): value for value in unlikely} | candidates
    label = scope.chosen.get(problem, _label(rule))
    if label not in known:
        status.slow_path(f"the tuning of {problem}: {_unknown('choice', label, candidates)}")
    return known.get(label, rule)


def pass_over(problem: str) -> None:
    """Say so if a file has a choice for a problem that is no longer posed."""
    if (scope := _SCOPE.get()) and problem in scope.chosen:
        status.slow_path(f"the tuning of {problem}: its kernel is gone, so delete that entry")


def _label(value: object) -> str:
    if fields := getattr(value, "_fields", None):
        return " ".join(f"{name}={getattr(value, name)}" for name in fields)
    return str(value)
