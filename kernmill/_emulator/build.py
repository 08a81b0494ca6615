"""Compiles the machine and each kernel once, into the cache folder."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from kernmill import _cache
from kernmill.targets import Target
from kernmill.targets.toolchain import object_cache
from kernmill.templates.render import environment

HERE = Path(__file__).parent
_GXX = (
    *("g++", "-std=c++17", "-pipe", "-w", "-fno-strict-aliasing", "-fno-omit-frame-pointer"),
    *("-fno-exceptions", "-fno-threadsafe-statics", f"-I{HERE}"),
)
# Unoptimized, so that no access is dropped and no call is duplicated.
_KERNEL_FLAGS = (
    *("-O0", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"),
    *("--param=asan-use-after-return=0", "--param=asan-instrumentation-with-call-threshold=0"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-nostdlib"),
)
_MACHINE_FLAGS = ("-O2", "-fno-builtin-memmove", "-rdynamic", "-Wl,--no-as-needed")
_MOST_SECONDS = 900  # Of one run. The cases take seconds.
_MACROS = re.compile(r"(?m)^#define (INLINE|OUTLINED|UNROLL|SHARED|KERNEL)\b.*\n")
_STATIC_SHARED = re.compile(r"(?m)^( *SHARED [^;,]*?)(\w+)(\[[^;,]*\])?;")


class Failure(Exception):
    """The kernel did what a GPU must not, or is not C++ that the emulator can compile."""


def obstacle() -> str | None:
    """Why the emulator cannot run on this host."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator needs x86-64 Linux"
    if not shutil.which("g++"):
        return "the emulator needs g++, which is not installed"
    version, sanitizer = _compiler()
    if int(version.partition(".")[0]) < 12:
        return f"the emulator needs g++ 12 or later, not {version}"
    return None if sanitizer.is_absolute() else "the emulator needs libasan, which is not installed"


def execute(*command: str | Path, given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} did not end within {_MOST_SECONDS} s") from None
    if done.returncode:
        raise Failure(f"status {done.returncode}: {done.stderr.decode(errors='replace')[:4000]}")
    return done.stdout


def machine() -> Path:
    def make(program: Path) -> None:
        sources = sorted(HERE.glob("*.cc"))
        execute(*_GXX, *_MACHINE_FLAGS, "-lasan", "-lubsan", *sources, "-o", program)

    return _made("machine", _texts(HERE, "*.h", "*.cc"), make)


def kernel(name: str, source: str) -> Path:
    """A library for the machine to load, from what `for_host` gave."""
    source = f'#include "machine.h"\n{source}\nENTRY(km::{name})\n'

    def make(library: Path) -> None:
        text = library.with_suffix(".cc")  # It stays, since the sanitizers' reports cite it.
        text.write_text(source)
        execute(*_GXX, *_KERNEL_FLAGS, text, "-o", library)

    anonymous = re.sub(r"\A(.*\n)//.*", r"\1", source).replace(name, "")  # Targets may then share.
    return _made(name.rpartition("_")[0], _texts(HERE, "*.h") + anonymous, make)


def for_host(source: str, target: Target) -> str:
    """A kernel's source, with the machine in the place of the GPU.

    NVIDIA's primitives are assembly, and are replaced. AMD's stay, and get their builtins.
    """
    if target.device == "hip":
        source = _MACROS.sub("", source).replace("\n", f"\n{_stand_in(target)}", 1)
    elif (real := _primitives(target)) in source:
        source = source.replace(real, _stand_in(target))
    else:
        raise Failure("the kernel was made from other primitives than this release has")
    return _STATIC_SHARED.sub(r"\1\2_declared\3; ON_HEAP(\2);", source)


@cache
def _primitives(target: Target) -> str:
    return environment().get_template(f"isa/{target.isa}/primitives.h.j2").render(target=target)


@cache
def _stand_in(target: Target) -> str:
    text = (HERE / f"{target.device}.h.j2").read_text()
    return environment().from_string(text).render(target=target)


@cache
def _compiler() -> tuple[str, Path]:
    version = execute("g++", "-dumpfullversion", "-dumpversion").decode().strip()
    return version, Path(execute("g++", "-print-file-name=libasan.so").decode().strip())


@cache
def _texts(folder: Path, *patterns: str) -> str:
    paths = sorted(path for pattern in ("build.py", *patterns) for path in folder.glob(pattern))
    return _compiler()[0] + "".join(path.read_text() for path in paths)


def _made(stem: str, inputs: str, make: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    path = _cache.folder() / "emulator" / f"{stem}-{digest[:32]}"
    if not path.exists():
        with _cache.building(path):
            if not path.exists():
                make(draft := path.with_suffix(".draft"))
                os.replace(draft, path)
    object_cache.note_use(path)
    return path.absolute()
