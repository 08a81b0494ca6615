"""`kernmill.load`: a compiled library as an object whose attributes are its entry points."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from kernmill.errors import ArgumentError, ArtifactError, _unknown
from kernmill.runtime import resident
from kernmill.runtime.artifact.archive import read_library
from kernmill.runtime.artifact.manifest import ConstantParameter, WeightParameter
from kernmill.runtime.call import memo
from kernmill.runtime.drivers import devices
from kernmill.runtime.program import Program, obstacle
from kernmill.runtime.weight import Weight, pack
from kernmill.targets import TARGETS


class Entry:
    """One entry point. It takes the arguments of the op or function that it was built from."""

    def __init__(self, program: Program, name: str) -> None:
        self._name, self._signature = name, program.artifact.manifest.entries[name]
        parameters = self._signature.parameters
        self._positions = {parameter.name: i for i, parameter in enumerate(parameters)}
        self._defaults = [p.value if isinstance(p, ConstantParameter) else None for p in parameters]
        self._call = memo.memoized(partial(program.check, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > (most := self._signature.positional):
            raise ArgumentError(
                f"{self._name}: expected at most {most} positional arguments, got {len(args)}"
            )
        values = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            if (position := self._positions.get(name)) is None:
                raise ArgumentError(f"{self._name}: {_unknown('argument', name, self._positions)}")
            if position < len(args):
                raise ArgumentError(f"{self._name}: {name}: expected one value, got two")
            values[position] = value
        return self._call(values)

    def __repr__(self) -> str:
        return f"<kernmill entry {self._name}({', '.join(self._positions)})>"


class Library:
    """The entry points of one artifact, as `lib.name(...)` or `lib["name"](...)`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._entries = {name: Entry(program, name) for name in program.artifact.manifest.entries}

    @property
    def target(self) -> str:
        return self._program.artifact.manifest.target

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._entries)

    def pack(self, entry: str | Entry, weight: Weight) -> Weight:
        """Move a weight to the library's device and pack it now, rather than at its first use."""
        found = entry if isinstance(entry, Entry) else self[entry]
        wanted = [p for p in found._signature.parameters if isinstance(p, WeightParameter)]
        for parameter in wanted:
            if isinstance(weight, Weight) and weight._type == parameter.type:
                if self._program.device not in (weight.device, weight.device.partition(":")[0]):
                    weight = weight.to(self._program.device)
                return pack(weight, parameter.layout)
        expected = " or ".join(str(parameter.type) for parameter in wanted) or "no Weight"
        raise ArgumentError(f"{found._name}: weight: expected {expected}, got {weight!r}")

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise ArgumentError(_unknown("entry", name, self._entries))
        return self._entries[name]

    def __getattr__(self, name: str) -> Entry:
        if name.startswith("_") or name not in self._entries:
            raise _NoEntry(_unknown("entry", name, vars(self).get("_entries", ())))
        vars(self)[name] = self._entries[name]  # Later lookups do not come here.
        return self._entries[name]

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._entries})

    def __repr__(self) -> str:
        return f"<kernmill library for {self.target}: {', '.join(self._entries)}>"


class _NoEntry(ArgumentError, AttributeError):
    """Both, so that `hasattr` works."""


def load(
    path: str | os.PathLike[str], *, device: object = "cpu", driver: str | None = None
) -> Library:
    """Load the best artifact of a library (a folder, or one .vmfb file) that `device` can run.

    On a GPU, calls with torch tensors go to torch's current stream, and other calls go through
    IREE's driver. `driver="iree"` sends them all there. "vulkan" and "metal" take arrays on
    the host, which are copied at every call, and those that `upload` has placed.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path: expected a folder or a .vmfb file, got {path!r}")
    if driver not in (None, "iree"):
        raise ArgumentError(f"driver: expected None or 'iree', got {driver!r}")
    rank = {name: number for number, name in enumerate(TARGETS)}
    artifacts = sorted(read_library(Path(path)), key=lambda a: rank.get(a.manifest.target, -1))
    place = resident.canonical(device) or devices.canonical(device)
    reasons = [obstacle(artifact.manifest, place) for artifact in artifacts]
    usable = [a for a, reason in zip(artifacts, reasons, strict=True) if reason is None]
    if not usable:
        explained = "; ".join(map(str, reasons))
        raise ArtifactError(f"device {place} can run no artifact in {path}: {explained}")
    if len({artifact.manifest.program for artifact in usable} - {""}) > 1:
        raise ArtifactError(
            f"the artifacts in {path} for {', '.join(a.manifest.target for a in usable)} are from"
            " different specs: build them together, delete the old ones, or load one file"
        )
    place = "cuda" if str(device) in ("cuda", "hip") else place
    return Library(Program(usable[0], place, iree_driver=driver == "iree"))
