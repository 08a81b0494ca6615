"""Reads the files of a spec: TOML, and Python with the modules that lie beside it."""

import importlib.util
import json
import runpy
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernmill.errors import SpecError

MAX_BYTES = 4 << 20
_NEIGHBOURS: dict[str, tuple[Path, Path, int]] = {}  # By module: its spec's folder, file and time.


def read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as why:
        raise SpecError(f"cannot be read: {getattr(why, 'strerror', why)}") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"expected a file of at most {MAX_BYTES >> 20} MiB")
    if path.suffix.lower() == ".py":
        if "kernels" not in (names := run(path)):
            raise SpecError("expected it to define a dict named `kernels`")
        return {"kernels": names["kernels"]}
    try:
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeError as why:
        raise SpecError(f"expected text in UTF-8: {why}") from None
    except (ValueError, RecursionError) as why:
        raise SpecError(f"is not valid TOML: {why}") from None


def run(path: Path) -> Mapping[str, Any]:
    """The names that a Python file defines. It may import the modules beside it."""
    folder = path.absolute().parent
    _forget_stale_neighbours(folder)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as why:
        raise SpecError(f"cannot run {path}: {type(why).__name__}: {why}") from why
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            if (top := name.partition(".")[0]) not in before and _holds(folder, top):
                file = Path(getattr(sys.modules[name], "__file__", None) or folder / top)
                if file.is_relative_to(folder):
                    _NEIGHBOURS[name] = folder, file, _changed(file)


def _forget_stale_neighbours(folder: Path) -> None:
    """Or Python would keep an edited helper's old code, or another spec's helper of its name."""
    stale = {
        home
        for name, (home, file, changed) in _NEIGHBOURS.items()
        if _changed(file) != changed or (home != folder and _holds(folder, name.partition(".")[0]))
    }
    for name in [name for name, (home, _, _) in _NEIGHBOURS.items() if home in stale]:
        _, file, changed = _NEIGHBOURS.pop(name)
        sys.modules.pop(name, None)
        if _changed(file) != changed:  # Bytecode knows its source's time only to the second.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
    importlib.invalidate_caches()


def _holds(folder: Path, module: str) -> bool:
    return (folder / f"{module}.py").is_file() or (folder / module).is_dir()


def _changed(file: Path) -> int:
    return file.stat().st_mtime_ns if file.is_file() else 0
