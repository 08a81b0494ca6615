"""How a target's artifacts are run and inspected on this machine."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import Any, Literal, NamedTuple

from kernmill._conformance import checks, runners
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import Target

# Takes an entry's values in order, on the host, and writes to them in place. Gives its results.
Run = Callable[[Artifact, str, Sequence[Any]], Any]


class Runner(NamedTuple):
    evidence: Literal["ran", "emulated"]
    by: str  # The hardware, or the emulator.
    run: Run


class CannotRun(Exception):
    """A runner or a check cannot handle an artifact, which is no fault of the artifact."""


class Mismatch(Exception):
    """A result, or the machine code, is not what it should be."""


@cache
def runner_for(target: Target) -> Runner | str:
    """The hardware, or else an emulator, or else why there is neither.

    A module's `runner` gives None for a target that is not its own, and a reason for one that it
    cannot run here.
    """
    reasons = []
    for module in _modules(runners, first="native"):
        found = module.runner(target)
        if isinstance(found, Runner):
            return found
        reasons += [found] if found else []
    return ", and ".join(reasons) or f"nothing here runs {target.name}"


def instructions_in(artifact: Artifact, entry: str, target: Target) -> tuple[str, ...]:
    """The matrix and dot instructions in an entry's machine code.

    A module's `instructions` gives None for a target that is not its own. It raises `Mismatch` if
    the code lacks what the kernel claims, and `CannotRun` if it cannot look.
    """
    for module in _modules(checks):
        if (found := module.instructions(artifact, entry, target)) is not None:
            return tuple(found)
    raise CannotRun(f"there is no disassembler for {target.name}")


def _modules(package: ModuleType, first: str = "") -> Iterator[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    for name in sorted(names, key=lambda name: (name != first, name)):
        if not name.startswith("_"):
            yield importlib.import_module(f"{package.__name__}.{name}")
