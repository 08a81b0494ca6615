"""One call of a case, with its artifact and its answers, as plain data. Needs no torch."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernmill._conformance import measure
from kernmill._conformance.runner import Mismatch, Run
from kernmill.errors import ArtifactError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, short_name
from kernmill.runtime.weight import restore


class Trial(NamedTuple):
    """`values` has the entry's arguments as JSON. A table among them is an array or a weight.

    An array has a "memory" (its number), "dtype", "offset", "shape" and "strides", in elements.
    A weight has a "descriptor", and arrays as its "buffers".
    """

    artifact: Artifact
    entry: str
    values: dict[str, Any]
    memories: list[Any]  # Bytes.
    results: dict[str, str]  # Their dtypes.
    written: list[str]  # Of the arguments.
    expected: dict[str, Any]  # For both of those.
    bound: measure.Bound

    def attempt(self, run: Run) -> None:
        """Raises `Mismatch` if an answer is wrong, or if any other byte has changed."""
        memories = [arrays.NUMPY.from_numpy(memory, "cpu") for memory in self.memories]
        args = {name: _made(value, memories) for name, value in self.values.items()}
        returned = run(self.artifact, self.entry, list(args.values()))
        listed = returned if isinstance(returned, tuple) else [returned] * (returned is not None)
        results = dict(zip(self.results, listed, strict=True))
        for name, result in results.items():
            if (dtype := short_name(result.dtype)) != self.results[name]:
                raise Mismatch(f"{name} is {dtype}, not {self.results[name]}")
        written = {name: args[name] for name in self.written}
        for name, actual in (*results.items(), *written.items()):
            measure.compare(name, actual, self.expected[name], self.bound)
        for name, array in written.items():
            array[...] = _made(self.values[name], self.memories)
        if not all(map(np.array_equal, memories, self.memories)):
            raise Mismatch("it wrote to an input, or between the elements of an output")


def _made(value: Any, memories: Sequence[Any]) -> Any:
    if not isinstance(value, dict):
        return value
    if "buffers" in value:
        return restore(value["descriptor"], [_made(part, memories) for part in value["buffers"]])
    dtype = DTYPES[value["dtype"]]
    if 0 in value["shape"]:
        return arrays.aligned_empty(tuple(value["shape"]), value["dtype"])
    offset, *strides = (dtype.size * n for n in (value["offset"], *value["strides"]))
    return np.ndarray(value["shape"], dtype.long_name, memories[value["memory"]], offset, strides)


def save(trials: Sequence[Trial], folder: Path) -> None:
    """As ordinary artifacts, and an .npz that holds the rest."""
    folder.mkdir(parents=True)
    stored: dict[str, Any] = {}

    def store(array: Any) -> str:
        stored[key := f"array{len(stored)}"] = array
        return key

    described = []
    for trial in trials:
        (folder / (file := f"{trial.artifact.digest[:16]}.vmfb")).write_bytes(trial.artifact.data)
        expected = {name: store(array) for name, array in trial.expected.items()}
        memories = [store(memory) for memory in trial.memories]
        keys = {"artifact": file, "memories": memories, "expected": expected}
        described.append(trial._asdict() | keys)
    np.savez_compressed(folder / "calls.npz", trials=json.dumps(described), **stored)


def load(folder: Path) -> list[Trial]:
    try:
        with np.load(folder / "calls.npz", allow_pickle=False) as stored:
            return [
                Trial(**fields)._replace(
                    artifact=Artifact.read(folder / fields["artifact"]),
                    memories=[stored[key] for key in fields["memories"]],
                    expected={name: stored[key] for name, key in fields["expected"].items()},
                )
                for fields in json.loads(stored["trials"].item())
            ]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as why:
        raise ArtifactError(f"cannot read the calls in {folder}: {why}") from None
