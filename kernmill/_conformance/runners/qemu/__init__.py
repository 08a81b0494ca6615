"""Runs an Arm or RISC-V artifact with its machine code under QEMU.

This machine's IREE runs the artifact's own bytecode, and each dispatch that it makes goes to the
artifact's own executable, generated code included, in a process of qemu-user.
"""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from kernmill._conformance.runner import Runner
from kernmill._conformance.runners.qemu import executable
from kernmill._conformance.runners.qemu.guest import Guest
from kernmill._emulator.replay import regions
from kernmill.runtime import iree_cpu, status, threads, vm
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.call import Call, Layout
from kernmill.targets import Target, toolchain

# Each lacks the instructions of the tiers above its own.
_MODELS = {"arm-i8mm": "max,sve=off,sme=off", "arm-neon": "neoverse-n1", "riscv64": "sifive-u54"}


def runner(target: Target) -> Runner | str | None:
    if (model := _MODELS.get(target.name)) is None:
        return None
    if sys.platform != "linux" or not shutil.which(program := f"qemu-{target.features[0]}"):
        return f"qemu-{target.features[0]} is not installed"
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
        with Guest(target, qemu) as guest:
            _invoke(guest, artifact, entry, layout, inputs)

    call = Call(entry, signature, values, "cpu", lambda layout: partial(execute, layout))
    return call.repeat(values)


def _invoke(
    guest: Guest, artifact: Artifact, entry: str, layout: Layout, inputs: list[int]
) -> None:
    signature, count = artifact.manifest.entries[entry], threads.get_num_threads()
    moved = {
        span: guest.place(ctypes.string_at(span.start, len(span)), span.start)
        for span in regions(signature, layout, inputs)
    }

    def relocated(address: int) -> int:
        return next(
            (to + address - r.start for r, to in moved.items() if address in r), guest.nowhere
        )

    pairs = zip(signature.moving, inputs, strict=True)
    inputs = [relocated(value) if name.endswith(".address") else value for name, value in pairs]
    block = guest.place(bytes(64))
    spans = [
        (block, 64),
        (block, 64),
        *((inputs[n], size) for n, size in vm.spans(signature, layout)),
    ]
    buffers = [iree_cpu.import_memory(*span) for span in spans]
    integers, function = [*inputs, *layout.fixed.values(), count, count], vm.function_name(entry)
    with executable.forwarded(artifact, guest) as patched:
        module = vm.Module(patched, iree_cpu.calling_thread())
        size = max(module.scratch_bytes(function, buffers, integers), 64)
        buffers[1] = iree_cpu.import_memory(guest.place(b"\xff" * size), size)
        module.invoke(function, buffers, integers)
        del module  # It points into the guest's memory.
    for span, address in moved.items():
        if ctypes.string_at(address, len(span)) != ctypes.string_at(span.start, len(span)):
            ctypes.memmove(span.start, address, len(span))
    if word := ctypes.c_uint32.from_address(block).value:
        status.raise_fault(word)
