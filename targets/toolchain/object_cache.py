"""The object cache: what a compiler made, under a digest of its input, flags and version.

It only saves time, so one that cannot be read or written is passed over. An entry ends with a
checksum, and one that is damaged or half written is a miss. So it needs no locks.
"""

import hashlib
import os
import stat
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernmill.errors import CompileError

FOLDER = "objects"
_CHECKSUM_LENGTH = 32


def root() -> Path:
    """The folder of everything that kernmill caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kernmill")
    return _setting("KERNMILL_CACHE", default)


def home() -> Path:
    """The cache that holds the objects, which several may share."""
    return _setting("KERNMILL_OBJECT_CACHE", root())


def fetch(tool: str, inputs: object, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which must follow from `repr(inputs)` alone."""
    name = f"{tool}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"
    with suppress(OSError, CompileError):
        if (data := read(path := home() / FOLDER / name)) is not None:
            warn_if_exposed(home())
            note_use(path)
            return data
    data = make()
    with suppress(OSError, CompileError):
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        (home() / FOLDER).mkdir(exist_ok=True)
        (home() / FOLDER / name).write_bytes(data + _checksum(name, data))
    return data


def read(entry: Path) -> bytes | None:
    """An entry's content, unless it is damaged."""
    stored = entry.read_bytes()
    data, checksum = stored[:-_CHECKSUM_LENGTH], stored[-_CHECKSUM_LENGTH:]
    return data if checksum == _checksum(entry.name, data) else None


def note_use(entry: Path) -> None:
    """Pruning goes by the time of last use. Many file systems do not keep that themselves."""
    with suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


@cache
def warn_if_exposed(cache: Path) -> None:
    """A cache that we may only read was installed like any program, and is trusted like one."""
    if not os.access(cache, os.W_OK) or not hasattr(os, "geteuid"):
        return
    facts = cache.stat()
    if facts.st_mode & stat.S_IWOTH:
        fault = "any user can write to it"
    elif facts.st_uid not in (0, os.geteuid()):
        fault = f"it belongs to user {facts.st_uid}"
    else:
        return
    warnings.warn(
        f"the cache {cache} holds code that this process runs, but {fault}:"
        " set KERNMILL_CACHE to a folder of your own, or to one that kernmill may create",
        stacklevel=2,
    )


def _setting(variable: str, default: Path) -> Path:
    chosen = Path(os.environ.get(variable) or default)
    try:
        return chosen.expanduser()
    except RuntimeError:  # A container's user often has no home.
        raise CompileError(
            f"the cache {chosen} is in a home folder that is unknown: set {variable}"
        ) from None


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
