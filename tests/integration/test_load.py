"""Under load: eight threads, forks, Ctrl-C, the interpreter's exit, and endless new shapes."""

import gc
import os
import signal
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import processes
import pytest
import torch
from stand_in_entries import files

import kernmill as km
from kernmill.compiler import pipeline
from kernmill.runtime import forks, threads
from kernmill.runtime.call import memo
from kernmill.runtime.executors import iree_cpu

RANDOM = np.random.default_rng(0)
X, WEIGHT = (RANDOM.integers(-4, 5, (rows, 64)).astype("f") for rows in (400, 256))
PRODUCT = X.astype(int) @ WEIGHT.T.astype(int)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    table = {"table": "f32[400, 64]", "ids": "i64[tokens]"}
    kernels = {
        "product": {"op": "linear", "x": "f32[tokens, 64]", "weight": "f32[256, 64]"},
        "replayed": {"op": lambda table, ids: table[ids], **table},
        "generated": {"op": lambda table, ids: table[ids] + 1, "kernel": "generated", **table},
    }
    return km.compile({"kernels": kernels}, out=tmp_path_factory.mktemp("library"))[0]


@pytest.fixture(params=["torch's pool", "IREE's workers"])
def lib(request, folder, monkeypatch):
    monkeypatch.setattr(threads, "_forked", request.param == "IREE's workers")
    monkeypatch.setattr(threads, "_requested", 2)
    return km.load(folder)


def check(lib, tokens):
    assert np.array_equal(lib.product(X[:tokens], WEIGHT), PRODUCT[:tokens])
    assert np.array_equal(lib.replayed(X, np.arange(tokens)), X[:tokens])
    assert np.array_equal(lib.generated(X, np.arange(tokens)), X[:tokens] + 1)


def test_eight_threads_keep_their_shapes_and_errors_while_the_count_changes(lib):
    line = threading.Barrier(8)

    def work(number):
        line.wait()
        for step in range(20):
            check(lib, 1 + number * step)
            if number % 2:
                with pytest.raises(km.ArgumentError, match="out of that range"):
                    (lib.replayed if step % 2 else lib.generated)(X, np.full(step + 1, len(X)))

    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(work, number) for number in range(8)]
        while wait(jobs, timeout=0.001).not_done:
            km.set_num_threads(km.get_num_threads() % 3 + 1)
    assert [job.result() for job in jobs] == [None] * 8


@contextmanager
def meanwhile(function, count=1):
    """Other threads call `function(stop)` until `stop` is set."""

    def repeat():
        while not stop.is_set():
            function(stop)

    stop = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        jobs = [pool.submit(repeat) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
    for job in jobs:
        job.result()


@pytest.mark.parametrize("count", [1, 2])
def test_a_fork_amid_other_threads_calls(lib, count):
    km.set_num_threads(count)
    with meanwhile(lambda stop: check(lib, 400), count=3):
        for tokens in range(1, 6):
            processes.join(processes.fork(check, lib, tokens))


def test_a_child_calls_and_compiles_though_another_thread_held_every_lock():
    x, held = torch.ones(2, 32), threading.Event()
    linear = km.jit(lambda x, weight: km.ops.linear(x, weight))

    def hold(stop):
        with ExitStack() as stack:
            for lock in list(forks._LOCKS):
                stack.enter_context(lock)
            held.set()
            stop.wait()

    def child():
        assert linear(x, km.quantize(torch.ones(16, 32), "int8")).unique().tolist() == [32]

    with meanwhile(hold):
        assert held.wait(processes.HANG_SECONDS)
        processes.join(processes.fork(child))


def test_a_fork_waits_for_a_trace_which_has_torch_patched(monkeypatch):
    monkeypatch.setattr(forks, "_PATIENCE_SECONDS", processes.HANG_SECONDS)
    x, tracing, plain = torch.ones(3), threading.Event(), torch.nn.Module.__call__

    @km.jit
    def slow(x):
        tracing.set()
        time.sleep(0.3)
        return x + 1

    def child():
        assert torch.nn.Module.__call__ is plain and slow(x).tolist() == [2] * 3

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(slow, x)
        assert tracing.wait(processes.HANG_SECONDS)
        processes.join(processes.fork(child))
    assert other.result().tolist() == [2] * 3


def test_ctrl_c_during_calls_leaves_nothing_behind(folder):
    def interrupted():
        lib = km.load(folder)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        wild = np.full(4000, len(X))
        for attempt in range(60):
            km.set_num_threads(1 + attempt % 2)
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (attempt + 1))
                while True:
                    with suppress(km.ArgumentError):
                        (lib.replayed if attempt % 3 else lib.generated)(X, wild)
            check(lib, 6 * attempt + 1)

    processes.join(processes.fork(interrupted))


def test_ctrl_c_during_a_build_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    stages, link = ["trace", "link"], pipeline.link

    def interrupt(stage):
        if stage in stages:
            stages.remove(stage)
            os.kill(os.getpid(), signal.SIGINT)

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        function = km.jit(lambda x: interrupt("trace") or x + 1)
        while stages:
            with pytest.raises(KeyboardInterrupt):
                function(torch.ones(3))
            assert not files(tmp_path)
        assert function(torch.ones(3)).tolist() == [2] * 3

    monkeypatch.setattr(pipeline, "link", lambda *args: interrupt("link") or link(*args))
    processes.join(processes.fork(child))


@pytest.mark.parametrize("count", [1, 3])
def test_a_process_and_its_child_exit_cleanly_amid_daemons_calls(folder, count):
    program = """
        import os, sys, threading
        import numpy as np
        import kernmill as km

        km.set_num_threads(int(sys.argv[2]))
        lib, x, weight = km.load(sys.argv[1]), np.ones((4000, 64), "f"), np.ones((256, 64), "f")
        running = threading.Semaphore(0)

        def serve(call):
            while True:
                call()
                running.release()

        ids = np.zeros(4000, int)
        for call in (lambda: lib.product(x, weight), lambda: lib.generated(x[:400], ids)):
            threading.Thread(target=serve, args=[call], daemon=True).start()
        for _ in range(20):
            running.acquire()
        assert lib.product(x, weight).min() == 64
        assert not (child := os.fork()) or os.waitpid(child, 0)[1] == 0
        assert lib.product(x, weight).min() == 64
    """
    command = sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)
    assert processes.finish(processes.start(*command, folder, count)) == ("", "")


def alive(kind):
    gc.collect()
    return sum(type(thing) is kind for thing in gc.get_objects())


def test_what_is_kept_for_shapes_and_addresses_is_bounded(lib, monkeypatch):
    monkeypatch.setattr(memo, "_CAPACITY", 8)
    monkeypatch.setattr(iree_cpu, "_REMEMBERED_INTEGERS", 100)
    before = alive(iree_cpu._Call)
    for tokens in range(1, 101):
        check(lib, tokens)
    assert alive(iree_cpu._Call) - before < 50  # Of 300.
