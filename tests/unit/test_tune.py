"""`kernmill tune`, and what later builds make of its results."""

import json

import pytest
import torch

import kernmill as km
from kernmill import ops
from kernmill._cli import main

SPEC = """
[kernels.up]
op = "linear"
x = "bf16[{rows}, 256]"
weight = "bf16[384, 256]"
"""
EXPERTS = """
[kernels.experts]
op = "fused_experts"
x = "bf16[tokens, 64]"
w13 = "bf16[32, 128, 64]"
w2 = "bf16[32, 64, 64]"
topk_weights = "f32[tokens, 2]"
topk_ids = "i32[tokens, 2]"
"""
PROBLEM = "wgmma: bf16 by bf16[384, 256], 193 to 256 rows"
# As version 1 of the file was released. Every later release must build by it.
FORMAT_1 = {
    "format": 1,
    "targets": {"cuda-sm90": {PROBLEM: "rows=256 multipliers=2 bands=1 cluster=2 splits=1"}},
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def spec_file(folder, rows=200):
    (path := folder / "spec.toml").write_text(SPEC.format(rows=rows))
    return str(path)


def test_a_stored_choice_shapes_explanations_and_libraries(cache, tmp_path, capsys):
    def explained():
        assert main(["explain", spec_file(tmp_path), "--target", "cuda-sm90"]) == 0
        return capsys.readouterr().out

    assert "256 x 128" not in explained()
    (cache / "tuning.json").write_text(json.dumps(FORMAT_1))
    assert "256 x 128" in explained()
    km.compile(spec_file(tmp_path), targets="cuda-sm90", out=tmp_path / "dist")
    assert main(["inspect", str(tmp_path / "dist")]) == 0
    assert "256 x 128" in capsys.readouterr().out


@pytest.mark.parametrize("splits", [1, 3])
def test_a_stored_count_of_splits_bounds_stream_k(cache, tmp_path, capsys, splits):
    label = f"rows=64 multipliers=1 bands=1 cluster=1 splits={splits}"
    document = {"format": 1, "targets": {"cuda-sm90": {PROBLEM: label}}}
    (cache / "tuning.json").write_text(json.dumps(document))
    assert main(["explain", spec_file(tmp_path), "--target", "cuda-sm90"]) == 0
    expected = ", stream-K by up to 3" if splits > 1 else ""
    assert f"wgmma, 64 x 64{expected}, for" in capsys.readouterr().out


def test_a_choice_for_a_kernel_that_is_gone_is_passed_over_with_a_note(cache, tmp_path):
    problem = "wgmma: bf16 by bf16[32, 128, 64], 17 to 48 rows an expert"
    choices = {problem: "rows=64 multipliers=1 bands=1 cluster=2 splits=1"}
    (cache / "tuning.json").write_text(json.dumps({"format": 1, "targets": {"cuda-sm90": choices}}))
    (spec := tmp_path / "spec.toml").write_text(EXPERTS)
    with pytest.warns(km.SlowPathWarning, match="17 to 48 rows an expert: its kernel is gone"):
        assert main(["explain", str(spec), "--target", "cuda-sm90"]) == 0


def test_the_jit_cache_is_keyed_by_the_targets_choices(cache, monkeypatch):
    x = torch.empty(2, 8, device="meta")
    with km.precompile("x86-generic"):
        ops.silu_and_mul(x)
        monkeypatch.setenv("KERNMILL_JIT", "0")
        (cache / "tuning.json").write_text(json.dumps(FORMAT_1))
        ops.silu_and_mul(x)
        (cache / "tuning.json").write_text('{"format": 1, "targets": {"x86-generic": {"a": "b"}}}')
        with pytest.raises(km.CompileError, match="not in the cache"):
            ops.silu_and_mul(x)


def test_an_unknown_choice_warns_and_leaves_the_rule(cache, tmp_path, capsys):
    document = {"format": 1, "targets": {"cuda-sm90": {PROBLEM: "rows=7"}}}
    (cache / "tuning.json").write_text(json.dumps(document))
    with pytest.warns(km.SlowPathWarning, match="unknown choice 'rows=7'"):
        assert main(["explain", spec_file(tmp_path), "--target", "cuda-sm90"]) == 0
    assert "wgmma, 32 x 64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ('{"format": 1, "targets": [3]}', "cannot read"),
        ('{"format": 2}', "format version 2"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_kept(cache, tmp_path, text, message):
    (cache / "tuning.json").write_text(text)
    with pytest.raises(km.ArtifactError, match=message):
        km.compile(spec_file(tmp_path), out=tmp_path / "dist")
    assert (cache / "tuning.json").read_text() == text


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_target_that_cannot_run_here_is_refused(cache, tmp_path, capsys):
    assert main(["tune", spec_file(tmp_path), "--target", "cuda-sm90"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["host", pytest.param("cuda-sm90", marks=pytest.mark.gpu)])
def test_tune_measures_every_choice_and_stores_one(cache, tmp_path, capsys, target):
    if target != "host" and not torch.cuda.is_available():
        pytest.skip("there is nothing to precompile")
    (cache / "tuning.json").write_text('{"format": 1, "targets": {"other": {"a": "b"}}}')
    assert main(["tune", spec_file(tmp_path), "--target", target, "--json"]) == 0
    ((name, results),) = json.loads(capsys.readouterr().out).items()
    assert results
    stored = json.loads((cache / "tuning.json").read_text())["targets"]
    assert stored == {"other": {"a": "b"}, name: {p: r["chosen"] for p, r in results.items()}}
    for result in results.values():
        assert len(result["seconds"]) > 1
        assert 0 < result["seconds"][result["chosen"]] <= result["seconds"][result["rule"]]
