"""The JIT cache: ordinary artifacts on disk, under a digest of all that shapes their code."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from kernmill import _tuning_file
from kernmill.errors import ArtifactError, CompileError
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.manifest import FORMAT
from kernmill.targets import Target, host, toolchain

PRECOMPILING: ContextVar[tuple[Target, ...]] = ContextVar("targets to precompile for", default=())
PLUGINS: dict[str, list[str]] = {}  # By op: what plug-ins have added to it, with their digests.


@contextmanager
def precompile(target: str, *more_targets: str) -> Iterator[None]:
    """Inside, calls on meta tensors fill the cache for these targets, and run nothing."""
    token = PRECOMPILING.set(tuple(host.resolve(name) for name in (target, *more_targets)))
    try:
        yield
    finally:
        PRECOMPILING.reset(token)


def folder() -> Path:
    if chosen := os.environ.get("KERNMILL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernmill")


def tuned(target: Target) -> AbstractContextManager[object]:
    """Builds inside use what `kernmill tune` has stored for the target."""
    from kernmill.templates import tuning

    return tuning.using(_tuning_file.read(folder(), target))


def fetch(name: str, description: str, target: Target, build: Callable[[], Artifact]) -> Artifact:
    """The artifact for a description of a function, built now if the cache has no sound one."""
    choices = _tuning_file.read(folder(), target)  # Once: a tune may end at any time.
    plugins = [PLUGINS[op] for op in sorted(PLUGINS) if op == name or f" {op}\n" in description]
    facts = _generator_digest(), target, sorted(choices.items()), plugins, description
    key = hashlib.sha256(" ".join(map(str, facts)).encode())
    path = folder() / target.name / f"{name}-{key.hexdigest()[:32]}.vmfb"
    if artifact := _read(path):
        return artifact
    if os.environ.get("KERNMILL_JIT") == "0":
        raise CompileError(
            f"{name} is not in the cache {folder()} for {target.name}, and KERNMILL_JIT=0 forbids"
            f" compiling it. It was called as {description[:1500]}"
        )
    toolchain.require(target)
    from filelock import FileLock

    from kernmill.templates import tuning

    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # Of racing processes, one builds.
            if not (artifact := _read(path)):
                with tuning.using(choices):
                    artifact = build()
                artifact.write(path)
    except OSError as why:
        raise CompileError(
            f"cannot build {name} into the cache {folder()}: {why}. KERNMILL_CACHE sets the folder"
        ) from why
    return artifact


def _read(path: Path) -> Artifact | None:
    try:
        return Artifact.read(path)
    except ArtifactError:
        return None


@cache
def _generator_digest() -> str:
    """Covers the specs, templates, compiler and toolchain options, but not the host or torch."""
    digest = hashlib.sha256(f"{FORMAT} {toolchain.version('iree-base-runtime')}".encode())

    def add(node: Traversable) -> None:
        if node.is_dir():
            for child in sorted(node.iterdir(), key=lambda child: child.name):
                add(child)
        elif node.name.endswith((".py", ".j2")):
            digest.update(node.name.encode() + node.read_bytes().replace(b"\r\n", b"\n"))

    for package in ("compiler", "targets", "templates"):
        add(resources.files(f"kernmill.{package}"))
    return digest.hexdigest()
