"""`kernmill compile --model --vllm`: starts vLLM's engine, which builds all that it will call."""

import os
from collections.abc import Sequence
from typing import Any

from kernmill import _cache
from kernmill.errors import UnsupportedError
from kernmill.integrations.vllm import require_release
from kernmill.integrations.vllm._command import vllm_arguments
from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target, host


def build(source: str, targets: Sequence[Target], vllm: list[str], **options: Any) -> int:
    """Fill the cache, and return how many artifacts it holds."""
    if list(targets) != [host.resolve("host")]:
        raise UnsupportedError("--vllm builds for this machine, GPU included: leave out --target")
    require_release()
    os.environ |= {"KERNMILL_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import AsyncEngineArgs, LLMEngine
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    options["dtype"] = options["dtype"] and DTYPES[options["dtype"]].long_name
    own = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]
    parser = make_arg_parser(FlexibleArgumentParser(prog="kernmill compile --vllm"))
    args = parser.parse_args(vllm_arguments([source, *own, *vllm]))
    args.model = source
    LLMEngine.from_engine_args(AsyncEngineArgs.from_cli_args(args)).engine_core.shutdown()
    return len([*_cache.folder().glob("*/*.vmfb")])
