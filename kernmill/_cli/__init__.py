"""The `kernmill` command."""

import argparse
import atexit
import gc
import json
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import kernmill
from kernmill import _build, _plugins
from kernmill._cli import cache_command, reports
from kernmill._conformance.slice import SLICE
from kernmill.compiler.frontend import type_syntax

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1}
_BYTES |= {u + b: 1024**n for n, u in enumerate("kmgt", 1) for b in ("", "b", "ib")}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernmill", description="A kernel generator for LLM serving."
    )
    parser.add_argument("--version", action="version", version=f"kernmill {kernmill.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    summaries = {
        "generate": "stream a model's answer to a prompt, and its tokens a second",
        "serve": "serve a model's OpenAI API, with vLLM on kernmill's kernels",
        "compile": "build a spec into a library, with one artifact for each target",
        "explain": "show the kernels that a spec would get, and why not the others",
        "tune": "measure a spec's tile choices on this machine, for later builds to use",
        "bench": "time a spec's entries, beside this machine's roofline",
        "conform": "run the table of cases on targets, and say what each cell proves",
        "inspect": "show what a library holds",
        "targets": "list the targets",
        "ops": "list the ops",
        "cache": "show the JIT cache, or prune it",
        "doctor": "check this machine and installation",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == "serve":  # `main` hands them over unparsed.
            command.add_argument("arguments", nargs=argparse.REMAINDER)
        if name in ("compile", "explain", "tune", "bench"):
            source: Any = command
            if name == "compile":
                source = command.add_mutually_exclusive_group(required=True)
            count = "?" if name == "compile" else None
            source.add_argument("spec", type=Path, nargs=count, help="a .toml or .py spec file")
            command.add_argument(
                "--target", action="append", help="names, separated by commas (default: host)"
            )
        if name == "bench":
            _add_bench_options(command)
        if name == "conform":
            _add_conform_options(command)
        if name == "cache":
            _add_cache_options(command)
        if name == "inspect":
            command.add_argument("library", type=Path, help="a library's folder, or one .vmfb file")
        if name == "compile":
            command.add_argument("--out", type=Path, default="dist", help="default: dist")
            command.add_argument("--emit", type=Path, metavar="DIR", help="save every stage here")
            _add_model_options(source, command)
        elif name == "generate":
            _add_generate_options(command)
        else:
            command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_model_options(source: Any, command: argparse.ArgumentParser) -> None:
    source.add_argument(
        "--model", metavar="ID_OR_FOLDER", help="build a JIT cache for this Hugging Face model"
    )
    _add_loading_options(command.add_argument_group("with --model, as it will be loaded"))


def _add_generate_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a Hugging Face id, a folder or a GGUF file")
    command.add_argument("--prompt", required=True, metavar="TEXT")
    command.add_argument("--tokens", type=int, default=256, help="the most (default: 256)")
    command.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
    _add_loading_options(command)


def _add_loading_options(options: Any) -> None:
    options.add_argument(
        "--dtype",
        type=lambda text: type_syntax.dtype_name(text) or text,
        choices=("f32", "f16", "bf16"),
        help="default: the config's",
    )
    formats: dict[str, Any] = {"type": str.lower, "metavar": "FORMAT"}
    options.add_argument("--quantize", **formats, help="such as int4, int8 or fp8")
    options.add_argument("--group", type=int, metavar="COLUMNS", help="that share a scale")
    options.add_argument("--act-quant", **formats, help="such as int8 or fp8")
    options.add_argument(
        "--vllm", nargs=argparse.REMAINDER, help="for `kernmill serve`, whose other flags follow"
    )


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tokens",
        type=lambda text: [_count(part) for part in text.split(",")],
        default="1,16,256",
        help="counts, separated by commas (default: 1,16,256)",
    )
    command.add_argument(
        "--context", type=_count, default=1024, help="the keys of each sequence (default: 1024)"
    )
    command.add_argument(
        "--size",
        type=lambda text: (text.partition("=")[0].strip(), _count(text.partition("=")[2])),
        action="append",
        default=[],
        metavar="NAME=COUNT",
        help="fix one of the spec's dynamic sizes",
    )


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a count from 1 to {2**31 - 1}, got {text!r}")
    return int(text)


