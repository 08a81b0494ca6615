"""Finds plug-ins, and the source that each one is made of."""

import hashlib
import importlib.metadata
import inspect
import re
from collections.abc import Callable
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any, NamedTuple

from kernmill.errors import SpecError

ENTRY_POINTS = "kernmill.plugins"


def import_installed() -> None:
    for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINTS), key=str):
        try:
            entry.load()
        except Exception as why:
            raise SpecError(
                f"the plug-in {entry.value} cannot be imported: {type(why).__name__}: {why}"
            ) from why


class Origin(NamedTuple):
    """Where a plug-in's function comes from."""

    name: str  # With its package's in front, so that no later op of ours can take it.
    module: str
    digest: str
    templates: dict[str, str]  # The text of those in the module's folder and below.


def origin_of(function: Callable[..., Any]) -> Origin:
    """The digest covers the top-level package, or else the module with what it uses beside it."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    if not (file := Path(names.get("__file__") or "").absolute()).is_file():
        raise SpecError(f"expected a function that is defined in a file, got {function!r}")
    if package := names.get("__package__"):
        root = file.parents[package.count(".")]
        paths = sorted(path for kind in ("py", "j2") for path in root.rglob(f"*.{kind}"))
        module = package if file.stem == "__init__" else f"{package}.{file.stem}"
    else:
        root, module = file.parent, file.stem
        (finder := ModuleFinder([str(root)])).run_script(str(file))
        paths = sorted(Path(found.__file__) for found in finder.modules.values() if found.__file__)  # type: ignore[attr-defined]
        paths += sorted(root.glob("*.j2"))
    texts = {path: _read(path, path.stat().st_mtime_ns) for path in paths if path.is_file()}
    listing = [(path.relative_to(root).as_posix(), digest) for path, (digest, _) in texts.items()]
    templates = {
        path.relative_to(file.parent).as_posix(): text
        for path, (_, text) in texts.items()
        if path.suffix == ".j2" and path.is_relative_to(file.parent)
    }
    name = re.sub(r"\W", "_", f"{module.partition('.')[0]}_{function.__name__}", flags=re.ASCII)
    digest = hashlib.sha256(str(listing).encode()).hexdigest()
    return Origin(name.lstrip("_0123456789"), module, digest, templates)


@cache
def _read(path: Path, changed: int) -> tuple[str, str]:
    """A file's digest, and its text if it is a template."""
    data = path.read_bytes().replace(b"\r\n", b"\n")
    text = data.decode(errors="replace") if path.suffix == ".j2" else ""
    return hashlib.sha256(data).hexdigest(), text
