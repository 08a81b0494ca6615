"""Writes kernmill/ops.pyi, which gives editors and type checkers the ops' signatures."""

import inspect
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from kernmill.compiler.specs import OPS, Op

STUB = Path(__file__).parents[1] / "kernmill" / "ops.pyi"
_HEAD = '''# Written by tools/write_stub.py from the ops' definitions.

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from numpy.typing import NDArray
from torch import Tensor

from kernmill.runtime.weight import Weight

class _Array(Protocol):
    """A torch tensor, a NumPy array, or anything else that exports DLPack."""
    def __dlpack_device__(self) -> Any: ...

_A = TypeVar("_A", Tensor, NDArray[Any], _Array)
'''


def _parameters(op: Op, **fixed: str) -> Iterator[str]:
    """The first tensor's kind of array is that of the results."""
    first = next(name for name in op.signature.parameters if name in op.types)
    keyword_only = False
    for name, formal in op.signature.parameters.items():
        if formal.kind == formal.KEYWORD_ONLY and not keyword_only:
            keyword_only = True
            yield "*"
        if name in (*op.types, *op.outputs) and name not in op.hooks:
            kind = "_A" if name == first and op.results else "_Array"
            kind += " | Weight" * (name in op.quantizable) + " | None" * op.is_optional(name)
        else:
            kind = inspect.formatannotation(formal.annotation)
            kind = kind.replace("collections.abc.", "").replace("torch.", "")
        default = "" if formal.default is formal.empty else f" = {formal.default!r}"
        yield f"{name}: {fixed.get(name, kind + default)}"


def _results(count: int) -> str:
    return ("None", "_A")[count] if count < 2 else f"tuple[{', '.join(['_A'] * count)}]"


def _function(op: Op) -> str:
    types = "; ".join(
        f"{name}:\0{kind}"
        for name, kind in {**op.types, **op.results}.items()
        if name not in op.hooks
    )
    types = textwrap.fill(types.replace(", ", ",\0"), 96).replace("\0", " ")
    body = textwrap.indent(f'"""{inspect.getdoc(op.definition)}\n\n{types}\n"""', "    ")

    def declared(results: str, **fixed: str) -> str:
        return f"def {op.name}({', '.join(_parameters(op, **fixed))}) -> {results}:"

    every = _results(len(op.results))
    if not op.result_flags:
        return f"{declared(every)}\n{body}\n"
    (flag,), fewer = set(op.result_flags.values()), _results(len(op.results) - len(op.result_flags))
    return (
        f"@overload\n{declared(fewer, **{flag: 'Literal[False] = False'})}\n{body}\n"
        f"@overload\n{declared(every, **{flag: 'Literal[True]'})} ...\n"
        f"@overload\n{declared(f'{fewer} | {every}', **{flag: 'bool'})} ...\n"
    )


def text() -> str:
    ops = [OPS[name] for name in sorted(OPS)]
    private = "".join(f"{op.name}: Callable[..., Any]\n" for op in ops if not op.is_public)
    public = [op for op in ops if op.is_public]
    listed = f"__all__ = {[op.name for op in public]}\n"
    source = "\n".join([_HEAD, listed, *map(_function, public), private])
    command = sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB
    return subprocess.check_output(command, input=source, encoding="utf-8")


if __name__ == "__main__":
    STUB.write_text(text(), encoding="utf-8")
