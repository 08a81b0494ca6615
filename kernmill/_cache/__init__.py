"""The JIT cache: ordinary artifacts on disk, under a digest of all that shapes their code."""

import errno
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernmill._cache import shared_files, sources, tuning_file
from kernmill.errors import ArtifactError, CompileError
from kernmill.runtime import forks, progress
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Parameter, call_text
from kernmill.runtime.workers import thread_map
from kernmill.targets import Target, host, toolchain
from kernmill.targets.toolchain import object_cache

T = TypeVar("T")
PRECOMPILING: ContextVar[tuple[Target, ...]] = ContextVar("targets to precompile for", default=())
PLUGINS: dict[str, list[str]] = {}  # By op: what plug-ins have added to it, with their digests.
_CALL_WIDTH = 300
folder = object_cache.root


class _Miss(Exception):
    """A build that `precompile` puts off."""


class _Batch(NamedTuple):
    """What the calls inside a `precompile` need."""

    files: set[Path]
    misses: dict[Path, tuple[str, Callable[[], object]]] | None  # None: each is built at once.


_BATCH: ContextVar[_Batch] = ContextVar("that of the innermost precompile")
# A trace has the caller's context, but a thread of its own: what it really calls must be built.
_FILLER: ContextVar[int | None] = ContextVar("the thread that only fills the cache", default=None)
_forbidden: str | None = None


@contextmanager
def precompile(target: str, *more_targets: str, parallel: bool = False) -> Iterator[Set[Path]]:
    """Inside, calls on meta tensors fill the cache for these targets, and run nothing.

    With `parallel` they only note what the cache lacks, which is built on all cores at the end.
    The value is the set of the files that the calls need.
    """
    batch = _Batch(set(), {} if parallel else None)
    targets = tuple(host.resolve(name) for name in (target, *more_targets))
    with _setting(PRECOMPILING, targets), _setting(_BATCH, batch):
        yield batch.files
    misses = list((batch.misses or {}).values())

    def build(number: int) -> None:
        call, job = misses[number]
        with progress.step(f"building [{number + 1}/{len(misses)}] {call}"):
            job()

    thread_map(build, range(len(misses)), host.usable_cores())


def forbid_compiling(reason: str | None) -> None:
    """Make a miss of the cache a `CompileError` that gives this reason. None allows it again."""
    global _forbidden
    _forbidden = reason


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def fill(fetch_for: Callable[[Target], object]) -> None:
    """For a call on meta tensors: fetch its artifact for each target of `precompile`."""
    for target in PRECOMPILING.get():
        with _setting(_FILLER, threading.get_ident()), suppress(_Miss):
            fetch_for(target)


def on_meta(build: Callable[[Target], object], body: Callable[[], T]) -> T:
    """A function's call on meta tensors. The ops in its body need no artifacts of their own."""
    fill(build)
    with _setting(PRECOMPILING, ()):
        return body()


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
    parameters: Iterable[Parameter] = (),
) -> Artifact:
    """The artifact for a function, built now if the cache has no sound one.

    The description of kernmill's own function is its signature, and that of a user's is its trace.
    `ops` are those that it may call. `parameters` are for messages.
    """
    choices = tuning_file.read(folder(), target)  # Once: a tune may end at any time.
    plugins = [PLUGINS[op] for op in sorted(PLUGINS) if op in ops]
    facts = _generator_digest(), target, sorted(choices.items()), plugins, description
    key = hashlib.sha256(" ".join(map(str, facts)).encode())
    path = folder() / target.name / f"{name}-{key.hexdigest()[:32]}.vmfb"
    object_cache.warn_if_exposed(folder())
    batch = _BATCH.get() if _FILLER.get() == threading.get_ident() else _Batch(set(), None)
    batch.files.add(path)
    try:
        return _read(path)
    except ArtifactError as why:
        damage = f" ({why})" if os.path.lexists(path) else ""
    call = f"{call_text(name, parameters, _CALL_WIDTH)} for {target.name}"
    if reason := _forbidden or (os.environ.get("KERNMILL_JIT") == "0" and "KERNMILL_JIT=0"):
        raise CompileError(
            f"{call} is not in the cache {folder()}{damage}, and compiling is forbidden: {reason}"
        )
    toolchain.require(target)
    job = partial(_build_entry, name, path, build, choices)
    if batch.misses is not None:
        batch.misses[path] = call, partial(copy_context().run, job)
        raise _Miss
    with progress.step(f"building {call}"):
        return job()


def _build_entry(
    name: str, path: Path, build: Callable[[], Artifact], choices: dict[str, str]
) -> Artifact:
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
