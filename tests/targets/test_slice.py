"""The slice on one target of each kind, and one case of it on each of their siblings."""

import itertools

import pytest

from kernmill._conformance import cases, cell
from kernmill._conformance.runner import runner_for
from kernmill._conformance.slice import SLICE
from kernmill.targets import TARGETS, spirv

pytestmark = pytest.mark.targets
LEADING = ("x86-amx", "arm-i8mm", "cuda-sm80", "hip-gfx942", "hip-gfx1201", *spirv.DEVICES)


def _cells():
    in_turn = itertools.cycle(("int4", "decode", "w8a8", "prefill"))
    for target in TARGETS:
        yield from ((target, label) for label in (SLICE if target in LEADING else [next(in_turn)]))


@pytest.mark.parametrize(("name", "label"), list(_cells()))
def test_cell(name, label):
    target, case = TARGETS[name], cases.BY_NAME[SLICE[label]]
    found, runner = cell.prove(cell.Cell(name, case.op, str(case))), runner_for(target)
    if name in spirv.DEVICES and label == "w8a8":
        assert found.status == "unsupported" and "only microkernels" in found.reason
    elif name == "metal" and isinstance(runner, str):
        assert (found.status, found.reason) == ("built", runner)
    elif found.kernels == ["wgmma (tuned)"] and runner.evidence == "emulated":
        assert found.status == "built" and "wgmma" in found.reason
    else:
        assert found.status in ("ran", "emulated"), found.reason
    if name not in spirv.DEVICES and target.isa != "generic":
        assert all("(tuned)" in kernel for kernel in found.kernels)
        assert not found.unchecked
        if label == "w8a8" and (target.device != "cpu" or target.dot_products):
            assert set(found.instructions) - {"(spills)"}
