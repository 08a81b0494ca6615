"""What `explain` promises, `compile` does. `--seed` and `--draws` choose other specs, or more."""

import dataclasses
import re

import pytest
import random_specs

import kernmill as km
from kernmill._cli import main, reports
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import TARGETS, toolchain

SPEC = '[kernels.a]\nop = "silu_and_mul"\nx = "f32[4]"'


def assert_agreement(target, spec, out):
    try:
        promised = reports.explain(spec, [TARGETS[target]]).data[target]["entry"]
    except (km.SpecError, km.UnsupportedError) as refusal:
        with pytest.raises(type(refusal), match=re.escape(str(refusal))):
            km.compile(spec, targets=target, out=out)
        assert not list(out.iterdir())
        return type(refusal).__name__
    [path] = km.compile(spec, targets=target, out=out)
    manifest = Artifact.read(path).manifest
    assert (manifest.target, manifest.device) == (target, TARGETS[target].device)
    assert [dataclasses.asdict(choice) for choice in manifest.entries["entry"].choices] == promised
    return "built"


@pytest.mark.targets
def test_explain_and_compile_agree(draw, tmp_path):
    assert_agreement(*random_specs.draw(draw), tmp_path)


def test_a_tensor_may_have_all_its_axes_but_the_last_dynamic(tmp_path):
    spec = {"kernels": {"entry": {"op": "silu_and_mul", "x": "f32[a, b, c, d, e, f, g, 64]"}}}
    assert assert_agreement("x86-generic", spec, tmp_path) == "built"


def test_a_kernel_that_outgrows_shared_memory_is_refused(tmp_path):
    spec = {"kernels": {"entry": {"op": "hadamard_transform", "x": "f32[rows, 32768]"}}}
    assert reports.explain(spec, [TARGETS["cuda-sm90"]]).data
    with pytest.raises(km.UnsupportedError, match="KiB of shared memory, and hip-gfx942 has 64"):
        reports.explain(spec, [TARGETS["hip-gfx942"]])
    assert assert_agreement("hip-gfx942", spec, tmp_path) == "UnsupportedError"


@pytest.mark.parametrize("target", TARGETS)
def test_a_missing_tool_is_an_error_and_nothing_is_built(target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.toml").write_text(SPEC)
    for package in toolchain.PACKAGES[TARGETS[target].device]:
        monkeypatch.setattr(toolchain, "version", lambda n, p=package: None if n == p else "1")
        for command in ("compile spec.toml", "explain spec.toml", "conform --export out"):
            assert main([*command.split(), "--target", f"{target},x86-generic"]) == 2
            assert f"building for {target} needs {package}" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["spec.toml"]
