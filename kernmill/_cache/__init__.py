"""The JIT cache: ordinary artifacts on disk, under a digest of all that shapes their code."""

import errno
import hashlib
import os
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TypeVar

from kernmill._cache import shared_files, sources, tuning_file
from kernmill.errors import ArtifactError, CompileError
from kernmill.runtime import forks
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import Target, host, toolchain
from kernmill.targets.toolchain import object_cache

T = TypeVar("T")
PRECOMPILING: ContextVar[tuple[Target, ...]] = ContextVar("targets to precompile for", default=())
PLUGINS: dict[str, list[str]] = {}  # By op: what plug-ins have added to it, with their digests.
folder = object_cache.root


@contextmanager
def precompile(target: str, *more_targets: str) -> Iterator[None]:
    """Inside, calls on meta tensors fill the cache for these targets, and run nothing."""
    token = PRECOMPILING.set(tuple(host.resolve(name) for name in (target, *more_targets)))
    try:
        yield
    finally:
        PRECOMPILING.reset(token)


def on_meta(build: Callable[[Target], object], body: Callable[[], T]) -> T:
    """A function's call on meta tensors. The ops in its body need no artifacts of their own."""
    for target in PRECOMPILING.get():
        build(target)
    token = PRECOMPILING.set(())
    try:
        return body()
    finally:
        PRECOMPILING.reset(token)


def tuned(target: Target) -> AbstractContextManager[object]:
    """Builds inside use what `kernmill tune` has stored for the target.

    A library needs no cache, so one that cannot be found or entered counts as untuned.
    """
    with suppress(CompileError):
        if os.path.exists(folder() / tuning_file.NAME):
            return _using(tuning_file.read(folder(), target))
    return _using({})


def _using(choices: dict[str, str]) -> AbstractContextManager[object]:
    from kernmill.templates import tuning

    return tuning.using(choices)


def fetch(
    name: str,
    description: str,
    target: Target,
    build: Callable[[], Artifact],
    ops: Container[str] = (),
) -> Artifact:
    """The artifact for a function, built now if the cache has no sound one.

    The description of kernmill's own function is its signature, and that of a user's is its trace.
    `ops` are those that it may call.
    """
    choices = tuning_file.read(folder(), target)  # Once: a tune may end at any time.
    plugins = [PLUGINS[op] for op in sorted(PLUGINS) if op in ops]
    facts = _generator_digest(), target, sorted(choices.items()), plugins, description
    key = hashlib.sha256(" ".join(map(str, facts)).encode())
    path = folder() / target.name / f"{name}-{key.hexdigest()[:32]}.vmfb"
    object_cache.warn_if_exposed(folder())
    try:
        return _read(path)
    except ArtifactError as why:
        if os.environ.get("KERNMILL_JIT") == "0":
            detail = f" ({why})" if os.path.lexists(path) else ""
            raise CompileError(
                f"{name} is not in the cache {folder()} for {target.name}{detail}, and"
                f" KERNMILL_JIT=0 forbids compiling it. It was called as {description[:1500]}"
            ) from None
    toolchain.require(target)
    try:
        with building(path):
            with suppress(ArtifactError):
                return _read(path)
            with forks.postponed(), _using(choices):
                artifact = build()
            if sources.have_changed():
                warnings.warn(
                    "kernmill's files have changed since they were imported, so what this process"
                    " builds is not cached: restart Python",
                    stacklevel=1,
                )
            else:
                shared_files.replace({path: artifact.data})
    except OSError as why:
        full = why.errno in (errno.ENOSPC, errno.EDQUOT)
        raise CompileError(
            f"cannot build {name} into the cache {folder()}: {why}. KERNMILL_CACHE sets the folder"
            + (", and `kernmill cache prune` makes room" if full else "")
        ) from why
    return artifact


def building(entry: Path) -> AbstractContextManager[None]:
    """Of the threads and processes that race for an entry, one at a time gets inside."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.parent.mkdir(exist_ok=True)
    return shared_files.locked(entry.with_suffix(".lock"))


def _read(path: Path) -> Artifact:
    artifact = Artifact.read(path)
    object_cache.note_use(path)
    return artifact


@cache
def _generator_digest() -> str:
    """Covers kernmill and IREE, but not the host or torch."""
    return f"{sources.digest()} {toolchain.version('iree-base-runtime')}"
