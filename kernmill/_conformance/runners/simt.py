"""NVIDIA's and AMD's kernels, on the SIMT emulator."""

from collections.abc import Sequence
from typing import Any

from kernmill import _emulator
from kernmill._conformance.runner import CannotRun, Runner
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import Target


def runner(target: Target) -> Runner | str | None:
    if target.device not in ("cuda", "hip"):
        return None
    return _emulator.obstacle() or Runner("emulated", "kernmill's SIMT emulator", _run)


def _run(artifact: Artifact, entry: str, values: Sequence[Any]) -> Any:
    if reason := _emulator.lacks(artifact, entry):
        raise CannotRun(reason)
    return _emulator.run(artifact, entry, values)
