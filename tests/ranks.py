"""Runs a function as each rank of a Gloo group, in processes of their own, over loopback."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from processes import HANG_SECONDS

# Ranks are forked from one process that has paid for the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "kernmill.distributed", "torch._dynamo", "kernmill.compiler.pipeline"]
)


def _main(function, rank, size, store, environment, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    patience = timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=size, rank=rank)
    function(rank, *arguments)
    dist.destroy_process_group()


def run(function, size, *arguments, statuses=None):
    """Calls `function(rank, *arguments)`. A rank's traceback goes to the error output."""
    expected, deadline = statuses or [0] * size, time.monotonic() + HANG_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        common = size, f"{folder}/store", dict(os.environ), arguments
        ranks = [_CONTEXT.Process(target=_main, args=(function, r, *common)) for r in range(size)]
        for rank in ranks:
            rank.start()
        try:
            while (ended := [rank.exitcode for rank in ranks]) != expected:
                pairs = zip(ended, expected, strict=True)
                assert all(status in (None, due) for status, due in pairs), f"statuses {ended}"
                assert time.monotonic() < deadline, f"a hang, with statuses {ended}"
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def inputs(size, shape, dtype=torch.float32, seed=0):
    """Every rank's tensor, which every rank can make."""
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator) * 30).to(dtype) for _ in range(size)]


def total(tensors):
    """In f32, in rank order, and rounded once."""
    first, *others = (tensor.float() for tensor in tensors)
    return sum(others, first).to(tensors[0].dtype)
