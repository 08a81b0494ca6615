"""kernmill/ops.pyi."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
from typing import Any, assert_type
import numpy as np
from torch import Tensor, nn
from numpy.typing import NDArray
import kernmill as km
from kernmill import ops

def calls(x: Tensor, gain: nn.Parameter, array: NDArray[np.float32], w: km.Weight) -> None:
    assert_type(ops.linear(x, w, act_quant="int8"), Tensor)
    assert_type(km.ops.rms_norm(gain, gain, out=x), Tensor)
    assert_type(ops.rms_norm(array, array), NDArray[Any])
    assert_type(ops.paged_attention(x, x, x, x, x), Tensor)
    assert_type(ops.paged_attention(x, x, x, x, x, return_lse=True), tuple[Tensor, Tensor])
    ops.linear(x)  # call-arg
    ops.rms_norm(x, epsilon=1e-5)  # call-arg
    ops.rms_norm(x, eps="small")  # arg-type
    ops.rms_norm(x, w)  # arg-type
    ops.linaer(x, w)  # attr-defined
"""


def test_it_is_current():
    tool = runpy.run_path(str(ROOT / "tools/write_stub.py"))
    assert tool["STUB"].read_text() == tool["text"](), "run `python tools/write_stub.py`"


@pytest.mark.long
def test_mypy_refuses_the_wrong_calls_and_no_others(tmp_path):
    (package := tmp_path / "kernmill").mkdir()
    for path in (*(ROOT / "kernmill").iterdir(), ROOT / "runtime"):
        (package / path.name).symlink_to(path)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"(?m)^program\.py:(\d+): error: .*\[(.*)\]$", printed)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], printed