def _add_conform_options(command: argparse.ArgumentParser) -> None:
    lists = {
        "--target": "names or `all` (default: host, or with --replay all that were exported)",
        "--op": "only these ops",
        "--case": "only the cases with these names, parts of names, or labels in the slice",
    }
    for flag, summary in lists.items():
        command.add_argument(flag, action="append", help=f"{summary}; separated by commas")
    command.add_argument("--slice", action="store_true", help=f"only {', '.join(SLICE)}")
    command.add_argument("--jobs", type=int, help="cells at a time (default: the cores, up to 8)")
    command.add_argument(
        "--timeout", type=float, default=1800, metavar="SECONDS", help="for a cell (default: 1800)"
    )
    folder = command.add_mutually_exclusive_group()
    folder.add_argument("--export", type=Path, metavar="DIR", help="build, and pack it all here")
    folder.add_argument("--replay", type=Path, metavar="DIR", help="run it, without a compiler")


def _add_cache_options(command: argparse.ArgumentParser) -> None:
    summary = "delete damaged entries, what killed builds left, and the entries chosen below"
    command.add_argument("action", nargs="?", choices=["prune"], help=summary)
    options = command.add_argument_group("with prune")
    age, size = partial(_amount, _SECONDS), partial(_amount, _BYTES)
    options.add_argument(
        "--older-than", type=age, metavar="AGE", help="unused for, say, 30d or 12h"
    )
    options.add_argument(
        "--max-size", type=size, metavar="SIZE", help="least recently used, down to, say, 500M"
    )
    options.add_argument("--all", action="store_true", help="every entry")


def _amount(units: dict[str, int], text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        names = ", ".join(unit for unit in units if len(unit) == 1)
        raise argparse.ArgumentTypeError(f"expected a number and one of {names}, got {text!r}")
    return float(found[1]) * units[found[2]]


def _cache(args: argparse.Namespace) -> reports.Report:
    limits = {"older_than": args.older_than, "max_size": -1 if args.all else args.max_size}
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if args.action == "prune":
        return cache_command.prune(**given)
    if given:
        raise kernmill.ArgumentError("--older-than, --max-size and --all need `cache prune`")
    return cache_command.show()


def _compile(args: argparse.Namespace, targets: str) -> None:
    options = {name: getattr(args, name) for name in ("dtype", "quantize", "group", "act_quant")}
    options |= {} if args.vllm is None else {"vllm": args.vllm}
    if args.model is None:
        if given := [name for name, value in options.items() if value is not None]:
            raise kernmill.ArgumentError(f"--{given[0].replace('_', '-')} needs --model")
        for path in _build.compile(args.spec, targets=targets, out=args.out, emit=args.emit):
            print(f"{path}  {path.stat().st_size:,} bytes")
    elif args.emit:
        raise kernmill.ArgumentError("--emit needs a spec, not --model")
    else:
        count = _build.compile_model(args.model, targets, args.out, **options)
        print(f"{args.out} holds the model's {count} artifacts. To serve from it, set")
        print(f"KERNMILL_CACHE={args.out.resolve()} KERNMILL_JIT=0")


def _run(args: argparse.Namespace) -> int:
    if args.command in ("compile", "explain", "tune", "bench", "ops"):
        _plugins.import_installed()
    names = ",".join(getattr(args, "target", None) or ["host"])
    if args.command == "compile":
        _compile(args, names)
        return 0
    if args.command == "generate":
        from kernmill.integrations.transformers._generate import generate

        options = {n: getattr(args, n) for n in ("quantize", "group", "act_quant", "device")}
        generate(args.model, args.prompt, args.tokens, args.dtype, **options)
        return 0
    if args.command in ("explain", "tune"):
        report = getattr(reports, args.command)(args.spec, _build.resolve_targets(names))
    elif args.command == "bench":
        sizes = args.tokens, args.context, dict(args.size)
        report = reports.bench(args.spec, _build.resolve_targets(names), *sizes)
    elif args.command == "conform":
        from kernmill._conformance.command import Options, conform

        report = conform(Options(**{name: getattr(args, name) for name in Options._fields}))
    elif args.command == "cache":
        report = _cache(args)
    elif args.command == "inspect":
        report = reports.inspect(args.library)
    else:
        report = getattr(reports, args.command)()
    print(json.dumps(report.data, indent=2) if args.json else "\n".join(report.lines))
    return 0 if report.healthy else 1


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is ours. Going over torch's objects would take it two seconds.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        if (words := [*(sys.argv[1:] if argv is None else argv)])[:1] == ["serve"]:
            from kernmill.integrations.vllm._command import serve  # Most flags are vLLM's.

            serve(words[1:])
        return _run(_parser().parse_args(argv))
    except kernmill.Error as why:
        return _fail(str(why))
    except ModuleNotFoundError as why:
        return _fail(f"this command needs {why.name}, which is not installed")
    except BrokenPipeError:
        return 1
    except KeyboardInterrupt:
        return 130


def _fail(message: str) -> int:
    print(f"kernmill: error: {message}", file=sys.stderr)
    return 2
