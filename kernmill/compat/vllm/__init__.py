"""vLLM's ops, with its names, argument order and in-place behaviour."""

import typing as _typing

from kernmill.compat import _engine
from kernmill.compat.vllm import _names

_ENGINE = _engine.Engine(
    _engine.Upstream("vllm", ("_C", "_moe_C"), "0.16."),
    dict(_engine.adapters_in(__name__)),
    namespace="_C",
    elsewhere=_names.NAMESPACES,
    keywords=_names.KEYWORDS,
)
register = _ENGINE.register
globals().update(_ENGINE.functions())
__all__ = ["register"]
__all__ += _ENGINE.adapters

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
