"""Vulkan and Metal, through IREE's drivers. A software adapter counts as an emulator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kernmill._conformance.runner import Runner
from kernmill.errors import UnsupportedError
from kernmill.runtime import resident
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.program import Program
from kernmill.targets import Target


def runner(target: Target) -> Runner | str | None:
    if (device := resident.canonical(target.device)) is None:
        return None
    try:
        adapter = resident.adapter(device)
    except UnsupportedError:
        return f"IREE's runtime finds no {target.device} device"
    return Runner("emulated" if adapter.is_software else "ran", adapter.name, partial(_run, device))


def _run(device: str, artifact: Artifact, entry: str, values: Sequence[Any]) -> Any:
    return Program(artifact, device).check(entry, values)(values)
