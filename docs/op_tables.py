"""Rewrites the tables of ops.md that derive from the specs and the adapters."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kernmill.compat import sglang, vllm
from kernmill.compat._engine import Engine
from kernmill.compiler.specs import Op, public_ops

PAGE = Path(__file__).with_name("ops.md")
_MARK = "<!-- op_tables.py writes all that follows. -->\n"


def table(header: str, rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield f"| {header} |"
    yield "|---" * (header.count("|") + 1) + "|"
    yield from (f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows)


def _page(op: Op) -> str:
    """The one that spells out the op's signature."""
    for page in sorted(PAGE.parent.glob("ops/*.md")):
        if re.search(rf"(?m)^(\| )?`{op.name}\(", page.read_text()):
            return f"ops/{page.name}"
    raise LookupError(f"no page in docs/ops describes {op.name}")


def _op_row(op: Op) -> tuple[str, str]:
    summary = " ".join((op.definition.__doc__ or "").split("\n\n")[0].split())
    return f"[`{op.name}`]({_page(op)})", summary


def _ops_called(function: Callable[..., object], seen: set[object]) -> Iterator[str]:
    """By the function itself, or by the helpers in `compat` and `distributed` that it names."""
    function = inspect.unwrap(function)
    if function in seen or not re.match(r"kernmill\.(compat|distributed)", function.__module__):
        return
    seen.add(function)
    source = inspect.getsource(function)
    yield from re.findall(r"\b(?:ops\.|(?=formats\.))([\w.]+)", source)
    for name, attribute in re.findall(r"\b(\w+)(?:\.(\w+))?\(", source):
        found = function.__globals__.get(name)
        if inspect.isfunction(found := getattr(found, attribute, found)):
            yield from _ops_called(found, seen)


def _adapter_row(engine: Engine, name: str) -> tuple[str, str, str]:
    function = engine.adapters[name].function
    ours = ", ".join(f"`{op}`" for op in dict.fromkeys(_ops_called(function, set())))
    note = " ".join((function.__doc__ or "").split()).rstrip(".")
    return f"`{engine.namespace_of(name)}.{name}`", ours or "No kernel", note


def _lines() -> Iterator[str]:
    yield "\n## The ops\n"
    ops = sorted(public_ops().values(), key=_page)
    yield from table("Op | What it computes", map(_op_row, ops))
    for title, engine in (("vLLM", vllm._ENGINE), ("SGLang", sglang._ENGINE)):
        yield f"\n## {title}'s names\n"
        yield from table(
            "Name | Runs on | Notes", (_adapter_row(engine, n) for n in engine.adapters)
        )


def text() -> str:
    return PAGE.read_text().partition(_MARK)[0] + _MARK + "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
