"""kernmill: a kernel generator for LLM serving.

The public interface is the names below, `compat` and `integrations`. Each loads at its first use,
so that a machine with only the runtime never imports torch or a compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kernmill import _clone  # noqa: F401  (it finds the subpackages)
from kernmill.errors import (
    ArgumentError,
    ArtifactError,
    CompileError,
    Error,
    SlowPathWarning,
    SpecError,
    UnsupportedError,
)
from kernmill.runtime import forks as _forks  # noqa: F401  (it must be there before any fork)

if TYPE_CHECKING:
    from kernmill import distributed, extend, formats, ops
    from kernmill._build import compile, pack
    from kernmill._cache import forbid_compiling, precompile
    from kernmill._jit.decorator import jit
    from kernmill._quantize import quantize
    from kernmill.runtime.call.choices import kernels_used
    from kernmill.runtime.call.status import check_errors
    from kernmill.runtime.library import Library, load
    from kernmill.runtime.resident import ResidentArray, upload
    from kernmill.runtime.threads import get_num_threads, set_num_threads
    from kernmill.runtime.weight import Weight

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "ArtifactError",
    "CompileError",
    "Error",
    "Library",
    "ResidentArray",
    "SlowPathWarning",
    "SpecError",
    "UnsupportedError",
    "Weight",
    "check_errors",
    "compile",
    "distributed",
    "extend",
    "forbid_compiling",
    "formats",
    "get_num_threads",
    "jit",
    "kernels_used",
    "load",
    "ops",
    "pack",
    "precompile",
    "quantize",
    "set_num_threads",
    "upload",
]

_HOMES = {
    "Library": "runtime.library",
    "ResidentArray": "runtime.resident",
    "Weight": "runtime.weight",
    "check_errors": "runtime.call.status",
    "compile": "_build",
    "forbid_compiling": "_cache",
    "get_num_threads": "runtime.threads",
    "jit": "_jit.decorator",
    "kernels_used": "runtime.call.choices",
    "load": "runtime.library",
    "pack": "_build",
    "precompile": "_cache",
    "quantize": "_quantize",
    "set_num_threads": "runtime.threads",
    "upload": "runtime.resident",
}


def __getattr__(name: str) -> Any:
    if name in __all__ and name not in _HOMES:  # A module.
        return importlib.import_module(f"kernmill.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'kernmill' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"kernmill.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
