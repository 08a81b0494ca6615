"""A case is a row that is yet to be built, in whichever process gets it."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks import suites
from benchmarks.cuda import peers
from benchmarks.cuda.problems import Problem
from benchmarks.cuda.report import floor_us
from benchmarks.cuda.timing import Row, Run

_GRAPH_US = 600  # The least that a replay should take.


class Case(NamedTuple):
    name: str
    family: str | None  # The suites' rows have none, and are left out of the means.
    group: Hashable  # The cases of a group share weights, so one process builds them all.
    build: Callable[[str], Row]  # On a device.


def of_problems(problems: list[Problem], with_peers: bool) -> list[Case]:
    return [Case(p.name, p.family, p.group, partial(_row, p, with_peers)) for p in problems]


def of_suites() -> list[Case]:
    def group(name: str) -> str:
        return name.partition(",")[0] if name.startswith("step") else name

    rows = (row for suite in suites("benchmarks.cuda.suites") for row in suite.items())
    return [Case(name, None, group(name), build) for name, build in rows]


def _row(sizes: Problem, with_peers: bool, device: str) -> Row:
    problem = replace(sizes, device=device)
    numbered = problem.ours() | (peers.contenders(problem) if with_peers else {})
    contenders = {name: _counting(make) for name, make in numbered.items()}
    work = problem.bytes, problem.flops
    calls = max(4, int(_GRAPH_US / max(floor_us(*work), 5)))
    return Row(problem.reference, contenders, *work, calls, problem.rotated)


def _counting(make: Callable[[int], Run]) -> Callable[[], Run]:
    copies = itertools.count()
    return lambda: make(next(copies))
