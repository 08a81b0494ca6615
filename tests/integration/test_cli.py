"""The `kernmill` command."""

import json
import re
import sys
from pathlib import Path

import processes
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill._cli import main, reports
from kernmill.runtime.drivers import devices
from kernmill.targets import TARGETS, toolchain

EXAMPLE = Path(__file__).parents[2] / "examples" / "layer.toml"
SPEC = """
[kernels.block]
op = "model.py:block"
x = "f32[tokens, 8]"
weight = "f32[8, 8]"

[kernels.gate]
op = "silu_and_mul"
x = "f32[tokens, 8]"
kernel = "generated"
"""
MODEL = """
from kernmill import ops

def block(x, weight):
    return ops.linear(x + 1, weight)
"""


@pytest.fixture
def kernmill(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def test_compile_emit_and_inspect(kernmill, tmp_path):
    (tmp_path / "spec.toml").write_text(SPEC)
    (tmp_path / "model.py").write_text(MODEL)
    out, stages, targets = tmp_path / "out", tmp_path / "stages", ["cuda-sm90", "x86-avx2"]
    options = "--target", ",".join(targets), "--out", out, "--emit", stages
    printed = kernmill("compile", tmp_path / "spec.toml", *options)
    assert [line.split()[0] for line in printed.splitlines()] == [
        str(out / f"{target}.vmfb") for target in targets
    ]
    x, weight = torch.randn(3, 8), torch.randn(8, 8)
    assert_close(km.load(out).block(x, weight), (x + 1) @ weight.T)

    for target, suffix in zip(targets, ("cu", "cc"), strict=True):
        stage_texts = {
            "block/1-export.py": "torch.ops.kernmill.linear",
            "block/2-graph.txt": "x: f32[tokens, 8]",
            "block/3-selection.txt": "linear(f32[tokens, 8], f32[8, 8])",
            "regions/*.torch.mlir": "torch.aten.mul",
            "regions/*.linalg.mlir": "linalg.generic",
            f"kernels/aten_loops*.{suffix}": "// add",
            f"kernels/gemm*.{suffix}": "// Op: linear(x=f32[tokens, 8], weight=f32[8, 8], ",
            "module.mlir": "flow.dispatch",
            "manifest.json": '"format": 1',
        }
        for pattern, text in stage_texts.items():
            assert text in next((stages / target).glob(pattern)).read_text(), pattern

    report = kernmill("inspect", out, "--json")
    assert list(report) == targets
    for target, facts in report.items():
        assert facts["bytes"] == (out / f"{target}.vmfb").stat().st_size
        assert facts["entries"]["block"]["parameters"]["x"] == "f32[tokens, 8]"
    text = kernmill("inspect", out / "cuda-sm90.vmfb")
    assert "block(x: f32[tokens, 8], weight: f32[8, 8])" in text and "a slow path" in text


def test_explain_gives_the_kernels_and_the_reasons(kernmill):
    targets = "--target", "x86-generic", "--target", "SM_90"
    report = kernmill("explain", EXAMPLE, *targets, "--json")
    [on_gpu], [on_cpu] = report["cuda-sm90"]["down"], report["x86-generic"]["down"]
    assert (on_gpu["tier"], on_gpu["slow"]) == ("tuned", False)
    assert (on_cpu["tier"], on_cpu["slow"]) == ("portable", True)
    text = kernmill("explain", EXAMPLE, "--target", "x86-generic")
    assert on_cpu["passed_over"] and ") + torch(add) -> simd" in text
    for name, reason in on_cpu["passed_over"]:
        assert f"not {name}: it {reason}" in text


def test_targets(kernmill, monkeypatch):
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-generic")
    report = kernmill("targets", "--json")
    assert report["x86-generic"]["runs_here"] and not report["x86-avx2"]["runs_here"]
    assert all(report[name]["builds_here"] for name in TARGETS)
    assert not report["arm-neon"]["runs_here"] and not report["metal"]["runs_here"]
    assert report["ppc64le"] == {"supported": False, "reason": "IREE has no back end for it"}
    assert [line.split()[0] for line in kernmill("targets").splitlines()] == list(report)


@pytest.mark.parametrize(
    ("chips", "running"),
    [
        (["sm_89", "sm_86", "sm_80"], ["cuda-sm86", "cuda-sm89"]),  # sm_80 has more shared memory.
        (["gfx942"], ["hip-gfx942"]),
        (["gfx900"], []),
    ],
)
def test_targets_beside_a_gpu_and_without_nvrtc(chips, running, kernmill, monkeypatch):
    monkeypatch.setattr(reports, "_gpus", lambda: [("cuda:0", chips[0])])
    monkeypatch.setattr(devices, "features", lambda device: frozenset(chips))
    monkeypatch.setattr(toolchain, "version", lambda name: None if "nvrtc" in name else "1")
    report = kernmill("targets", "--json")
    gpus = [name for name in TARGETS if name.startswith(("cuda", "hip"))]
    assert sorted(name for name in gpus if report[name]["runs_here"]) == running
    buildable = [name for name in TARGETS if report[name]["builds_here"]]
    assert buildable == [name for name in TARGETS if not name.startswith("cuda")]
    assert buildable == kernmill("doctor", "--json")["can_build"]
    assert re.search("cuda-sm90 +no compiler here", kernmill("targets"))


def test_ops(kernmill):
    report = kernmill("ops", "--json")
    assert list(report) == km.ops.__all__
    assert report["write_kv"]["writes"] == ["k_cache", "v_cache"]
    assert "silu_and_mul(x, *, out=None)" in kernmill("ops")


def test_doctor(kernmill, monkeypatch, tmp_path, capsys):
    report = kernmill("doctor", "--json")
    assert not report["problems"] and "cuda-sm90" in report["can_build"]
    assert report["packages"]["torch"] == torch.__version__
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "file" / "cache"))
    assert main(["doctor"]) == 1
    assert "file/cache is not writable" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile missing.toml", "missing.toml: cannot be read: No such file"),
        ("compile missing.py", "missing.py: cannot be read: No such file"),
        ("explain .", ": cannot be read: Is a directory"),
        ("compile spec.toml --target x86-avx", "unknown target 'x86-avx'; did you mean"),
        ("compile spec.toml --target cuda-sm75", "not supported: it has no bf16 tensor cores"),
        ("compile spec.toml --emit spec.toml", "cannot write the library or its stages"),
        ("cache --all", "--all need `cache prune`"),
        ("inspect .", "holds no .vmfb file"),
        ("inspect spec.toml", "it is damaged, or not kernmill's"),
    ],
)
def test_a_mistake_exits_with_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("spec.toml").write_text('[kernels.a]\nop = "silu_and_mul"\nx = "f32[4]"')
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["spec.toml"]


@pytest.mark.parametrize("arguments", [[], ["build"], ["inspect", "nowhere"], ["explain", "a.py"]])
def test_the_process_prints_no_traceback(arguments, tmp_path):
    (tmp_path / "a.py").write_text('kernels = {"a": {"op": lambda x: 1 / 0, "x": "f32[4]"}}')
    process = processes.start(sys.executable, "-m", "kernmill", *arguments, cwd=tmp_path)
    output, errors = processes.finish(process, status=2)
    assert not output and "kernmill: error: " in errors and "Traceback" not in errors
