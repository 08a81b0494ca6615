"""SGLang's ops, with its names, argument order and in-place behaviour."""

import typing as _typing

from kernmill.compat._engine import sglang as _engine


def register() -> list[str]:
    """Put the adapters under `torch.ops.sgl_kernel`.

    Returns the namespaces that hold them. One that has such ops already is left, with a warning.
    So are all, if the engine is installed and could then not be imported.
    """
    return _engine.register()


globals().update(_engine.functions())
__all__ = ["register"]
__all__ += _engine.adapters

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
