"""The JIT cache, across processes, and `km.precompile`."""

import errno
import math
import multiprocessing
import os
import resource
import shutil
import signal
import stat
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import processes
import pytest
import torch
from stand_in_entries import ARTIFACT, entries, fetch, files

import kernmill as km
from kernmill import _cache, ops
from kernmill._cache import sources
from kernmill._cli import main
from kernmill._jit import eager
from kernmill._jit.sealed import Sealed
from kernmill.compiler import pipeline
from kernmill.runtime import progress
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import host, toolchain

CALLS = """
import sys, torch
import kernmill as km

@km.jit(dynamic={"x": {0: "tokens"}})
def activate(x, gain):
    shift = x.new_empty(16)
    shift[:] = 1
    return km.ops.silu_and_mul(x) * gain + shift

def calls(device, tokens):
    x = torch.ones(tokens, 32, device=device)
    weight = km.quantize(torch.ones(16, 32, device=device), "int8")
    return km.ops.linear(x, weight), activate(x, 2.0)
"""
RUN = f"""{CALLS}
for tokens in map(int, sys.argv[1:]):
    product, activated = calls("cpu", tokens)
    torch.testing.assert_close(product, torch.full((tokens, 16), 32.0))
    torch.testing.assert_close(activated, torch.full((tokens, 16), 2.4621172))
print(*{{"torch_mlir", "iree.compiler", "cuda.bindings.nvrtc"}} & set(sys.modules))
"""


SILU = 0.7310586  # Of 1.


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that was filled from meta tensors, and then moved."""
    folder = tmp_path_factory.mktemp("precompiled")
    program = f"""{CALLS}
with km.precompile("host", "cuda-sm90"):
    assert [(y.device.type, *y.shape) for y in calls("meta", 3)] == [("meta", 3, 16)] * 2
