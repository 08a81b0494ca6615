"""Replays an entry's launch plan on the machine."""

import ctypes
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from kernmill._emulator import build
from kernmill._emulator.memory import Launch, Memory
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import KernelLaunch, Signature, WeightParameter
from kernmill.runtime.call import arrays, status
from kernmill.runtime.call.check import Call, Layout, buffer_facts
from kernmill.runtime.executors import plan
from kernmill.targets import TARGETS, Target


def lacks(artifact: Artifact, entry: str) -> str | None:
    """What an entry needs that the emulator does not have."""
    signature = artifact.manifest.entries[entry]
    assert signature.plan is not None
    if any(choice.kernel == "wgmma" for choice in signature.choices):
        return "its kernels use wgmma, which the emulator lacks"
    for step in signature.plan.steps:
        if not isinstance(step, KernelLaunch) or _source(artifact, step.kernel) is None:
            return "it has generated code, and the emulator runs only microkernels"
    return None


def run(
    artifact: Artifact,
    entry: str,
    values: Sequence[Any],
    edit: Callable[[str], str] = str,
    sms: int | None = None,
) -> Any:
    """Call an entry with the host's arrays. `edit` may change the source of each kernel."""
    signature, target = artifact.manifest.entries[entry], TARGETS[artifact.manifest.target]
    status.FAULTS.update(artifact.manifest.faults)

    @cache
    def library(name: str) -> Path:
        if (source := _source(artifact, name)) is None:
            raise build.Failure(f"{name} is generated code")
        return build.kernel(name, build.for_host(edit(source), target))

    def prepare(layout: Layout) -> Callable[[list[int]], None]:
        return partial(_replay, target, sms or target.processors, library, signature, layout)

    return Call(entry, signature, values, "cpu", prepare).repeat(values)


def _source(artifact: Artifact, kernel: str) -> str | None:
    """Without the comment on the calls that it serves, so that equal kernels share a build."""
    try:
        return re.sub(r"\A(//.*\n)+\n", "", artifact.member(f"kernmill/{kernel}.cc").decode())
    except KeyError:
        return None


def regions(signature: Signature, layout: Layout, inputs: list[int]) -> list[range]:
    """The host's memory that the call uses, in disjoint ranges."""
    extents = dict(layout.extents)
    for weight in (p for p in signature.parameters if isinstance(p, WeightParameter)):
        parts = buffer_facts(weight, "cpu").items()
        extents |= {f"{weight.name}.{part}": arrays.extent(facts) for part, facts in parts}
    addresses = dict(zip(signature.moving, inputs, strict=True))
    found: list[range] = []
    for start, size in sorted((addresses[f"{n}.address"], size) for n, size in extents.items()):
        if found and start in found[-1]:
            found[-1] = range(found[-1].start, max(found[-1].stop, start + size))
        elif size:
            found.append(range(start, start + size))
    return found


def relocated(
    signature: Signature, inputs: list[int], places: dict[range, int], nowhere: int = 0
) -> list[int]:
    """The inputs, with the addresses that they have once each region lies at its place."""
    count = len(signature.buffers)
    found = ((at + a - r.start for r, at in places.items() if a in r) for a in inputs[:count])
    return [next(each, nowhere) for each in found] + inputs[count:]


def _replay(
    target: Target,
    sms: int,
    library: Callable[[str], Path],
    signature: Signature,
    layout: Layout,
    inputs: list[int],
) -> None:
    bound, memory = plan.bind(signature, layout.fixed, sms), Memory()
    moved = {
        region: memory.place(ctypes.string_at(region.start, len(region)), like=region.start)
        for region in regions(signature, layout, inputs)
    }
    inputs = relocated(signature, inputs, moved)
    status_word, scratch = memory.place(bytes(4)), memory.place(b"\xff" * bound.scratch_bytes)
    slots = [*bound.compute([*inputs, status_word, scratch]), *bound.constants]
    launches = []
    for step, grid, places in bound.steps:
        assert isinstance(step, KernelLaunch)
        dynamic = step.shared_bytes if target.device == "cuda" else 0  # HIP kernels declare theirs.
        sizes = grid[0], step.block[0], dynamic
        launches.append(Launch(library(step.kernel), *sizes, [slots[place] for place in places]))

    memory.run(target, launches)
    for region, address in moved.items():
        ctypes.memmove(region.start, memory.read(address, len(region)), len(region))
    if word := int.from_bytes(memory.read(status_word, 4), "little"):
        status.raise_fault(word)
