"""Resident memory over a million calls with changing shapes: `python -m benchmarks.cpu.soak`.

Most calls take one of a few sizes, and one in ten any of thousands, so that every memo overflows
again and again. Each result is compared with torch's. Reading the memory takes Linux.
"""

import argparse
import random
from collections.abc import Callable

import torch
from torch import Tensor

import kernmill as km
from benchmarks.cpu.scaling import _resident
from kernmill import ops

_COMMON, _MOST, _WIDTH, _REPORTS = 64, 4096, 16, 10
Check = Callable[[int], bool]  # Makes one call at a size, and says whether its result is right.


def _integers(*shape: int) -> Tensor:
    """Small ones, whose sums are exact."""
    return torch.randint(-4, 5, shape).float()


def _product() -> Check:
    x, weight = _integers(_MOST, _WIDTH), _integers(_WIDTH, _WIDTH)
    expected = x @ weight.T
    return lambda n: torch.equal(ops.linear(x[:n], weight), expected[:n])


def _generated_code() -> Check:
    """It has no command list, so every call goes through IREE."""
    table, ids = _integers(50, _WIDTH), torch.randint(50, (_MOST,))
    lookup = km.jit(lambda table, ids: table[ids] + 1, dynamic={"ids": {0: "tokens"}})
    expected = table[ids] + 1
    return lambda n: torch.equal(lookup(table, ids[:n]), expected[:n])


def _attention_window() -> Check:
    """Its shapes stay, and an integer changes. With zero keys, it is a mean of the last values."""
    values = _integers(4, 16, 1, _WIDTH)
    rows, keys, q = values.flatten(0, 1), torch.zeros_like(values), torch.ones(1, 1, _WIDTH)
    table, lengths = torch.arange(4).int()[None], torch.tensor([len(rows)]).int()
    means = [rows[None, -n:].mean(1) for n in range(1, len(rows) + 1)]

    def check(n: int) -> bool:
        result = ops.paged_attention(q, keys, values, table, lengths, window=n)
        return torch.allclose(result, means[min(n, len(rows)) - 1], atol=1e-5)

    return check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    step = parser.parse_args().calls // _REPORTS
    torch.manual_seed(0)
    checks, draw = [_product(), _generated_code(), _attention_window()], random.Random(0)
    print("| Calls | Resident MiB |\n|---|---|")
    for report in range(1, _REPORTS + 1):
        for _ in range(step):
            size = draw.randint(1, _MOST if draw.random() < 0.1 else _COMMON)
            if not (check := draw.choice(checks))(size):
                raise SystemExit(f"{check.__qualname__} is wrong at size {size}")
        print(f"| {report * step:,} | {_resident('VmRSS') / 2**20:.1f} |", flush=True)


if __name__ == "__main__":
    main()