"""
    processes.python(program, KERNMILL_CACHE=folder / "before")
    return (folder / "before").rename(folder / "after")


def test_precompile_serves_later_calls_which_import_no_compiler(filled):
    assert len(entries(filled)) == 4 and len(entries(filled / "cuda-sm90")) == 2
    assert processes.python(RUN, 1, 50, KERNMILL_CACHE=filled, KERNMILL_JIT=0).split() == []


def test_a_parallel_precompile_builds_each_miss_once_and_together(cache, monkeypatch, caplog):
    def back_end(selections, target):
        together.wait(processes.HANG_SECONDS)
        built.append(selections[0].graph.name)
        return ARTIFACT

    def calls():
        x = torch.empty(3, 38, device="meta")
        with km.precompile("x86-generic", parallel=True) as needed:
            ops.silu_and_mul(x), ops.silu_and_mul(x[1:]), km.jit(lambda x: -x)(x)
            with torch.device("meta"):  # Which sends it through the dispatcher.
                torch.ops.kernmill.rms_norm(x)
            assert len(entries(cache)) == len(built)
        return needed

    built, together = [], threading.Barrier(3)
    monkeypatch.setattr(pipeline, "back_end", back_end)
    monkeypatch.setattr(host, "usable_cores", lambda: 3)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    assert calls() == calls() == set(entries(cache))
    assert sorted(built) == ["lambda", "rms_norm", "silu_and_mul"]
    assert "building [1/3] silu_and_mul(x: f32[rows0, 38]" in caplog.text


def test_a_wait_is_explained_once_it_is_long_even_if_its_builds_are_short(
    cache, monkeypatch, caplog
):
    monkeypatch.setattr(progress, "_ended", -math.inf)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 3600)
    fetch("first")
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(progress, "_began", progress._began - 3600)
    fetch("second"), fetch("first")
    assert caplog.messages == ["kernmill: building second() for x86-generic"]


def test_a_long_build_is_explained_while_it_runs(cache, monkeypatch):
    monkeypatch.setattr(progress, "_ended", -math.inf)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.05)
    logged = threading.Event()
    monkeypatch.setattr(progress._LOG, "warning", lambda *_: logged.set())
    assert fetch(build=lambda: logged.wait(processes.HANG_SECONDS) and ARTIFACT) is ARTIFACT


def test_a_forbidden_miss_names_its_call_in_one_line(cache):
    x = torch.ones(3, 34)
    fetch()
    km.forbid_compiling("the server has started")
    try:
        fetch()
        for function, call in (ops.silu_and_mul, "silu_and_mul"), (km.jit(lambda x: -x), "lambda"):
            line = rf"\A{call}\(x: f32\[\w+, 34\].* not in the cache .*: the server has started\Z"
            with pytest.raises(km.CompileError, match=line):
                function(x)
    finally:
        km.forbid_compiling(None)
    assert fetch("another") is ARTIFACT


def test_a_damaged_entry_is_rebuilt(filled, tmp_path):
    cache = shutil.copytree(filled, tmp_path / "cache", ignore=shutil.ignore_patterns("cuda-*"))
    damaged = entries(cache)[-1]
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert "torch_mlir" in processes.python(RUN, 2, KERNMILL_CACHE=cache)
    assert km.load(damaged).entries == ("linear",)


def test_of_eight_racing_processes_one_builds_and_all_succeed(cache, monkeypatch):
    builds, back_end, line = (
        multiprocessing.Value("i"),
        pipeline.back_end,
        multiprocessing.Barrier(8),
    )

    def counted(*args):
        with builds.get_lock():
            builds.value += 1
        return back_end(*args)

    def race():
        line.wait()
        torch.testing.assert_close(ops.silu_and_mul(torch.ones(2, 46)), torch.full((2, 23), SILU))

    monkeypatch.setattr(pipeline, "back_end", counted)
    for racer in [processes.fork(race) for _ in range(8)]:
        processes.join(racer)
    assert builds.value == 1 and len(files(cache)) == 1


def test_an_entry_for_avx512_is_never_loaded_with_avx2(cache, monkeypatch):
    with km.precompile("x86-avx512vnni"):
        ops.silu_and_mul(torch.empty(2, 34, device="meta"))
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-avx2")
    torch.testing.assert_close(ops.silu_and_mul(torch.ones(2, 34)), torch.full((2, 17), SILU))
    narrow, wide = entries(cache)
    assert Artifact.read(narrow).manifest.target == "x86-avx2" and narrow.name != wide.name

    shutil.copy(wide, narrow)
    monkeypatch.setattr(eager, "_PROGRAMS", {})
    with pytest.raises(km.ArtifactError, match=r"x86-avx512vnni needs .*avx512"):
        ops.silu_and_mul(torch.ones(3, 34))


def restamp(entry, tool, module=None):
    """As another version of a tool would have built it."""
    artifact = Artifact.read(entry)
    artifact.manifest.tools[tool] = "99.0"
    with warnings.catch_warnings(action="ignore"):  # Of two manifests, the later one counts.
        entry.write_bytes(Artifact.assemble(module or artifact.data, artifact.manifest, {}).data)
    assert Artifact.read(entry).manifest.tools[tool] == "99.0"


def test_entries_from_another_torch_just_work(filled, cache, monkeypatch):
    for entry in entries(shutil.copytree(filled, cache, ignore=shutil.ignore_patterns("cuda-*"))):
        restamp(entry, "torch")
    pretend_version(monkeypatch, "torch")
    monkeypatch.setenv("KERNMILL_JIT", "0")
    monkeypatch.setattr(sys, "argv", ["", "5"])
    exec(RUN, {})


def test_another_iree_has_its_own_entries(cache, monkeypatch):
    fetch()
    pretend_version(monkeypatch, "iree-base-runtime")
    fetch()
    assert len(entries(cache)) == 2


def test_an_entry_that_iree_cannot_load_names_both_versions(filled, cache, monkeypatch):
    for entry in entries(shutil.copytree(filled, cache, ignore=shutil.ignore_patterns("cuda-*"))):
        restamp(entry, "iree-base-compiler", bytes(256))
    monkeypatch.setattr(eager, "_PROGRAMS", {})
    with pytest.raises(km.ArtifactError, match=r"runtime [\d.]+ cannot load .* IREE 99\.0"):
        ops.linear(torch.ones(977, 32), km.quantize(torch.ones(16, 32), "int8"))


def pretend_version(monkeypatch, package):
    real = toolchain.version
    monkeypatch.setattr(toolchain, "version", lambda name: "7.0" if name == package else real(name))
    monkeypatch.setattr(_cache, "_generator_digest", _cache._generator_digest.__wrapped__)


@pytest.fixture
def copy_of_the_source(tmp_path, monkeypatch):
    """As the key sees it. No module is imported from there."""
    copies = {name: tmp_path / name for name in sources._FILES}
    for name, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(sources._FILES[name], copy)
    monkeypatch.setattr(sources, "_FILES", copies)
    monkeypatch.setattr(_cache, "_generator_digest", _cache._generator_digest.__wrapped__)
    return tmp_path / "kernmill"


def test_the_key_covers_every_module_and_template(cache, copy_of_the_source, monkeypatch):
    modules = [module for name, module in sys.modules.items() if name.startswith("kernmill.")]
    names = {m.__name__.replace(".", "/") + "/__init__" * hasattr(m, "__path__") for m in modules}
    assert {f"{name}.py" for name in names} <= set(sources._FILES)

    fetch()
    edited = "runtime/weights/tiling.py", "templates/cpu.cc.j2", "_jit/eager.py"
    for count, name in enumerate(edited, 2):
        with (copy_of_the_source / name).open("a") as file:
            file.write("\n")
        monkeypatch.setattr(sources, "_AS_IMPORTED", sources._stamps())  # As a restart would.
        fetch()
        assert len(entries(cache)) == count


def test_a_process_whose_source_has_changed_stores_nothing(cache, copy_of_the_source):
    (copy_of_the_source / "runtime/weights/tiling.py").unlink()
    with pytest.warns(UserWarning, match="not cached: restart Python"):
        assert fetch() == ARTIFACT
    assert not files(cache)


@pytest.mark.parametrize("kind", ["op", "jit", "sealed"])
def test_the_key_covers_the_plug_ins_of_the_ops_that_are_used(kind, cache, monkeypatch):
    def gate(x):
        return ops.silu_and_mul(x)

    def count(**plugins):
        monkeypatch.setattr(_cache, "PLUGINS", plugins)
        sealed = Sealed("gate", lambda part, x: gate(x), {}).bind(None)
        function = {"op": gate, "jit": km.jit(gate), "sealed": sealed}[kind]
        with km.precompile("host"):
            function(torch.empty(2, 32, device="meta"))
        return len(entries(cache))

    assert count() == count(acme_unused=["1"]) == 1
    assert count(silu_and_mul=["1"]) == 2 and count(silu_and_mul=["2"]) == 3


def test_a_lock_dies_with_its_owner_even_if_a_child_lives_on(cache):
    building, done = multiprocessing.Event(), multiprocessing.Semaphore(0)

    def stall():
        if not os.fork():
            building.set()
            done.acquire(timeout=2 * processes.HANG_SECONDS)
            os._exit(0)
        signal.pause()

    owner = processes.fork(fetch, "entry", stall)
    try:
        assert building.wait(processes.HANG_SECONDS)
        waiter = processes.fork(fetch)
        owner.kill()
        processes.join(waiter)
    finally:
        done.release()
    assert files(cache) == entries(cache) != []


def test_a_failed_build_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        fetch(build=lambda: 1 / 0)
    assert not files(cache)


def test_a_damaged_entry_that_may_not_be_rebuilt_is_named(cache, monkeypatch):
    fetch()
    entries(cache)[0].write_bytes(b"")
    monkeypatch.setenv("KERNMILL_JIT", "0")
    with pytest.raises(km.CompileError, match=r"entry-\w+\.vmfb: it is damaged.*JIT=0"):
        fetch()


def test_a_full_disk_is_named_and_leaves_nothing(cache, monkeypatch):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(km.CompileError, match=r"into the cache .*too large.*KERNMILL_CACHE"):
            fetch()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    processes.join(processes.fork(limited))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(km.CompileError, match=r"No space left.*kernmill cache prune"):
        fetch()
    assert not files(cache)


@pytest.mark.filterwarnings("error")
def test_a_read_only_cache_serves_what_it_has_and_names_what_it_lacks(monkeypatch):
    def deployed():
        if os.geteuid() == 0:
            os.setuid(65534)
        assert fetch(build=None) == ARTIFACT
        with pytest.raises(km.CompileError, match=r"other into .*Permission denied.*KERNMILL_CA"):
            fetch("other")
        assert main(["cache"]) == 0 and main(["cache", "prune", "--all"]) == 2

    with tempfile.TemporaryDirectory() as name:  # Nobody else can reach pytest's folders.
        monkeypatch.setenv("KERNMILL_CACHE", name)
        fetch()
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o555)
        processes.join(processes.fork(deployed))


def test_a_new_cache_is_private_whatever_the_umask(cache):
    processes.join(processes.fork(lambda: (os.umask(0), fetch())))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


@pytest.mark.parametrize("fault", ["any user can write to it", "it belongs to user 65534"])
def test_a_cache_that_others_can_write_is_pointed_out_once(fault, cache):
    cache.mkdir()
    if "any" in fault:
        cache.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(cache, 65534, -1)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.warns(UserWarning, match=f"code that this process runs, but {fault}") as seen:
        assert fetch() == fetch() == ARTIFACT
    assert len(seen) == 1


def test_an_unknown_home_is_named(monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", "~nobody-of-this-name/cache")
    with pytest.raises(km.CompileError, match="home folder that is unknown: set KERNMILL_CACHE"):
        fetch()


def test_meta_tensors_alone_compile_nothing(cache):
    weights, ids = ops.topk_softmax(torch.empty(5, 8, device="meta"), 2)
    assert (weights.shape, ids.dtype, ids.is_meta) == ((5, 2), torch.int32, True)
    assert not entries(cache)


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "file"))
    with pytest.raises(km.CompileError, match=r"into the cache .*file.*KERNMILL_CACHE"):
        ops.silu_and_mul(torch.zeros(2, 38))
