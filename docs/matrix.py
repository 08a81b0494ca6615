"""Rewrites the tables of targets.md from reports of `kernmill conform --json`."""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from op_tables import table

from kernmill._conformance import report
from kernmill._conformance.cases import BY_NAME
from kernmill._conformance.cell import Cell
from kernmill._conformance.slice import SLICE
from kernmill.targets import REFUSED, TARGETS

PAGE = Path(__file__).with_name("targets.md")
_MARK = "<!-- matrix.py writes all that follows. -->\n"
_MOST_NAMED = 4
_CALL = re.compile(r"^no code is generated for .*? on \w+: ")  # Without it, cases share a reason.
_TILE = re.compile(r"(?<=GMMA)(\.SP)?\..*")  # wgmma has dozens of shapes.
_Rows = Callable[[str, Sequence[Cell]], Iterator[list[str]]]


def merged(cells: Iterable[Cell]) -> list[Cell]:
    """For each case and target its best evidence, unless it has failed anywhere."""
    order = ("failed", *report.STATUSES)
    best: dict[tuple[str, str], Cell] = {}
    for cell in cells:
        rivals = best.get(key := (cell.target, cell.case), cell), cell
        best[key] = min(rivals, key=lambda rival: order.index(rival.status))
    return list(best.values())


def _distinct(texts: Iterable[str | None], joint: str = ", ") -> str:
    return joint.join(dict.fromkeys(filter(None, texts)))


def _code(names: Iterable[str]) -> str:
    return _distinct(f"`{name}`" for name in names)


def _link(page: Path) -> str:
    title = page.read_text().partition("\n")[0].lstrip("# ")
    return f"- [{title}](targets/{page.name})"


def _coverage(cells: Sequence[Cell]) -> str:
    names = {cell.case for cell in cells}
    if names >= set(BY_NAME):
        return f"all {len(names)}"
    labels = [label for label, name in SLICE.items() if name in names]
    if len(labels) == len(names):
        return "the slice" if len(labels) == len(SLICE) else _code(labels)
    ops = sorted({cell.op for cell in cells})
    return f"{len(names)} of {_code(ops) if len(ops) <= _MOST_NAMED else f'{len(ops)} ops'}"


def _totals(target: str, cells: Sequence[Cell]) -> Iterator[list[str]]:
    counts = [count if count != "0" else "" for count in report.counts(cells)]
    yield [f"`{target}`", _coverage(cells), *counts, _distinct(c.by for c in cells)]


def _slice(target: str, cells: Sequence[Cell]) -> Iterator[list[str]]:
    statuses = {cell.case: cell.status for cell in cells}
    found = sorted(_TILE.sub(r"\1", name) for cell in cells for name in cell.instructions)
    yield [f"`{target}`", *(statuses.get(name, "") for name in SLICE.values()), _code(found)]


def _reasons(target: str, cells: Sequence[Cell]) -> Iterator[list[str]]:
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        if cell.reason:
            groups.setdefault((cell.status, _CALL.sub("", cell.reason)), []).append(cell)
        if cell.unchecked:
            groups.setdefault(("code not checked", cell.unchecked), []).append(cell)
    for (status, reason), own in groups.items():
        yield [f"`{target}`", status, _coverage(own), " ".join(reason.split())[:300]]


def _rows(heading: str, cells: Sequence[Cell], make: _Rows) -> Iterator[list[str]]:
    """A table's rows. A target that has no cells keeps those that the page has."""
    section = PAGE.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    kept = [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `")]
    for target in TARGETS:
        own = [cell for cell in cells if cell.target == target]
        yield from make(target, own) if own else (row for row in kept if row[0] == f"`{target}`")


def _lines(cells: Sequence[Cell]) -> Iterator[str]:
    yield "\n## The targets' own pages\n"
    yield from map(_link, sorted(PAGE.parent.glob("targets/*.md")))
    yield f"\n## {(heading := 'What has been proven')}\n"
    yield f"The table has {len(BY_NAME)} cases. A row covers only those that it lists.\n"
    header = " | ".join(["Target", "Cases", *map(str.title, report.STATUSES), "On"])
    yield from table(header, _rows(heading, cells, _totals))
    yield f"\n### {(heading := 'The slice')}\n"
    header = " | ".join(["Target", *(f"`{label}`" for label in SLICE), "Instructions found"])
    yield from table(header, _rows(heading, cells, _slice))
    if reasons := list(_rows(heading := "Why a cell did not run", cells, _reasons)):
        yield f"\n### {heading}\n"
        yield from table("Target | Status | Cases | Reason", reasons)
    yield "\n## Refused targets\n"
    refused = ([_code(n for n in REFUSED if REFUSED[n] == why), why] for why in REFUSED.values())
    yield from table("Names | Reason", dict.fromkeys(map(tuple, refused)))


def text(reports: Iterable[Path]) -> str:
    cells = merged(cell for path in reports for cell in report.read(path))
    return PAGE.read_text().partition(_MARK)[0] + _MARK + "\n".join(_lines(cells)) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    PAGE.write_text(text(parser.parse_args().reports))
