"""The collectives beside Gloo's, among CPU processes: `python -m benchmarks.collectives`."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from kernmill import distributed
from kernmill.runtime.dtypes import short_name

SIZES = (8 << 10, 64 << 10, 1 << 20, 8 << 20)
ROUNDS, CALLS = 5, 20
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


def _microseconds(call: Call) -> torch.Tensor:
    """Of each of a round's calls, on the rank where it took longest."""
    dist.barrier()
    call()  # The ranks leave a barrier further apart than a small call takes.
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    dist.all_reduce(slowest := torch.tensor(times), dist.ReduceOp.MAX)
    return slowest


def _rank(rank: int, ranks: int, store: str) -> None:
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    rows = (all_reduce, torch.float32), (all_reduce, torch.bfloat16), (all_gather, torch.bfloat16)
    for collective, dtype in rows:
        for size in SIZES:
            calls = collective(torch.randn(size // dtype.itemsize).to(dtype))
            rounds = [torch.stack([_microseconds(call) for call in calls]) for _ in range(ROUNDS)]
            ours, gloo = torch.cat(rounds, 1)
            median, best = ours.median(), gloo.quantile(0.1)
            if rank == 0:
                print(
                    f"| `{collective.__name__}` | {short_name(dtype)} | {size >> 10} | {median:.0f}"
                    f" | {gloo.median():.0f} | {best:.0f} | {best / median:.1f} |",
                    flush=True,
                )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="each needs a core")
    ranks = parser.parse_args().ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| Call | dtype | KiB a rank | kernmill, µs | Gloo, µs | Gloo's fastest tenth | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"{folder}/store"
        torch.multiprocessing.spawn(_rank, arguments, ranks)


if __name__ == "__main__":
    main()
