"""Runs a function as each rank of a Gloo group, in processes of their own, over loopback."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from processes import HANG_SECONDS

import kernmill as km

# Ranks are forked from one process that has paid for the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "kernmill.distributed", "torch._dynamo", "kernmill.compiler.pipeline"]
)


def _main(environment, function, *arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    km.set_num_threads(1)
    function(*arguments)


def _rank(store, size, function, rank, *arguments):
    patience = timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=size, rank=rank)
    function(rank, *arguments)
    dist.destroy_process_group()


def _complete(calls, expected):
    """A process's traceback goes to the error output."""
    started = [_CONTEXT.Process(target=_main, args=(dict(os.environ), *call)) for call in calls]
    deadline = time.monotonic() + HANG_SECONDS
    for process in started:
        process.start()
    try:
        while (ended := [process.exitcode for process in started]) != expected:
            pairs = zip(ended, expected, strict=True)
            assert all(status in (None, due) for status, due in pairs), f"statuses {ended}"
            assert time.monotonic() < deadline, f"a hang, with statuses {ended}"
            time.sleep(0.05)
    finally:
        for process in started:
            process.kill()
            process.join()


def run(function, size, *arguments, statuses=None):
    """Calls `function(rank, *arguments)` on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        calls = [(_rank, f"{folder}/store", size, function, r, *arguments) for r in range(size)]
        _complete(calls, statuses or [0] * size)


def alone(function, *arguments):
    """Calls a function in a process of its own, without a group."""
    _complete([(function, *arguments)], [0])


def inputs(size, shape, dtype=torch.float32, seed=0):
    """Every rank's tensor, which every rank can make."""
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator) * 30).to(dtype) for _ in range(size)]


def total(tensors):
    """In f32, in rank order, and rounded once."""
    first, *others = (tensor.float() for tensor in tensors)
    return sum(others, first).to(tensors[0].dtype)
