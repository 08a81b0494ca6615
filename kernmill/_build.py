"""`kernmill.compile`: a spec as a library, with an artifact for each target."""

import importlib
import os
import shutil
import textwrap
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernmill import _cache
from kernmill._cache import shared_files
from kernmill.errors import ArgumentError, ArtifactError, CompileError
from kernmill.runtime import forks, progress
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.weight import Weight, restore
from kernmill.runtime.weight import pack as pack_in_place
from kernmill.targets import Target, host, toolchain
from kernmill.targets.toolchain import object_cache

if TYPE_CHECKING:
    from kernmill.compiler.frontend.spec_file import Source


def resolve_targets(names: str | Iterable[str]) -> list[Target]:
    listed = names.split(",") if isinstance(names, str) else list(names or ())
    if not listed:
        raise ArgumentError(f"targets: expected at least one name, got {names!r}")
    return list(dict.fromkeys(host.resolve(name) for name in listed))


def compile(
    spec: "Source",
    *,
    targets: str | Iterable[str] = ("host",),
    out: str | os.PathLike[str] = "dist",
    emit: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Build a spec (a .toml or .py file, or a dict) into the folder `out`, and return the files.

    Nothing there changes unless every target builds. `emit` names a folder for each stage's text.
    """
    chosen = resolve_targets(targets)
    for target in chosen:
        toolchain.require(target)
    try:
        artifacts = _artifacts(spec, chosen, emit)
        files = {Path(out, f"{a.manifest.target}.vmfb"): a for a in artifacts}
        _publish(Path(out), files)
    except OSError as why:
        raise ArtifactError(f"cannot write the library or its stages: {why}") from why
    _warn_of_strays(Path(out), files)
    return list(files)


@forks.postponed()
def _artifacts(
    spec: "Source", targets: Iterable[Target], emit: str | os.PathLike[str] | None
) -> list[Artifact]:
    from kernmill import ops  # noqa: F401  (registers what traces are made of)
    from kernmill.compiler import pipeline
    from kernmill.compiler.frontend.spec_file import Spec

    def build(source: Spec, target: Target) -> Artifact:
        save: pipeline.Emit = pipeline.discard
        if emit:
            save = partial(_save_stage, Path(emit, target.name))
        graphs = []
        with _cache.tuned(target):
            for function in source.functions(target):
                with source.located(function.name), progress.step(f"tracing {function.name}"):
                    graphs.append(pipeline.front_end(function, target, save, for_library=True))
            names = textwrap.shorten(", ".join(each.graph.name for each in graphs), 300)
            with progress.step(f"building {names} for {target.name}"):
                return pipeline.back_end(graphs, target, save, for_library=True)

    source = Spec(spec)
    return [build(source, target) for target in targets]


def _publish(folder: Path, files: dict[Path, Artifact]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with shared_files.locked(folder / ".kernmill.lock"):  # Or two builds could mix their files.
        for path in files:
            for left_by_a_kill in shared_files.drafts_of(path):
                left_by_a_kill.unlink()
        shared_files.replace({path: artifact.data for path, artifact in files.items()})


def pack(weight: Weight, target: str) -> Weight:
    """A weight as a target's artifacts read it, in NumPy arrays. It needs no such device."""
    if not isinstance(weight, Weight):
        raise ArgumentError(f"weight: expected a Weight, got {type(weight).__name__}")
    on_host = restore(weight.descriptor, [*map(weight._family.to_numpy, weight.buffers)])
    return pack_in_place(on_host, host.resolve(target).weight_layout)


def compile_model(source: str, targets: str, out: Path, **options: Any) -> int:
    """Make `out` a JIT cache of all that a model needs. Returns the number of its artifacts."""
    chosen = resolve_targets(targets)
    for target in chosen:
        toolchain.require(target)
    engine = "vllm" if "vllm" in options else "transformers"
    build = importlib.import_module(f"kernmill.integrations.{engine}._build").build

    is_new = not os.path.exists(out)
    settings = {"KERNMILL_CACHE": str(out), "KERNMILL_JIT": "1"}
    with suppress(CompileError):  # Objects are not for shipping, if they have another place.
        settings["KERNMILL_OBJECT_CACHE"] = str(object_cache.home())
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        count = build(source, chosen, **options)
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
    if is_new and count:  # A cache is born private, but this one is to be shipped like a library.
        shutil.copymode(next(out.glob("*/*.vmfb")).parent, out)
    return count


def _save_stage(folder: Path, name: str, text: str) -> None:
    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
    Path(folder, name).write_text(text, encoding="utf-8")


def _warn_of_strays(folder: Path, built: dict[Path, Artifact]) -> None:
    """Artifacts that an earlier build left for other targets."""

    expected = next(iter(built.values())).manifest.program
    for path in sorted(set(folder.glob("*.vmfb")) - set(built)):
        try:
            matches = Artifact.read(path).manifest.program == expected
        except ArtifactError:
            matches = False
        if not matches:
            warnings.warn(f"{path} is not from this spec: rebuild or delete it", stacklevel=3)
