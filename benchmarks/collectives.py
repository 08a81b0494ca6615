"""The collectives beside Gloo's, among CPU processes: `python -m benchmarks.collectives`."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from kernmill import distributed

SIZES = (8 << 10, 64 << 10, 1 << 20, 8 << 20)
ROUNDS, ROUND_SECONDS = 7, 0.04
Call = Callable[[], object]


def all_reduce(x: torch.Tensor) -> tuple[Call, Call]:
    """Both work in place. Zeros then keep the sums finite."""
    exact = x.double()
    dist.all_reduce(exact)
    torch.testing.assert_close(distributed.all_reduce(x), exact.to(x.dtype))
    return partial(distributed.all_reduce, x.zero_()), partial(dist.all_reduce, x)


def all_gather(x: torch.Tensor) -> tuple[Call, Call]:
    ours, theirs = x.new_empty(2, dist.get_world_size() * len(x)).unbind()
    parts = list(theirs.split(len(x)))
    calls = partial(distributed.all_gather, x, out=ours), partial(dist.all_gather, parts, x)
    for call in calls:
        call()
    assert torch.equal(ours, theirs)
    return calls


def _seconds(call: Call, count: int) -> float:
    """For each call, on the slowest rank."""
    dist.barrier()
    call()  # The ranks leave a barrier further apart than a small call takes.
    start = time.perf_counter()
    for _ in range(count):
        call()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / count


def _race(*calls: Call) -> list[list[float]]:
    counts = [max(3, int(ROUND_SECONDS / _seconds(call, 3))) for call in calls]
    rounds = [list(map(_seconds, calls, counts)) for _ in range(ROUNDS)]
    return [[1e6 * seconds for seconds in own] for own in zip(*rounds, strict=True)]


def _rank(rank: int, ranks: int, store: str) -> None:
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    rows = (all_reduce, torch.float32), (all_reduce, torch.bfloat16), (all_gather, torch.bfloat16)
    for collective, dtype in rows:
        for size in SIZES:
            ours, gloo = _race(*collective(torch.randn(size // dtype.itemsize).to(dtype)))
            median, other = statistics.median(ours), statistics.median(gloo)
            if rank == 0:
                print(
                    f"| `{collective.__name__}` | {str(dtype).removeprefix('torch.')}"
                    f" | {size >> 10} | {median:.1f} | {other:.0f} | {other / median:.1f}"
                    f" | {min(gloo) / max(ours):.1f} |",
                    flush=True,
                )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="each needs a core")
    ranks = parser.parse_args().ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| Call | dtype | KiB a rank | kernmill, µs | Gloo, µs | Ratio | Least ratio |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"{folder}/store"
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
