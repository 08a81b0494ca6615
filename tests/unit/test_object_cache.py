"""The object cache, and that a build repeats byte for byte."""

import json
import os
import stat
import sys

import processes
import pytest
from stand_in_entries import files

import kernmill as km
from kernmill._cli import main
from kernmill.targets import TARGETS, toolchain
from kernmill.targets.toolchain import object_cache, programs

SPEC = {"kernels": {"gate": {"op": "silu_and_mul", "x": "f32[tokens, 32]"}}}
SOURCE = 'extern "C" int answer() { return 42; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KERNMILL_OBJECT_CACHE")
    return tmp_path / "cache"


@pytest.fixture
def tools(monkeypatch):
    """Those that have run since it was last cleared."""
    ran, run = [], programs.run
    monkeypatch.setattr(programs, "run", lambda *a, **k: ran.append(a[0]) or run(*a, **k))
    return ran


def build(out):
    return km.compile(SPEC, targets="x86-generic", out=out)[0].read_bytes()


def test_a_second_build_runs_no_compiler_unless_the_cache_is_damaged(cache, tools, tmp_path):
    first = build(tmp_path)
    assert (
        tools == ["clang"] * 2 + ["iree-compile"] * 2
        and stat.S_IMODE(cache.stat().st_mode) == 0o700
    )
    assert build(tmp_path) == first and len(tools) == 4

    linked, *_, kernel = files(cache)
    linked.write_bytes(kernel.read_bytes())  # Whole, but another's.
    kernel.write_bytes(kernel.read_bytes()[:100])
    assert build(tmp_path) == first and len(tools) == 6
    assert build(tmp_path) == first and len(tools) == 6


@pytest.mark.parametrize("change", ["source", "target", "flags", "version"])
def test_a_kernels_key_covers(change, cache, tools, monkeypatch):
    source, target = SOURCE, "x86-generic"
    toolchain.compile_kernel(source, TARGETS[target])
    match change:
        case "source":
            source = source.replace("42", "43")
        case "target":
            target = "x86-avx2"
        case "flags":
            edited = toolchain._DRIVERS["cpu"].replace('"-O2"', '"-O3"')
            monkeypatch.setitem(toolchain._DRIVERS, "cpu", edited)
        case "version":
            monkeypatch.setattr(toolchain, "version", lambda package: "99")
    toolchain.compile_kernel(source, TARGETS[target])
    assert tools == ["clang"] * 2


def test_irees_key_covers_its_files_flags_and_version(cache, tools, monkeypatch):
    def runs(target="x86-generic", *flags, kernel=b"", module=b"module {}"):
        tools.clear()
        given, arguments = {"in.mlir": module, "kernel.o": kernel}, ("in.mlir", "-o", "out.mlir")
        made = toolchain.iree_compile(
            TARGETS[target], given, *arguments, "--compile-to=abi", *flags
        )
        assert list(made) == ["out.mlir"]
        return bool(tools)

    assert runs() and not runs()
    assert runs(kernel=b"1") and runs(module=b"module @other {}")
    assert runs("x86-avx2") and runs("x86-generic", "--verify=false")
    monkeypatch.setattr(toolchain, "version", lambda package: "99")
    assert runs()


def test_a_failure_is_not_kept(cache):
    with pytest.raises(km.CompileError, match="clang failed"):
        toolchain.compile_kernel("not C++", TARGETS["x86-generic"])
    assert not files(cache)


@pytest.mark.parametrize("folder", ["{}/file/cache", "{}/loop", "~nobody-of-this-name/cache"])
def test_a_library_builds_without_a_usable_cache(folder, cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("KERNMILL_CACHE", folder.format(tmp_path))
    build(tmp_path)
    assert km.load(tmp_path / "x86-generic.vmfb").entries == ("gate",)


def test_racing_writers_and_prunes_never_give_a_wrong_object(cache):
    def race():
        for number in range(200):
            data = bytes([number % 3]) * 100_000
            assert object_cache.fetch("kernel", number % 3, lambda data=data: data) == data

    racers = [processes.fork(race) for _ in range(3)]
    while any(racer.is_alive() for racer in racers):
        assert main(["cache", "prune", "--all"]) == 0
    for racer in racers:
        processes.join(racer)


def test_the_command_shows_and_prunes_objects(cache, capsys):
    def report(*arguments):
        assert main(["cache", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for name in ("damaged", "old", "used"):
        object_cache.fetch(name, (), lambda: b"code")
    damaged, old, used = files(cache)
    damaged.write_bytes(b"")
    for path in (old, used):
        os.utime(path, (0, 0))
    assert object_cache.fetch("used", (), None) == b"code"
    counts = {"entries": 2, "damaged": 1, "unfinished": 0, "bytes": 2 * used.stat().st_size}
    assert report()["targets"] == {"objects": counts}
    assert report("prune", "--older-than", "1d")["removed"]["entries"] == 1
    assert files(cache) == [used]


def test_objects_that_others_can_write_are_pointed_out(cache):
    object_cache.fetch("kernel", (), lambda: b"code")
    cache.chmod(0o777)
    with pytest.warns(UserWarning, match="any user can write to it"):
        object_cache.fetch("kernel", (), None)


REPEATED = """
from kernmill import ops

def block(x, weight):
    return x + ops.rms_norm(x, weight).tanh()

kernels = {"block": {"op": block, "x": "f16[tokens, 64]", "weight": "f16[64]"}}
"""


@pytest.mark.targets
def test_the_same_input_gives_the_same_bytes(tmp_path):
    targets = ["x86-avx2", "arm-neon", "cuda-sm90", "hip-gfx942", "vulkan", "metal"]

    def built(seed, order):
        (folder := tmp_path / str(seed)).mkdir()
        (folder / "spec.py").write_text(REPEATED)
        caches = dict.fromkeys(["KERNMILL_CACHE", "KERNMILL_OBJECT_CACHE", "TMPDIR"], folder)
        command = sys.executable, "-m", "kernmill", "compile", folder / "spec.py"
        options = "--target", ",".join(order)
        processes.run(*command, *options, cwd=folder, PYTHONHASHSEED=seed, **caches)
        return {path.stem: path.read_bytes() for path in (folder / "dist").iterdir()}

    first, second = built(1, targets), built(2, reversed(targets))
    assert [target for target in targets if first[target] != second[target]] == []
