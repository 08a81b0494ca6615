"""Finds and runs disassemblers."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from kernmill._conformance.runner import CannotRun


@cache
def llvm(tool: str) -> str:
    """The newest llvm-objdump, say. Distributions put the version in its name."""
    names = (*(f"llvm-{tool}-{version}" for version in range(30, 13, -1)), f"llvm-{tool}")
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise CannotRun(f"llvm-{tool} is not installed")


def output(*command: str, of: bytes) -> str:
    """What a command prints about a file with this content."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "code")).write_bytes(of)
        done = subprocess.run([*command, file], capture_output=True, text=True)
    if done.returncode:
        raise CannotRun(f"{Path(command[0]).name} cannot read it: {done.stderr.strip()[:300]}")
    return done.stdout
