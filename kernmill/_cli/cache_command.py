"""`kernmill cache`: shows the JIT cache, and prunes it.

Only files named as we name them, in the folders that we make, are looked at. A process reads an
artifact whole before it runs it, so one that is deleted under it is at worst built again.
"""

import math
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from kernmill import _cache
from kernmill._cache import shared_files
from kernmill._cli.reports import Report, _table
from kernmill.errors import ArtifactError
from kernmill.runtime.artifact import archive
from kernmill.targets import TARGETS
from kernmill.targets.toolchain import object_cache

_EMULATOR = "emulator"
_EMULATOR_LEASE_SECONDS = 3600  # Its programs are started from their files, again and again.
_STEM = r"(?P<stem>\w+-[0-9a-f]{32})"
_UNFINISHED = r"(?P<unfinished>\.lock|(\.[0-9a-f]{32})?\.draft)"
_NAMES = dict.fromkeys(TARGETS, rf"{_STEM}(\.vmfb|{_UNFINISHED})")
_NAMES[_EMULATOR] = rf"{_STEM}(|\.cc|{_UNFINISHED})"
_NAMES[object_cache.FOLDER] = rf"{_STEM}\.bin"


class _Item(NamedTuple):
    """An entry, or the files of a build that is running or was killed."""

    path: Path  # Without a suffix.
    state: str  # "sound", "damaged" or "unfinished".
    files: list[Path]
    size: int
    used: float


def show() -> Report:
    folder, targets = _cache.folder(), defaultdict[str, list[_Item]](list)
    for item in _items(folder):
        targets[item.path.parent.name].append(item)
    counts = {name: _counts(items) for name, items in targets.items()}
    total = _counts([item for items in targets.values() for item in items])
    rows = [
        (name, *(f"{n:,}" for n in row.values()))
        for name, row in (counts | {"total": total}).items()
    ]
    data = {"folder": str(folder), "targets": counts, "total": total}
    return Report(data, [str(folder), *_table([("target", *total), *rows])])


def prune(older_than: float = math.inf, max_size: float = math.inf) -> Report:
    """Delete what is of no use, what has not been used for some seconds, and what does not fit."""
    now, items = time.time(), sorted(_items(_cache.folder()), key=lambda item: item.used)
    removed = [item for item in items if item.state != "sound" and _remove(item)]
    entries = [item for item in items if item.state == "sound"]
    size = sum(item.size for item in entries)
    for item in entries:
        idle = now - item.used
        in_use = item.path.parent.name == _EMULATOR and idle < _EMULATOR_LEASE_SECONDS
        if (idle > older_than or size > max_size) and not in_use and _remove(item):
            removed.append(item)
            size -= item.size
    left, gone = show(), _counts(removed)
    summary = ", ".join(f"{count:,} {name}" for name, count in gone.items())
    return Report(left.data | {"removed": gone}, [*left.lines, f"removed: {summary}"])


def _counts(items: list[_Item]) -> dict[str, int]:
    states = [item.state for item in items]
    return {
        "entries": states.count("sound"),
        "damaged": states.count("damaged"),
        "unfinished": states.count("unfinished"),
        "bytes": sum(item.size for item in items),
    }


def _items(folder: Path) -> list[_Item]:
    try:
        present = {path.name for path in folder.iterdir() if path.is_dir()}
        return [item for name in _NAMES if name in present for item in _items_in(folder / name)]
    except FileNotFoundError:
        return []
    except OSError as why:
        raise ArtifactError(f"cannot read the cache {folder}: {why}") from None


def _items_in(folder: Path) -> Iterator[_Item]:
    groups = defaultdict[tuple[str, bool], list[Path]](list)
    for path in sorted(folder.iterdir()):
        if name := re.fullmatch(_NAMES[folder.name], path.name):
            groups[name["stem"], bool(name.groupdict().get("unfinished"))].append(path)
    for (stem, unfinished), files in groups.items():
        with suppress(FileNotFoundError):  # Its build has ended, or another prune has taken it.
            facts = [path.lstat() for path in files]
            if all(stat.S_ISREG(f.st_mode) for f in facts):
                damaged = any(map(_is_damaged, files))
                state = "unfinished" if unfinished else "damaged" if damaged else "sound"
                size, used = sum(f.st_size for f in facts), max(f.st_mtime for f in facts)
                yield _Item(folder / stem, state, files, size, used)


def _is_damaged(file: Path) -> bool:
    """By the digest alone: a later release may share the cache, and its format is no damage."""
    if file.suffix == ".bin":
        return object_cache.read(file) is None
    return file.suffix == ".vmfb" and not archive.is_intact(file.read_bytes())


def _remove(item: _Item) -> bool:
    """Not the files of a running build. Entries need no lock, for which a full disk has no room."""
    lock = item.path.with_suffix(".lock")
    try:
        with shared_files.locked(lock, wait=False) if item.state == "unfinished" else nullcontext():
            for path in set(item.files) - {lock}:
                path.unlink(missing_ok=True)
    except TimeoutError:
        return False
    except OSError as why:
        raise ArtifactError(f"cannot prune the cache {_cache.folder()}: {why}") from None
    return True
