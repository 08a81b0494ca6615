"""One case on one target: what was done with it, and no more."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kernmill import targets
from kernmill._conformance import trial
from kernmill._conformance.runner import CannotRun, Mismatch, instructions_in, runner_for
from kernmill._conformance.trial import Trial
from kernmill.errors import Error, SlowPathWarning, UnsupportedError

Status = Literal["ran", "emulated", "built", "unsupported", "failed"]


@dataclass(frozen=True)
class Cell:
    target: str
    op: str
    case: str
    status: Status = "failed"
    by: str | None = None  # What it ran, or was emulated, on.
    reason: str | None = None  # Why it did not.
    kernels: Sequence[str] = ()  # Each with its tier.
    instructions: Sequence[str] = ()  # The matrix and dot instructions in its machine code.
    unchecked: str | None = None  # Why that code was not looked at.


def prove(cell: Cell) -> Cell:
    return _built(cell, _run)


def export(cell: Cell, folder: Path) -> Cell:
    def save(built: Cell, trials: Sequence[Trial]) -> Cell:
        trial.save(trials, folder / cell.target / cell.case)
        return replace(built, reason="exported")

    return _built(cell, save)


def replay(cell: Cell, folder: Path) -> Cell:
    """Takes a cell as `export` gave it."""
    if cell.status != "built":
        return cell
    try:
        return _run(cell, trial.load(folder / cell.target / cell.case))
    except Exception as why:
        return _ended(cell, why)


def _built(cell: Cell, then: Callable[[Cell, Sequence[Trial]], Cell]) -> Cell:
    from kernmill._conformance import cases, groups, prepare

    try:
        target, group = targets.named(cell.target), groups.BY_NAME.get(cell.case)
        trials = (
            [*group.trials(target)] if group else prepare.trials(cases.BY_NAME[cell.case], target)
        )
        entries = (each.artifact.manifest.entries[cell.op] for each in trials)
        kernels = {f"{c.kernel} ({c.tier})" for entry in entries for c in entry.choices}
        cell = replace(cell, status="built", kernels=sorted(kernels))
        cell = _inspected(cell, trials)
        return then(cell, trials)
    except Exception as why:
        return _ended(cell, why)


def _inspected(cell: Cell, trials: Sequence[Trial]) -> Cell:
    artifacts = {each.artifact.digest: each.artifact for each in trials}.values()
    target = targets.named(cell.target)
    try:
        found = {name for each in artifacts for name in instructions_in(each, cell.op, target)}
    except CannotRun as why:
        return replace(cell, unchecked=str(why))
    return replace(cell, instructions=sorted(found))


def _run(cell: Cell, trials: Sequence[Trial]) -> Cell:
    """A cell has run only if all its calls have."""
    runner, refusal = runner_for(targets.named(cell.target)), None
    if isinstance(runner, str):
        return replace(cell, reason=runner)
    for number, each in enumerate(trials, 1):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SlowPathWarning)  # The cell names its tier.
                each.attempt(runner.run)
        except CannotRun as why:
            refusal = str(why)
        except Mismatch as why:
            raise Mismatch(f"call {number} of {len(trials)}, on {runner.by}: {why}") from None
    if refusal:
        return replace(cell, reason=refusal)
    return replace(cell, status=runner.evidence, by=runner.by, reason=None)


def _ended(cell: Cell, why: Exception) -> Cell:
    reason = str(why) if isinstance(why, Error | Mismatch) else f"{type(why).__name__}: {why}"
    status: Status = "unsupported" if isinstance(why, UnsupportedError) else "failed"
    return replace(cell, status=status, reason=reason)
