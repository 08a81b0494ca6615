"""Race kernmill against other CPU libraries, and print the results as a Markdown table.

The optional peers are onnx with onnxruntime, openvino, and ggml. For ggml, set GGML_LIB_DIR to the
folder that holds libggml-cpu, built with -DGGML_NATIVE=ON, and for the whole model also
LLAMA_CPP_DIR to llama.cpp's source. The exit status is 1 if kernmill fails or gives a wrong result.
"""

import argparse
import itertools
import json
import re
import sys
from pathlib import Path

import torch

import kernmill as km
from benchmarks import suites
from benchmarks.cpu import report
from benchmarks.cpu.race import race
from benchmarks.cpu.rows import ROWS


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as why:
        raise argparse.ArgumentTypeError(f"bad regular expression: {why}") from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--only", type=_pattern, default="", metavar="REGEX", help="the rows to run")
    add("--peers", type=_pattern, default="", metavar="REGEX", help="the peers to run")
    add("--threads", type=_count, metavar="N", help="for every library (default: torch's)")
    add("--rounds", type=_count, default=7, metavar="N", help="turns per contender (default: 7)")
    add("--json", type=Path, metavar="FILE", help="write every contender's results here")
    add("--list", action="store_true", help="print the rows' names and stop")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    every = itertools.chain(ROWS, *suites("benchmarks.cpu.suites"))
    if not (rows := [row for row in every if args.only.search(row.name)]):
        parser.error("--only matches no row; --list shows them")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    if args.list:
        print("\n".join(row.name for row in rows))
        return 0

    threads = args.threads or torch.get_num_threads()
    torch.set_num_threads(threads)  # The peers take their count from torch.
    km.set_num_threads(threads)
    outcomes = []
    with torch.inference_mode():
        for number, row in enumerate(rows, 1):
            print(f"[{number}/{len(rows)}] {row.name}", file=sys.stderr)
            outcomes.append(race(row, args.peers, args.rounds))

    results = report.as_json(outcomes, threads)
    print(report.as_markdown(outcomes, threads))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(any(outcome.ours.status != "ok" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
