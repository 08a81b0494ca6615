"""Rewrites the tables of ops.md that derive from the specs and the adapters."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernmill.compat import _engine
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


def _adapter_row(name: str, adapter: _engine.Adapter) -> tuple[str, str, str]:
    ours = ", ".join(f"`{used}`" for used in adapter.uses) or "No kernel"
    return f"`{adapter.namespace}.{name}`", ours, adapter.note.rstrip(".")


def _lines() -> Iterator[str]:
    yield "\n## The ops\n"
    ops = sorted(public_ops().values(), key=_page)
    yield from table("Op | What it computes", map(_op_row, ops))
    for engine in (_engine.vllm, _engine.sglang):
        engine.functions()
        rows = (_adapter_row(*item) for item in engine.adapters.items())
        yield f"\n## {engine.title}'s names\n"
        yield from table("Name | Runs on | Notes", rows)
        if engine.left_out:
            yield ""
            groups = itertools.groupby(engine.left_out, engine.left_out.__getitem__)
            listed = ((", ".join(f"`{name}`" for name in names), why) for why, names in groups)
            yield from table("Left out | Why", listed)


def text() -> str:
    return PAGE.read_text().partition(_MARK)[0] + _MARK + "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
