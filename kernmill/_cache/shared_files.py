"""Writes files that other processes read, and write too."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

# Only writers need it. Imported now, as it must not register its handlers while a fork waits.
with suppress(ImportError):
    import filelock  # noqa: F401


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock file, which is there only meanwhile. The lock dies with its process.

    Without `wait`, a lock that is taken is a `TimeoutError`.
    """
    from filelock import FileLock

    with FileLock(path, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def replace(files: Mapping[Path, bytes]) -> None:
    """Write all the files, or none. A reader sees each one whole, the old or the new.

    Nothing is renamed until all is on the disk. A kill may leave drafts, named `STEM.HEX.draft`.
    """
    drafts = {path: path.with_suffix(f".{uuid.uuid4().hex}.draft") for path in files}
    previous: dict[Path, bytes | None] = {}
    try:
        for path, data in files.items():
            with drafts[path].open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        if len(files) > 1:
            previous = {path: path.read_bytes() if path.exists() else None for path in files}
        for path, draft in drafts.items():
            os.replace(draft, path)
    except BaseException:
        for path, old in previous.items():
            if drafts[path].exists():
                break
            path.unlink() if old is None else replace({path: old})
        raise
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def drafts_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.stem}.{'[0-9a-f]' * 32}.draft"))
