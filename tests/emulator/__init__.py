"""Runs a CUDA artifact on the host, under AddressSanitizer.

The artifact's own kernel source is compiled against isa.h.j2, and its own launch plan is replayed.
Each buffer gets a region of an otherwise poisoned arena, so any access beside one is caught.
"""

import atexit
import ctypes
import math
import shutil
import struct
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

from kernmill.runtime import layouts, plan, status
from kernmill.runtime.call import Call
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.manifest import WeightParameter
from kernmill.templates.render import environment

HERE = Path(__file__).parent
ARENA, GAP = 0x2000_0000_0000, 4096
SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
GXX = ["g++", "-std=c++17", "-fno-strict-aliasing", "-Wno-unknown-pragmas", f"-I{HERE}"]


class Failure(Exception):
    """The kernel did what a GPU must not."""


def _execute(*command):
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise Failure(f"status {done.returncode}: {done.stderr.decode()[:4000]}")
    return done.stdout


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="kernmill-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def _machine():
    objects = _folder() / "machine.o", _folder() / "matrices.o"
    checks = ["-fsanitize=address", "--param=asan-stack=0"]
    _execute(*GXX, "-O1", *checks, "-c", HERE / "machine.cc", "-o", objects[0])
    _execute(*GXX, "-O2", "-fno-builtin-memmove", "-c", HERE / "matrices.cc", "-o", objects[1])
    return objects


@cache
def _build(kernels):
    """One program for some (name, source) pairs."""
    real = environment().get_template("isa/cuda.h.j2").render()
    emulated = environment().from_string((HERE / "isa.h.j2").read_text()).render()
    parts = ['#include "machine.h"']
    for number, (_, source) in enumerate(kernels):
        assert real in source
        parts += f"#define km km{number}", source.replace(real, emulated), "#undef km"
    calls = (
        f"[](const uint64_t* arguments) {{ machine::call(km{number}::{name}, arguments); }}"
        for number, (name, _) in enumerate(kernels)
    )
    parts.append(f"const machine::Entry machine::entries[] = {{{', '.join(calls)}}};")
    program = Path(tempfile.mkdtemp(dir=_folder()), "kernels")
    program.with_suffix(".cc").write_text("\n".join(parts))
    flags = ["-O0", "-g1", *SANITIZE, "--param=asan-use-after-return=0"]
    _execute(*GXX, *flags, program.with_suffix(".cc"), *_machine(), "-o", program)
    return program


def run(artifact, entry, values, edit=lambda source: source):
    """Call an entry with CPU tensors. `edit` may change the source of each kernel."""
    signature = artifact.manifest.entries[entry]
    names = list(dict.fromkeys(step.kernel for step in signature.plan.steps))
    sources = (edit(artifact.member(f"kernmill/{name}.cc").decode()) for name in names)
    program = _build(tuple(zip(names, sources, strict=True)))
    status.FAULTS.update(artifact.manifest.faults)

    def prepare(layout):
        return partial(_replay, program, names, signature, layout)

    return Call(entry, signature, values, "cpu", prepare).repeat(values)


def _regions(signature, layout, inputs):
    """The host's memory that the call uses, as disjoint [start, end) ranges."""
    extents = dict(layout.extents)
    for weight in (p for p in signature.parameters if isinstance(p, WeightParameter)):
        for part, kind in layouts.buffer_types(weight.type, weight.layout).items():
            extents[f"{weight.name}.{part}"] = math.prod(kind.shape) * DTYPES[kind.dtype].size
    addresses = dict(zip(signature.moving, inputs, strict=True))
    regions = []
    for start, size in sorted((addresses[f"{n}.address"], size) for n, size in extents.items()):
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], start + size)
        elif size:
            regions.append([start, start + size])
    return regions


def _replay(program, names, signature, layout, inputs):
    bound, arena, placed = plan.bind(signature, layout.fixed), bytearray(), []

    def place(data, like=0):
        arena.extend(bytes(GAP + -len(arena) % 256 + like % 256))
        placed.append((ARENA + len(arena), len(data)))
        arena.extend(data)
        return placed[-1][0]

    regions = _regions(signature, layout, inputs)
    moved = [place(ctypes.string_at(start, end - start), start) for start, end in regions]

    def relocate(address):
        pairs = zip(regions, moved, strict=True)
        return next(
            (to + address - start for (start, end), to in pairs if start <= address < end), 0
        )

    pairs = zip(signature.moving, inputs, strict=True)
    inputs = [relocate(value) if name.endswith(".address") else value for name, value in pairs]
    inputs += place(bytes(4)), place(b"\xff" * bound.scratch_bytes)
    arena.extend(bytes(GAP + -len(arena) % GAP))
    slots = [*bound.compute(inputs), *bound.constants]
    words = [len(placed), *(word for region in placed for word in region), len(bound.steps)]
    for launch, grid, arguments in bound.steps:
        words += names.index(launch.kernel), grid[0], launch.block[0], launch.shared_bytes
        words += len(arguments), *(slots[slot] for slot in arguments)

    script = program.with_suffix(".script")
    script.write_bytes(
        struct.pack("2Q", ARENA, len(arena)) + arena + struct.pack(f"{len(words)}Q", *words)
    )
    after = _execute(program, script)
    for (start, end), address in zip(regions, moved, strict=True):
        ctypes.memmove(start, after[address - ARENA :][: end - start], end - start)
    if word := struct.unpack_from("I", after, inputs[-2] - ARENA)[0]:
        status.raise_fault(word)
