"""The `kernmill` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import kernmill
from kernmill import _build, _reports


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernmill", description="A kernel generator for LLM serving."
    )
    parser.add_argument("--version", action="version", version=f"kernmill {kernmill.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    summaries = {
        "compile": "build a spec into a library, with one artifact for each target",
        "explain": "show the kernels that a spec would get, and why not the others",
        "tune": "measure a spec's tile choices on this machine, for later builds to use",
        "inspect": "show what a library holds",
        "targets": "list the targets",
        "ops": "list the ops",
        "doctor": "check this machine and installation",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in ("compile", "explain", "tune"):
            command.add_argument("spec", type=Path, help="a .toml or .py spec file")
            command.add_argument(
                "--target", action="append", help="names, separated by commas (default: host)"
            )
        if name == "inspect":
            command.add_argument("library", type=Path, help="a library's folder, or one .vmfb file")
        if name == "compile":
            command.add_argument("--out", type=Path, default="dist", help="default: dist")
            command.add_argument("--emit", type=Path, metavar="DIR", help="save every stage here")
        else:
            command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _run(args: argparse.Namespace) -> int:
    names = ",".join(getattr(args, "target", None) or ["host"])
    if args.command == "compile":
        for path in _build.compile(args.spec, targets=names, out=args.out, emit=args.emit):
            print(f"{path}  {path.stat().st_size:,} bytes")
        return 0
    if args.command in ("explain", "tune"):
        report = getattr(_reports, args.command)(args.spec, _build.resolve_targets(names))
    elif args.command == "inspect":
        report = _reports.inspect(args.library)
    else:
        report = getattr(_reports, args.command)()
    print(json.dumps(report.data, indent=2) if args.json else "\n".join(report.lines))
    return 0 if report.healthy else 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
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
