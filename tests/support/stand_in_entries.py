"""Fills the JIT cache without compiling, for tests of the cache itself."""

from pathlib import Path

from kernmill import _cache
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import TARGETS

ARTIFACT = Artifact.read(Path(__file__).parents[1] / "fixtures" / "format1" / "x86-generic.vmfb")


def fetch(name="entry", build=lambda: ARTIFACT, target="x86-generic"):
    return _cache.fetch(name, "()", TARGETS[target], build)


def entries(cache):
    return sorted(cache.rglob("*.vmfb"))


def files(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())
