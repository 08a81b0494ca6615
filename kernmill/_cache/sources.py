"""The package's own source, as a part of the cache's key.

It is all of it, so that no file that shapes code can be forgotten. An edit that shapes none costs
little, since the object cache then has what the compilers made.
"""

import hashlib
from importlib.util import find_spec
from pathlib import Path

from kernmill._clone import SUBPACKAGES


def _files() -> dict[str, Path]:
    """By their paths in an installation, which a clone's therefore share a cache with."""
    found = {}
    for package in ("kernmill", *SUBPACKAGES):
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).parent
        for path in folder.rglob("[!.]*"):
            if path.suffix in (".py", ".j2"):
                found[Path(*package.split("."), path.relative_to(folder)).as_posix()] = path
    return dict(sorted(found.items()))


def _stamps() -> list[object]:
    return [path.exists() and path.stat().st_mtime_ns for path in _FILES.values()]


_FILES = _files()
_AS_IMPORTED = _stamps()


def digest() -> str:
    total = hashlib.sha256()
    for name, path in _FILES.items():
        text = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b""
        total.update(f"{name} {len(text)}\n".encode() + text)
    return total.hexdigest()


def have_changed() -> bool:
    """If so, the process may be running old modules on new templates, which no digest describes."""
    return _stamps() != _AS_IMPORTED
