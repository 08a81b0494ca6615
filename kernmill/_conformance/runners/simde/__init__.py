"""Runs AVX-512 and AMX kernels on a processor that has only AVX2.

An artifact holds its kernels' source. That is compiled again, with SIMDe for the intrinsics and
tiles.h for the tile instructions, then linked as before and run by the ordinary runtime.
"""

import dataclasses
import importlib.util
import io
import re
import sys
import zipfile
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from kernmill._conformance.runner import Runner
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.program import Program
from kernmill.targets import TARGETS, Target, host

_HOST = TARGETS["x86-avx2"]
_AVX512 = ("broadcast", "dpbf16", "dpbusd", "madd", "maddubs", "permutexvar", "shuffle")
_HEADERS = ("f16c", *(f"avx512/{name}" for name in _AVX512))
_PROGRAMS: dict[str, Program] = {}


def runner(target: Target) -> Runner | str | None:
    if "avx512f" not in target.features:
        return None
    if not host.cpu_features().issuperset(_HOST.features):
        return "its emulation needs AVX2"
    if not (folder := _folder()):
        return "SIMDe's headers (libsimde-dev) are not installed"
    if not (importlib.util.find_spec("ziglang") and importlib.util.find_spec("iree.compiler")):
        return "its emulation needs the compiler"
    text = (folder / "simde-common.h").read_text()
    version = ".".join(re.findall(r"#define SIMDE_VERSION_M\w+ (\d+)", text))
    tiles = " and a model of the tiles" if target.matrix_products else ""
    return Runner("emulated", f"SIMDe {version}{tiles}", run)


def run(artifact: Artifact, entry: str, values: Sequence[Any]) -> Any:
    if artifact.digest not in _PROGRAMS:
        _PROGRAMS[artifact.digest] = Program(_relinked(artifact), "cpu")
    return _PROGRAMS[artifact.digest].check(entry, values)(values)


def for_avx2(source: str) -> str:
    """A kernel's source, with the instructions that AVX2 lacks replaced."""
    source = re.sub(r"(?m)^#(define __IMMINTRIN_H|include <\w+intrin\.h>)\n", "", source)
    source = re.sub(r'asm( volatile)?\("" : "\+v".*?;', ";", source)  # Hints about registers.
    source = re.sub(r"(?ms)^struct Tiles \{.*?^\};\n", lambda _: _text("tiles.h"), source)
    includes = "".join(f'#include "{_folder()}/x86/{name}.h"\n' for name in _HEADERS)
    options = "#define SIMDE_NO_NATIVE\n#define SIMDE_ENABLE_NATIVE_ALIASES\n"
    return options + includes + _text("vectors.h") + source


@cache
def _folder() -> Path | None:
    places = (Path(prefix, "include", "simde") for prefix in (sys.prefix, "/usr/local", "/usr"))
    return next((place for place in places if place.is_dir()), None)


def _text(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text()


def _relinked(artifact: Artifact) -> Artifact:
    from kernmill.compiler.backend.link import link

    with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
        sources = [Path(name) for name in archive.namelist() if name.endswith(".cc")]
    kernels = {path.stem: for_avx2(artifact.member(path.as_posix()).decode()) for path in sources}
    module = artifact.member("kernmill/module.mlir").decode()
    vmfb, _, _ = link(module, kernels, artifact.manifest.entries, _HOST, lambda name, text: None)
    manifest = dataclasses.replace(artifact.manifest, features=_HOST.features)
    return Artifact.assemble(vmfb, manifest, {})
