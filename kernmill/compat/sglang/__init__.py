"""SGLang's ops, with its names, argument order and in-place behaviour."""

import typing as _typing

from kernmill.compat import _engine

_UPSTREAM = _engine.Upstream("sgl_kernel", ("common_ops",))
_ENGINE = _engine.Engine(_UPSTREAM, dict(_engine.adapters_in(__name__)), namespace="sgl_kernel")
register = _ENGINE.register
globals().update(_ENGINE.functions())
__all__ = ["register"]
__all__ += _ENGINE.adapters

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
