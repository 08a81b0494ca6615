"""Finds and runs the programs inside pip's packages."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

from kernmill.errors import CompileError


def run(tool: str, *command: str | Path, **options: Any) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise CompileError(f"{tool} failed with status {done.returncode}:\n{done.stderr[:4000]}")


def zig_home() -> Path:
    package = importlib.util.find_spec("ziglang")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent


def zig(tool: str, *arguments: str | Path) -> None:
    """Run one of the LLVM tools that zig holds: clang or ld.lld."""
    run(tool, zig_home() / ("zig.exe" if sys.platform == "win32" else "zig"), tool, *arguments)
