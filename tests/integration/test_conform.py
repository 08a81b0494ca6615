"""`kernmill conform` claims no more than happened."""

import json
import re
import shutil
import sys
from pathlib import Path

import misbehaving
import numpy as np
import processes
import pytest

from kernmill._cli import main
from kernmill._conformance import cases, cell, prepare, report, workers
from kernmill._conformance.cell import Cell
from kernmill._conformance.runner import CannotRun, Mismatch, Runner, runner_for
from kernmill._conformance.slice import SLICE
from kernmill.compiler.specs import public_ops
from kernmill.errors import UnsupportedError
from kernmill.targets import REFUSED, TARGETS, host

DOCS = Path(__file__).parents[2] / "docs"
HOST = host.cpu_target()
STRIDED = "linear-float16-8-192-int4_64_False-bias-strided"


def test_the_table_covers_every_op_and_names_each_case_once():
    assert {case.op for case in cases.CASES} >= set(public_ops())
    assert len(cases.BY_NAME) == len(cases.CASES) and set(SLICE.values()) <= set(cases.BY_NAME)


def spoiled(spoil):
    """The processor, after which `spoil` gets the arguments x and out."""

    def run(artifact, entry, values):
        results = runner_for(HOST).run(artifact, entry, values)
        spoil(values[0], values[-1])
        return results

    return run


def write_past_a_row(x, out):
    np.lib.stride_tricks.as_strided(out, (1, out.shape[1] + 1))[0, -1] = 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, out: np.multiply(out, 1.004, out=out), "relative error of 0.00.*limit is 0.002"),
        (lambda x, out: out.put(0, np.nan), "relative error of nan"),
        (lambda x, out: x.put(0, 9), "wrote to an input"),
        (write_past_a_row, "between the elements"),
    ],
)
def test_a_trial_notices(spoil, message):
    first = prepare.trials(cases.BY_NAME[STRIDED], HOST)[0]
    first.attempt(spoiled(lambda x, out: None))
    with pytest.raises(Mismatch, match=message):
        first.attempt(spoiled(spoil))


@pytest.mark.parametrize(
    ("error", "status"),
    [(CannotRun, "built"), (UnsupportedError, "unsupported"), (ValueError, "failed")],
)
def test_one_call_that_does_not_run_decides_the_cell(error, status, monkeypatch):
    def spoil(x, out):
        if len(x) == 3:
            raise error("three rows")

    monkeypatch.setattr(cell, "runner_for", lambda _: Runner("emulated", "a mock", spoiled(spoil)))
    found = cell.prove(Cell(HOST.name, "linear", STRIDED))
    assert (found.status, found.by) == (status, None) and "three rows" in found.reason


def test_a_failed_check_of_the_code_fails_the_cell(monkeypatch):
    def lacking(*_):
        raise Mismatch("it has no dot product")

    monkeypatch.setattr(cell, "instructions_in", lacking)
    found = cell.prove(Cell(HOST.name, "linear", STRIDED))
    assert (found.status, found.reason) == ("failed", "it has no dot product")


@pytest.mark.targets
def test_a_crash_or_a_hang_costs_one_cell():
    cells = [Cell("", "", name) for name in ("crash", "sound", "hang", "also sound")]
    done = workers.each(misbehaving.work, cells, jobs=2, seconds=20)
    assert {each.case: (each.status, each.reason) for each in done} == {
        "crash": ("failed", "it crashed: Killed"),
        "hang": ("failed", "it ran out of time"),
        "sound": ("ran", None),
        "also sound": ("ran", None),
    }


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    assert main(["conform", "--case", f"norm,{STRIDED}", "--jobs=1", "--export", str(folder)]) == 0
    return folder


def test_an_export_claims_only_to_be_built(kit):
    assert [each.status for each in report.read(kit / "report.json")] == ["built"] * 2


def test_a_replay_needs_no_compiler_and_no_torch(kit, tmp_path):
    for name in ("torch", "torch_mlir", "ziglang", "jinja2", "sympy", "tqdm", "filelock"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = sys.executable, "-m", "kernmill", "conform", "--replay", kit, "--json", "--jobs=1"
    output = processes.run(*command, PYTHONPATH=tmp_path, KERNMILL_JIT=0)
    assert [each["status"] for each in json.loads(output)["cells"]] == ["ran"] * 2


@pytest.mark.parametrize("damaged", ["*.vmfb", "*.npz"])
def test_a_damaged_cell_fails_alone(kit, damaged, tmp_path, capsys):
    shutil.copytree(kit, tmp_path / "kit")
    path = next(tmp_path.glob(f"kit/*/{STRIDED}/{damaged}"))
    path.write_bytes(path.read_bytes()[:-100])
    assert main(["conform", "--replay", str(tmp_path / "kit"), "--jobs=1"]) == 1
    *rows, _, header, totals = capsys.readouterr().out.splitlines()
    assert [row.split()[2] for row in rows] == ["failed", "ran"] and "cannot read" in rows[0]
    counts = dict(zip(header.split(), map(int, totals.split()[1:6]), strict=True))
    assert counts == {"ran": 1, "emulated": 0, "built": 0, "unsupported": 0, "failed": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op linaer", "unknown op 'linaer'; did you mean 'linear'"),
        ("--case nothing", "no case has 'nothing' in its name"),
        ("--op linear --case norm", "no case meets all of"),
        ("--target cuda-sm75", "it has no bf16 tensor cores"),
        ("--jobs 0", "--jobs: expected a number above zero"),
        ("--export KIT", "expected a new or empty folder"),
        ("--export KIT/report.json", "cannot make"),
        ("--replay KIT/..", "as a report of kernmill conform"),
        ("--replay KIT --target cuda-sm90", "but not cuda-sm90"),
    ],
)
def test_a_mistake_exits_with_2(arguments, message, kit, capsys):
    assert main(["conform", *(word.replace("KIT", str(kit)) for word in arguments.split())]) == 2
    assert message in capsys.readouterr().err


def test_the_page_says_what_is_proven_of_every_target():
    tables = (DOCS / "targets.md").read_text().partition("## What has been proven")[2]
    names = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"(?m)^\| ([^|]*)", tables)))
    assert sorted(names) == sorted([*TARGETS, *REFUSED])
