"""Runs an Arm or RISC-V artifact with its machine code under QEMU.

This machine's IREE runs the artifact's own bytecode, and each dispatch that it makes goes to the
artifact's own executable, generated code included, in a process of qemu-user.
"""

import ctypes
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from kernmill._conformance.runner import Runner
from kernmill._conformance.runners.qemu import executable
from kernmill._conformance.runners.qemu.guest import Guest
from kernmill._emulator.replay import regions, relocated
from kernmill.runtime import threads
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Signature
from kernmill.runtime.call import status
from kernmill.runtime.call.check import Call, Layout
from kernmill.runtime.executors import iree_cpu, vm
from kernmill.targets import Target, toolchain

_BLOCK = 64  # Bytes of the status block.
# Each lacks the instructions of the tiers above its own.
_MODELS = {"arm-i8mm": "max,sve=off,sme=off", "arm-neon": "neoverse-n1", "riscv64": "sifive-u54"}


def runner(target: Target) -> Runner | str | None:
    if (model := _MODELS.get(target.name)) is None:
        return None
    if not shutil.which(program := f"qemu-{target.features[0]}"):
        return f"{program} is not installed"
    if toolchain.version("ziglang") is None:
        return "ziglang, which builds the program for QEMU, is not installed"
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout.split()
    by = f"QEMU {version[2]} (-cpu {model})"
    return Runner("emulated", by, partial(run, target, (program, "-cpu", model)))


def run(
    target: Target, qemu: Sequence[str], artifact: Artifact, entry: str, values: Sequence[Any]
) -> Any:
    signature = artifact.manifest.entries[entry]
    status.FAULTS.update(artifact.manifest.faults)

    def execute(layout: Layout, inputs: list[int]) -> None:
        with (
            Guest(target, qemu) as guest,
            _lent(guest, signature, layout, inputs) as moved,
            executable.forwarded(artifact, guest) as patched,
        ):
            _invoke(guest, patched, entry, layout, moved)

    call = Call(entry, signature, values, "cpu", lambda layout: partial(execute, layout))
    return call.repeat(values)


@contextmanager
def _lent(
    guest: Guest, signature: Signature, layout: Layout, inputs: list[int]
) -> Iterator[list[int]]:
    """The inputs, with addresses of copies in the guest. What changes there is copied back."""
    before = {r: ctypes.string_at(r.start, len(r)) for r in regions(signature, layout, inputs)}
    places = {region: guest.place(data, like=region.start) for region, data in before.items()}
    try:
        yield relocated(signature, inputs, places, guest.nowhere)
    finally:
        for region, at in places.items():
            if ctypes.string_at(at, len(region)) != before[region]:
                ctypes.memmove(region.start, at, len(region))


def _invoke(
    guest: Guest, artifact: Artifact, entry: str, layout: Layout, inputs: list[int]
) -> None:
    module, function = vm.Module(artifact, iree_cpu.calling_thread()), vm.function_name(entry)
    spans = vm.spans(artifact.manifest.entries[entry], layout)
    block, count = guest.place(bytes(_BLOCK)), threads.get_num_threads()
    buffers = [iree_cpu.import_memory(block, _BLOCK)] * 2  # The second stands in for the scratch.
    buffers += [iree_cpu.import_memory(inputs[position], size) for position, size in spans]
    integers = [*inputs, *layout.fixed.values(), count, count]
    if size := module.scratch_bytes(function, buffers, integers):
        buffers[1] = iree_cpu.import_memory(guest.place(b"\xff" * size), size)
    module.invoke(function, buffers, integers)
    if word := ctypes.c_uint32.from_address(block).value:
        status.raise_fault(word)
