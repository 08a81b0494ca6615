"""`kernmill conform`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kernmill import _build
from kernmill._cli.reports import Report, _table
from kernmill._conformance import cell, report, workers
from kernmill._conformance.cell import Cell
from kernmill._conformance.slice import SLICE
from kernmill.errors import ArgumentError, _unknown
from kernmill.targets import TARGETS, host, toolchain

_INDEX = "report.json"


class Options(NamedTuple):
    target: Sequence[str] | None = None
    op: Sequence[str] | None = None
    case: Sequence[str] | None = None
    slice: bool = False
    jobs: int | None = None
    timeout: float = 1800
    export: Path | None = None
    replay: Path | None = None


def conform(options: Options) -> Report:
    for name in ("jobs", "timeout"):
        if (value := getattr(options, name)) is not None and not value > 0:
            raise ArgumentError(f"--{name}: expected a number above zero, got {value:g}")
    if options.replay:
        cells = _run(partial(cell.replay, folder=options.replay), _exported(options), options)
    elif folder := options.export:
        planned = _planned(options)
        _make_empty(folder)
        cells = _run(partial(cell.export, folder=folder), planned, options)
        (folder / _INDEX).write_text(json.dumps(report.as_json(cells), indent=1))
    else:
        cells = _run(cell.prove, _planned(options), options)
    lines = [*_table(list(report.rows(cells))), "", *_table(list(report.totals(cells)))]
    return Report(report.as_json(cells), lines, all(c.status != "failed" for c in cells))


def _words(given: Sequence[str] | None) -> list[str]:
    return [word.strip() for text in given or () for word in text.split(",")]


def _targets(options: Options) -> list[str]:
    names = _words(options.target) or ["host"]
    return list(TARGETS) if "all" in names else [t.name for t in _build.resolve_targets(names)]


def _planned(options: Options) -> list[Cell]:
    chosen = _targets(options)
    for name in chosen:
        toolchain.require(TARGETS[name])
    from kernmill._conformance import cases, groups

    every: dict[str, Any] = {**cases.BY_NAME, **groups.BY_NAME}
    cells = [Cell(target, case.op, name) for target in chosen for name, case in every.items()]
    return _filtered(cells, options)


def _exported(options: Options) -> list[Cell]:
    cells = report.read(Path(options.replay or "", _INDEX))
    held = list(report.by_target(cells))
    chosen = held if "all" in (_words(options.target) or ["all"]) else _targets(options)
    if missing := [name for name in chosen if name not in held]:
        raise ArgumentError(f"{options.replay} holds {', '.join(held)}, but not {missing[0]}")
    return _filtered([each for each in cells if each.target in chosen], options)


def _filtered(cells: list[Cell], options: Options) -> list[Cell]:
    """A case is named by its label in the slice, by its name, or by a part of that."""
    ops, names = (dict.fromkeys(getattr(c, key) for c in cells) for key in ("op", "case"))
    if unknown := [op for op in _words(options.op) if op not in ops]:
        raise ArgumentError(_unknown("op", unknown[0], ops))
    wanted = set(SLICE.values() if options.slice else () if options.case else names)
    for word in (SLICE.get(word, word) for word in _words(options.case)):
        if not (found := [word] if word in names else [name for name in names if word in name]):
            raise ArgumentError(f"--case: no case has {word!r} in its name")
        wanted.update(found)
    kept = [c for c in cells if c.case in wanted and c.op in (_words(options.op) or ops)]
    if not kept:
        raise ArgumentError("no case meets all of --op, --case and --slice")
    return kept


def _make_empty(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ArgumentError(f"--export: expected a new or empty folder, but {folder} has files")
    except OSError as why:
        raise ArgumentError(f"--export: cannot make {folder}: {why.strerror}") from None


def _run(work: workers.Work, cells: Sequence[Cell], options: Options) -> list[Cell]:
    """A worker holds torch and a compiler, so their number is limited unless it is given."""
    done = workers.each(work, cells, options.jobs or min(host.usable_cores(), 8), options.timeout)
    try:
        from tqdm import tqdm
    except ImportError:  # A replay needs only what the runtime does.
        pass
    else:
        done = tqdm(done, total=len(cells), unit="cell", leave=False, disable=None)
    found = {(each.target, each.case): each for each in done}
    return [found[each.target, each.case] for each in cells]
