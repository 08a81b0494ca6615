"""`kernmill serve`: `vllm serve`, with the plug-in switched on."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from kernmill.errors import ArgumentError
from kernmill.integrations.vllm import require_release


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernmill serve",
        usage="%(prog)s MODEL [--quantize FORMAT] [vLLM's flags]",
        description="Serve the OpenAI API with vLLM on kernmill's kernels, on 127.0.0.1 unless"
        " --host says otherwise. `vllm serve --help` lists vLLM's flags.",
        allow_abbrev=False,
    )
    formats = {"--quantize": "round a dense model: int4, int8, fp8...", "--act-quant": "and inputs"}
    for flag, summary in formats.items():
        parser.add_argument(flag, type=str.lower, metavar="FORMAT", help=summary)
    parser.add_argument("--group", type=int, metavar="COLUMNS", help="that share a scale")
    parser.add_argument("--additional-config", type=json.loads, default={}, help=argparse.SUPPRESS)
    return parser


def vllm_arguments(argv: Sequence[str]) -> list[str]:
    """kernmill's own flags travel in vLLM's `--additional-config`."""
    own, others = _parser().parse_known_args(argv)
    if not others:
        raise ArgumentError("serve: expected a model: a Hugging Face id, or a folder")
    config = vars(own).pop("additional_config")
    if not isinstance(config, dict) or not isinstance(config.get("kernmill", {}), dict):
        raise ArgumentError(f"--additional-config: expected JSON objects, got {config!r}")
    if given := {name: value for name, value in vars(own).items() if value is not None}:
        config["kernmill"] = config.get("kernmill", {}) | given
    return [*others, "--additional-config", json.dumps(config)] if config else others


def serve(argv: Sequence[str]) -> None:
    """Becomes the server, so that signals and the exit status are its own."""
    command = ["-m", "vllm.entrypoints.cli.main", "serve", *vllm_arguments(argv)]
    require_release()
    os.execve(sys.executable, [sys.executable, *command], os.environ | {"KERNMILL_VLLM": "1"})
