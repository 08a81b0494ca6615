"""The GPU benchmark, as far as it goes without a GPU."""

import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.cuda import cases, report, turns, workers
from benchmarks.cuda.problems import Attention, DeltaRule, Experts, Linear, Moe
from benchmarks.cuda.rows import drawn, fixed, sweep

TINY = Experts("tiny", 8, 2, 128, 128)


def test_the_fixed_rows_cover_every_family():
    problems = fixed.problems()
    assert len({problem.name for problem in problems}) == 231
    kinds = Counter(type(problem) for problem in problems)
    assert kinds == {Linear: 98, Moe: 77, Attention: 52, DeltaRule: 4}


def test_a_seed_decides_the_drawn_rows():
    names = [[problem.name for problem in drawn.problems(seed, 32)] for seed in (1, 1, 2)]
    assert names[0] == names[1] != names[2]
    assert len(set(names[0])) == 32


def test_every_row_builds():
    problems = [*fixed.problems(), *drawn.problems(0, 256), *sweep.problems()]
    for case in cases.of_problems(problems, with_peers=False):
        row = case.build("meta")
        assert "kernmill" in row.contenders
        assert 0 < row.rotated <= max(row.bytes, 1 << 27) and row.flops > 0, case.name


def test_the_suites_build():
    chosen = [
        case for case in cases.of_suites() if not re.match("format (?!awq)|step.*8B", case.name)
    ]
    assert all("kernmill" in case.build("meta").contenders for case in chosen)


@pytest.mark.parametrize(
    "sizes",
    [
        Linear("int4", 1024, 256, 3),
        Moe("mxfp4", TINY, 5, skew=1),
        Attention("mixed", [(1, 70), (20, 50)], 4, 2, 64, window=24, has_sinks=True),
        DeltaRule(2, 9, 2),
    ],
    ids=lambda problem: problem.name,
)
def test_the_references_are_what_kernmill_computes(sizes):
    problem = replace(sizes, device="cpu")
    expected, got = problem.reference(), problem.ours()["kernmill"](0)()
    assert torch.dist(got.float().view_as(expected), expected) < 0.01 * expected.norm()


def entry(family, nbytes=3_000_000, **contenders):
    results = {
        name: result if isinstance(result, dict) else {"us": result, "error": 0.001}
        for name, result in contenders.items()
    }
    return {"family": family, "bytes": nbytes, "flops": 0, "contenders": results}


def test_the_report_ranks_against_the_best_right_peer():
    rows = {
        "a": entry("GEMM", kernmill=10, fast=20, slow=90, wrong={"us": 1, "error": float("nan")}),
        "b": entry("GEMM", kernmill=8, fast=1, kernmill_variant=0.5),
        "c": entry("MoE", kernmill=5, slow=5, broken={"failed": "Traceback\nValueError: no\n"}),
        "d": entry("MoE", kernmill={"us": 1, "error": 0.9}, slow=5),
        "e": entry(None, kernmill=1, torch=100),
    }
    results = {"commit": "abc", "torch": "2", "peers": {}, "missing": {"FLA": "why"}, "rows": rows}
    assert report.summary(results).splitlines()[4:] == [
        "| GEMM | 2 | 1 / 0 / 1 | 0.50 | 0.12 | b | fast |",
        "| MoE | 1 | 0 / 1 / 0 | 1.00 | 1.00 | c | slow |",
        "| All | 3 | 1 / 1 / 1 | 0.63 | 0.12 | b | fast |",
        "",
        "- FLA is missing: why",
        "- Not ranked: 1 rows, such as d",
        "- a: wrong WRONG (error nan)",
        "- c: broken FAILED (ValueError: no)",
        "- d: kernmill WRONG (error 0.9)",
    ]


def test_a_jump_is_between_neighbours_and_beyond_the_added_work():
    rows = {f"gemm M={m}": entry("GEMM", kernmill=us) for m, us in ((8, 4), (16, 10), (17, 15))}
    rows |= {f"moe T={t}": entry("MoE", t * 3_000_000, kernmill=us) for t, us in ((1, 5), (2, 11))}
    assert report.largest_jumps(rows) == {"gemm": (1.5, 16), "moe": (1.1, 1)}


def test_slowdowns_are_those_beyond_the_noise():
    before = {name: entry("GEMM", kernmill=100) for name in "abc"}
    after = {"a": entry("GEMM", kernmill=102), "b": entry("GEMM", kernmill=110)}
    assert report.slowdowns(before, after).splitlines()[4:] == ["| b | 100.0 | 110.0 | +10% |"]


def test_whoever_times_has_the_gpu_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    present, seen = [], []

    def work(_):
        for phase in (turns.preparing, turns.timing) * 5:
            with phase():
                present.append(phase)
                time.sleep(0.002)
                seen.append(present.copy())
                present.remove(phase)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [phases for phases in seen if turns.timing in phases] == [[turns.timing]] * 20


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_crash_costs_only_its_own_row():
    tasks = [lambda: {"value": 0}, lambda: os._exit(3), lambda: 1 / 0, lambda: {"value": 3}]
    results = dict(workers.run(tasks, [[0, 1, 2, 3]], jobs=2))
    assert (results[0], results[3]) == ({"value": 0}, {"value": 3})
    assert results[1] == {"failed": "its process ended with status 3"}
    assert "ZeroDivisionError" in results[2]["failed"]
