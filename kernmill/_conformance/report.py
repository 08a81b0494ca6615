"""Cells as JSON, and as tables."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import kernmill
from kernmill._conformance.cell import Cell, Status
from kernmill.errors import ArgumentError

FORMAT = 1
STATUSES = get_args(Status)


def as_json(cells: Iterable[Cell]) -> dict[str, Any]:
    listed = [dataclasses.asdict(cell) for cell in cells]
    return {"format": FORMAT, "kernmill": kernmill.__version__, "cells": listed}


def read(path: Path) -> list[Cell]:
    try:
        document = json.loads(path.read_bytes())
        if (found := document["format"]) != FORMAT:
            raise ValueError(f"it has format version {found}, and this release reads {FORMAT}")
        known = [field.name for field in dataclasses.fields(Cell)]
        return [Cell(**{key: cell[key] for key in known}) for cell in document["cells"]]
    except (OSError, KeyError, TypeError, ValueError) as why:
        raise ArgumentError(f"cannot read {path} as a report of kernmill conform: {why}") from None


def by_target(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.target, []).append(cell)
    return groups


def rows(cells: Iterable[Cell]) -> Iterator[tuple[str, ...]]:
    for cell in cells:
        notes = [", ".join(cell.kernels), " ".join(cell.instructions), cell.reason]
        yield cell.target, cell.case, cell.status, "; ".join(filter(None, notes))


def totals(cells: Iterable[Cell]) -> Iterator[tuple[str, ...]]:
    yield "", *STATUSES, ""
    for target, own in by_target(cells).items():
        notes = [f"on {cell.by}" for cell in own if cell.by]
        notes += [f"code not checked: {cell.unchecked}" for cell in own if cell.unchecked]
        counts = Counter(cell.status for cell in own)
        yield target, *(str(counts[status]) for status in STATUSES), "; ".join(dict.fromkeys(notes))
