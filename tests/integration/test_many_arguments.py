"""Kernels with more arguments than a dispatch of IREE has room for, on every route."""

import importlib
from functools import partial

import backends
import mock_gpu
import pytest
import ranks
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill.runtime import threads
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.executors import vm
from kernmill.runtime.program import Program

SHAPES = (2, 3, 4), (3, 2, 5), (2, 0, 3)
SPEC = {"kernels": {"blend": {"op": "many:blend", **dict.fromkeys("xy", "f32[a, b, c, 20]")}}}


def check(run, shapes=SHAPES, **options):
    many = importlib.import_module("many")
    for shape in shapes:
        args = many.arguments(*shape) | options
        assert torch.equal(run("many_blend", args), many.blend.definition(**args))


def _on_the_cpu():
    many, bindings, bind = importlib.import_module("many"), [], vm.Module.bind
    vm.Module.bind = lambda *args: bindings.append(args) or bind(*args)

    def run(op, args):
        return many.blend(**args)

    for gain in (0.5, 2.0, -1.0):  # New addresses and floats, for one command list.
        check(run, SHAPES[:1], gain=gain)
    assert len(bindings) == 1
    check(run)
    threads.pool = lambda: (2, 0)  # IREE's own workers, which have no command list.
    check(run)


def test_a_cpu_runs_them_from_a_command_list_and_through_iree():
    ranks.alone(_on_the_cpu)


def _near_the_limits():
    run = backends.cpu("host")
    for options in ({"terms": 6}, {"terms": 7}, {"terms": 116}, {"temporaries": 29}):
        check(run, SHAPES[:1], **options)
    with pytest.raises(km.CompileError, match=r"would need 9\d\d words .* has room for 960"):
        check(run, terms=120)
    with pytest.raises(km.CompileError, match="takes 30 temporaries, and a launch has room for 29"):
        check(run, temporaries=30)


@pytest.mark.thorough
def test_the_real_limits_are_named():
    ranks.alone(_near_the_limits)


def _emulated(folder, target):
    from kernmill.compiler.backend import spill

    def run(artifact, op, args):
        return emulator.run(artifact, "blend", [args["x"], args["y"], args["gain"], 18, 1, None])

    for launches in (2, 6):
        artifact = Artifact.read(*km.compile(SPEC, targets=target, out=folder))
        steps = artifact.manifest.entries["blend"].plan.steps
        assert len(steps) == launches and (launches == 6 or len(steps[0].arguments) > 140)
        check(partial(run, artifact))
        spill.made_direct = lambda plan, *_: plan  # The plan is then what IREE's driver launches.


@pytest.mark.targets
@pytest.mark.parametrize("target", ["cuda-sm90", "hip-gfx942"])
def test_a_launch_plan_passes_every_word_and_iree_spills_some(tmp_path, target):
    ranks.alone(_emulated, tmp_path, target)


def _through_irees_hip_driver(folder):
    many = importlib.import_module("many")
    (path,) = km.compile(SPEC, targets="hip-gfx942", out=folder)
    machine, seen = mock_gpu.Machine("gfx942"), []
    machine.describe(Artifact.read(path))
    args = many.arguments(2, 3, 4)
    x, y, out = map(machine.place, (args["x"], args["y"], torch.empty(2, 3, 4, 20)))
    for driver in (None, "iree"):
        km.load(folder, device="hip", driver=driver).blend(x, y, gain=0.5, out=out)
        seen.append(machine.launches())
    (_, direct), (*_, first, second, indirect) = seen
    assert direct.grid == indirect.grid == (24, 1, 1)
    assert (
        direct.arguments[2:] == indirect.arguments[3:] + first.arguments[3:] + second.arguments[3:]
    )


@pytest.mark.targets
def test_irees_hip_driver_passes_the_same_words(tmp_path):
    ranks.alone(_through_irees_hip_driver, tmp_path)


def _on_the_gpu(precompiling):
    def run(iree_driver, op, args):
        moved = {name: backends.move(value, "cuda") for name, value in args.items()}
        artifact, values = backends.artifact_for(op, moved, "cuda-sm90")
        return Program(artifact, "cuda", iree_driver=iree_driver).check(op, values)(values).cpu()

    if precompiling:
        args = importlib.import_module("many").arguments(*SHAPES[0])
        backends.artifact_for("many_blend", args, "cuda-sm90")
    else:
        for iree_driver in (False, True):
            check(partial(run, iree_driver))


@pytest.mark.gpu
def test_both_cuda_drivers_run_them(gpu):
    ranks.alone(_on_the_gpu, gpu.device == "meta")
