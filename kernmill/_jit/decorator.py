"""`kernmill.jit`: a function or module as one artifact."""

import functools
from collections.abc import Callable
from typing import Any

from kernmill._jit.compiled import Dynamic
from kernmill._jit.guarded import Guarded
from kernmill.compiler.frontend import opaque


def jit(
    function: Callable[..., Any] | None = None, *, dynamic: Dynamic | None = None
) -> Callable[..., Any]:
    """Compile a function or module, at its first call, into one artifact. Also a decorator.

    Sizes are static unless `dynamic` names them: {"x": {0: "tokens"}}. Float arguments, and all
    tensors and weights, are run-time values. Anything else that the function reads, from its
    arguments, its module, its closure or globals, is a constant: each new value compiles again.
    """
    if function is None:
        return functools.partial(jit, dynamic=dynamic)
    compiled = Guarded(function, {} if dynamic is None else dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        if opaque.is_tracing():  # Inside another compiled function.
            return function(*args, **kwargs)
        return compiled(args, kwargs)

    return functools.wraps(compiled.forward)(call)
