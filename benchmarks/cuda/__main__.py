"""Race kernmill against the kernels that inference engines run, on one NVIDIA GPU."""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kernmill as km
from benchmarks.cuda import cases, host, model, peers, report, workers
from benchmarks.cuda.cases import Case
from benchmarks.cuda.measure import Settings, measure
from benchmarks.cuda.rows import drawn, fixed, sweep
from kernmill.targets import TARGETS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, other_rows = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--only", default="", metavar="REGEX", help="the rows to run")
    other_rows("--seed", type=int, help="draw the rows at random")
    other_rows("--sweep", action="store_true", help="look for jumps between row counts, alone")
    add("--count", type=int, default=64, help="how many rows --seed draws")
    add("--alone", action="store_true", help="time only kernmill")
    add("--skip", metavar="REGEX", help="the contenders to leave out")
    add("--mma-sync", action="store_true", help="on Hopper, do without wgmma, and so do the peers")
    add("--sms", type=int, nargs="+", help="race each row on these counts of SMs")
    add("--rounds", type=int, default=12, help="with 0, only build and check")
    add("--jobs", type=int, default=4, help="the processes that prepare rows side by side")
    add("--limit", type=int, default=1200, metavar="SECONDS", help="when to give up on a row")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add(
        "--precompile", metavar="TARGET", help="only fill the cache, for a machine with no compiler"
    )
    return parser


def _settings(args: argparse.Namespace) -> Settings:
    is_alone = args.alone or args.sweep or args.precompile
    skips = [args.skip] if args.skip else []
    if is_alone:
        skips.append(f"^(?!{report.OURS}$)")
    elif args.mma_sync:
        skips.append(f"^(?!({'|'.join((report.OURS, *peers.ON_MMA_SYNC))})$)")
    return Settings(not is_alone, "|".join(skips) or None, args.rounds, args.limit)


def _cases(args: argparse.Namespace, with_peers: bool) -> list[Case]:
    if args.sweep:
        found = cases.of_problems(sweep.problems(), with_peers)
    elif args.seed is not None:
        found = cases.of_problems(drawn.problems(args.seed, args.count), with_peers)
    else:
        found = cases.of_problems(fixed.problems(), with_peers) + cases.of_suites()
    return [case for case in found if re.search(args.only, case.name)]


def _forgo_wgmma() -> None:
    """Hopper then gets the kernels that serve every other NVIDIA chip."""
    hopper = TARGETS["cuda-sm90"]
    others = tuple(name for name in hopper.instructions if name != "wgmma")
    TARGETS[hopper.name] = replace(hopper, instructions=others)


def _precompile(chosen: list[Case], extras: list[str]) -> None:
    for case in chosen:
        for name, make in case.build("meta").contenders.items():
            if name.startswith(report.OURS):
                make()()
    for call in host.calls("meta").values() if "host" in extras else ():
        call()
    if "model" in extras:
        model.sequences(model.random_model(), "meta")


def _commit() -> str:
    command = "git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _race(args: argparse.Namespace, settings: Settings, chosen: list[Case]) -> dict[str, Any]:
    """The results are saved after each row, so an interrupted run keeps them."""
    runs = [(case, sms) for case in chosen for sms in args.sms or [None]]
    names = [f"{case.name}, on {sms} SMs" if sms else case.name for case, sms in runs]
    groups = defaultdict(list)
    for number, (case, _) in enumerate(runs):
        groups[case.group].append(number)
    tasks: list[workers.Task] = [partial(measure, settings, *run) for run in runs]

    results: dict[str, Any] = {"commit": _commit(), "torch": torch.__version__, "rows": {}}
    results |= {"rounds": args.rounds, "seed": args.seed, "mma_sync": args.mma_sync}
    done = {}
    print(report.table(report.ROW_HEADER, ()), flush=True)
    for number, result in workers.run(tasks, list(groups.values()), args.jobs):
        results |= result.pop("machine", {})
        done[number] = {"family": runs[number][0].family, **result}
        results["rows"] = {names[n]: done[n] for n in sorted(done)}
        print(f"| {report.row_line(names[number], result)} |", flush=True)
        _save(results, args.json)
    return results


def _save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results))


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a result of kernmill's is wrong or missing."""
    args = (parser := _parser()).parse_args(arguments)
    settings = _settings(args)
    chosen, is_fixed = _cases(args, settings.with_peers), not args.sweep and args.seed is None
    extras = [name for name in ("host", "model") if is_fixed and re.search(args.only, name)]
    if not chosen and not extras:
        parser.error(f"no row matches {args.only!r}")
    if args.mma_sync:
        _forgo_wgmma()
    if args.precompile:
        with km.precompile(args.precompile):
            _precompile(chosen, extras)
        return 0

    if not torch.version.cuda:  # Asking for a device here would make CUDA unusable in the workers.
        parser.error("this torch was built without CUDA")
    results = _race(args, settings, chosen)
    print(f"\n{report.summary(results)}")
    if "host" in extras:
        results["host"] = {name: host.microseconds(c) for name, c in host.calls("cuda").items()}
        lines = (f"{name} | {time:.1f}" for name, time in results["host"].items())
        print(f"\n{report.table('Eager call | Wall µs', lines)}")
    if "model" in extras:
        results["model"] = model.tokens_per_second()
        lines = (f"{name} | {rate:.0f}" for name, rate in results["model"].items())
        print(f"\n{report.table('Decoding | Tokens/s', lines)}")
    _save(results, args.json)
    faulty = (name for entry in results["rows"].values() for name in report.faults(entry))
    return int(any(name.startswith(report.OURS) for name in faulty))


if __name__ == "__main__":
    sys.exit(main())
