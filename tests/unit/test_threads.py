"""CPU threads: torch's pool, IREE's workers, forks, and several Python threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import processes
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.runtime.workers import thread_map
from kernmill.targets import host

SETUP = """
import os, sys
import numpy as np
import kernmill as km

lib, random = km.load(sys.argv[1]), np.random.default_rng(0)
x, weight = (random.integers(-4, 5, (rows, 256)).astype("f") for rows in (200, 512))
expected = x.astype(int) @ weight.T.astype(int)

def works():
    return all(np.array_equal(lib.product(x[:n], weight), expected[:n]) for n in (1, 200))

def threads():
    return len(os.listdir("/proc/self/task"))

def works_after_a_fork():
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    os._exit(not works())
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    out = tmp_path_factory.mktemp("library")
    product = {"op": "linear", "x": "f32[tokens, 256]", "weight": "f32[512, 256]"}
    km.compile({"kernels": {"product": product}}, out=out)
    return out


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    km.set_num_threads(None)


def test_the_count_follows_torch_unless_it_is_set(library):
    lib, x, weight = km.load(library), torch.randn(200, 256), torch.randn(512, 256) / 16
    assert km.get_num_threads() == min(torch.get_num_threads(), host.core_quota() or 10**6)
    for count in (1, 5, 2):
        km.set_num_threads(count)
        assert km.get_num_threads() == count
        assert_close(lib.product(x, weight), x @ weight.T)
        assert torch.equal(lib.product(x, weight), lib.product(x, weight))


def test_a_quota_limits_the_default_count_beside_torch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(host, "core_quota", lambda: 3)
    assert km.get_num_threads() == 3
    km.set_num_threads(5)
    assert km.get_num_threads() == 5


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_the_tightest_quota_is_found(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.core_quota(str(tmp_path), str(tmp_path / "membership")) == cores


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "2", 10**6])
def test_a_wrong_count_is_refused(count):
    with pytest.raises(km.ArgumentError, match=f"count: expected .*got {count!r}"):
        km.set_num_threads(count)


def test_without_torch_kernels_run_on_irees_workers(library):
    program = """
km.set_num_threads(1)
before = threads()
assert works() and threads() == before
km.set_num_threads(5)
assert works() and threads() >= before + 5
assert works_after_a_fork() and works()
assert "torch" not in sys.modules
"""
    processes.python(SETUP + program, library)


def test_beside_torch_kernels_share_its_pool_and_survive_a_fork(library):
    program = """
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
before = threads()
assert works() and threads() == before
assert works_after_a_fork() and works()
"""
    processes.python(f"import torch{SETUP}{program}", library)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_kernels_share_a_preloaded_runtimes_pool_with_torch(library, tmp_path):
    """Under another name, torch's own runtime stands in for Intel's."""
    own = next(word for word in Path("/proc/self/maps").read_text().split() if "/libgomp" in word)
    (other := tmp_path / "other.so").write_bytes(
        Path(own).read_bytes().replace(b"libgomp", b"libcopy")
    )
    program = """
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
before = threads()
assert works() and threads() == before
"""
    processes.python(f"import torch{SETUP}{program}", library, LD_PRELOAD=other)


def test_a_child_may_be_the_first_to_load_a_library(library):
    program = """
import os, torch, kernmill
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
if child := os.fork():
    raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""
    processes.python(f"{program}{SETUP}assert works()", library)


def test_python_threads_share_an_entry_but_not_its_errors():
    table = torch.randn(4, 4096)
    lookup = km.jit(lambda table, ids: table[ids] + 1, dynamic={"ids": {0: "tokens"}})

    def work(row):
        for count in range(1, 60):
            ids = torch.full((count,), row)
            if row < len(table):
                assert torch.equal(lookup(table, ids), table[ids] + 1)
            else:
                with pytest.raises(km.ArgumentError, match="out of that range"):
                    lookup(table, ids)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))


def test_eight_threads_may_compile_and_pack_at_once():
    x, weight = torch.randn(2, 64), km.quantize(torch.randn(16, 64) / 8, "int8")
    expected, line = x @ weight.dequantize().T, threading.Barrier(8)

    def work(number):
        line.wait()
        assert_close(ops.linear(x, weight), expected)
        assert_close(km.jit(lambda x: x * number)(x), x * number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [2, 3] * 4))


def test_a_trace_in_one_thread_does_not_send_another_to_eager_torch():
    x, runs = torch.ones(4), []
    tracing, resume = threading.Event(), threading.Event()

    @km.jit
    def warm(x):
        if not is_tracing():
            runs.append(x)
        return x + 1

    @km.jit
    def held(x):
        tracing.set()
        resume.wait(processes.HANG_SECONDS)
        return x + 1

    warm(x)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(held, x)
        try:
            assert tracing.wait(processes.HANG_SECONDS)
            assert warm(x).tolist() == [2] * 4 and not runs
        finally:
            resume.set()
        assert other.result().tolist() == [2] * 4


def test_a_thread_that_outlives_the_main_one_may_pack_trace_and_compile(tmp_path):
    program = """
import threading, torch, kernmill as km

def serve():
    threading.main_thread().join()
    x, weight = torch.randn(2, 64), km.quantize(torch.randn(16, 64) / 8, "int8")
    found = km.jit(lambda x, weight: km.ops.linear(x, weight) + 1)(x, weight)
    torch.testing.assert_close(found, x @ weight.dequantize().T + 1)
    print("served")

threading.Thread(target=serve).start()
"""
    output, errors = processes.finish(
        processes.start(sys.executable, "-c", program, KERNMILL_CACHE=tmp_path)
    )
    assert output == "served\n", errors


def test_a_failed_job_drops_those_that_have_not_started():
    ran = []
    assert thread_map(abs, range(0, -50, -1), threads=4) == list(range(50))
    with pytest.raises(ZeroDivisionError):
        thread_map(lambda number: ran.append(1 / number), [1, 0, 2], threads=1)
    assert ran == [1]
