"""Race kernmill against FlashInfer, cuDNN, cuBLAS and torch on one GPU."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kernmill as km
from benchmarks import suites
from benchmarks.cuda import host, model
from benchmarks.cuda.attention import attention
from benchmarks.cuda.gemm import linear, moe
from benchmarks.cuda.partition import stream_on
from benchmarks.cuda.timing import TOLERANCE, Row, race

_RAGGED = [8192, 4000, 2500, *[1100, 600, 300, 77] * 11, 1]
ROWS: dict[str, Callable[[str], Row]] = {
    **{
        f"decode {batch}x{length}": partial(attention, [length] * batch, False)
        for batch, length in ((1, 8192), (32, 2048), (128, 4096))
    },
    "decode ragged": partial(attention, _RAGGED, False),
    "decode fp8 128x4096": partial(attention, [4096] * 128, False, fp8=True),
    **{
        f"prefill {batch}x{length}": partial(attention, [length] * batch, True)
        for batch, length in ((1, 4096), (4, 2048))
    },
    **{
        f"{kind} M={m} N={n}": partial(linear, kind, m, n, 4096)
        for kind in ("int4", "int8", "fp8", "bf16")
        for n in (4096, 28672)
        for m in (1, 16, 256, 4096)
    },
    **{  # Another model's shapes: an MLP of 2560 x 9728.
        f"unswept {kind} M={m} N={n} K={k}": partial(linear, kind, m, n, k)
        for kind in ("int4", "bf16")
        for n, k in ((9728, 2560), (2560, 9728))
        for m in (4, 48, 700)
    },
    **{f"moe bf16 {tokens}": partial(moe, "bf16", tokens) for tokens in (1, 64, 2048)},
    **{f"moe {kind} 64": partial(moe, kind, 64) for kind in ("int4", "fp8")},
    **{name: make for rows in suites("benchmarks.cuda.suites") for name, make in rows.items()},
}


def _measure(name: str, row: Row, stream: torch.cuda.Stream) -> dict[str, Any]:
    timings, skipped = race(row, stream)
    ours, *peers = timings
    cells = [
        f"{t.name} {t.median:.1f}{'' if t.error < TOLERANCE else f' (WRONG: {t.error:.2g})'}"
        for t in timings
    ]
    cells += [f"{peer} skipped: {why}" for peer, why in skipped.items()]
    best = min((peer.median for peer in peers if peer.error < TOLERANCE), default=float("nan"))
    rates = f"{row.bytes / ours.median / 1e6:.2f} | {row.flops / ours.median / 1e6:.0f}"
    print(f"| {name} | {'; '.join(cells)} | {best / ours.median:.2f} | {rates} |", flush=True)
    times = {
        t.name: {"median_us": t.median, "min_us": min(t.microseconds), "error": t.error}
        for t in timings
    }
    return {"times": times, "skipped": skipped, "bytes": row.bytes, "flops": row.flops}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--sms", type=int, nargs="+", help="race each row on these counts of SMs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--precompile", metavar="TARGET", help="only fill the cache, for a machine with no compiler"
    )
    args = parser.parse_args()
    rows = {name: make for name, make in ROWS.items() if re.search(args.only, name)}
    with_host, with_model = (re.search(args.only, name) for name in ("host", "model"))
    torch.manual_seed(0)
    if args.precompile:
        with km.precompile(args.precompile):
            for make in rows.values():
                for name, contender in make("meta").contenders.items():
                    if name.startswith("kernmill"):
                        contender()()
            for call in host.calls("meta").values() if with_host else ():
                call()
            if with_model:
                model.sequences(model.random_model(), "meta")
        return

    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{results['gpu']}\n\n| Work | Median µs | Best peer / kernmill | TB/s | TFLOP/s |")
    print("|---|---|---|---|---|")
    streams = {f", on {n} SMs": stream_on(n) for n in args.sms or ()} or {"": torch.cuda.Stream()}
    results["rows"] = {}
    for name, make in rows.items():
        for where, stream in streams.items():
            results["rows"][name + where] = _measure(name + where, make("cuda"), stream)
    if with_host:
        results["host"] = {name: host.microseconds(c) for name, c in host.calls("cuda").items()}
        print("\n| Eager call | Wall µs |\n|---|---|")
        print("\n".join(f"| {name} | {time:.1f} |" for name, time in results["host"].items()))
    if with_model:
        results["model"] = model.tokens_per_second()
        print("\n| Decoding | Tokens/s |\n|---|---|")
        print("\n".join(f"| {name} | {rate:.0f} |" for name, rate in results["model"].items()))
    km.check_errors()
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
