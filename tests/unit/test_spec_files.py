"""Specs as people write them, and their mistakes."""

import json
import os
import tempfile

import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._cli import main
from kernmill.compiler.frontend.spec_file import Spec
from kernmill.targets import host

NORM = '[kernels.a]\nop = "rms_norm"\nx = "bf16[tokens, 8]"\nweight = "bf16[8]"\n'
LINEAR = '[kernels.a]\nop = "linear"\nx = "bf16[tokens, 8]"\n'
MODEL = """
import torch
GAIN = torch.ones(8)
def scaled(x): return x * GAIN
def broken(x): return x @ x[:3]
"""


def test_a_python_spec_with_a_helper_beside_it(tmp_path):
    (tmp_path / "spec_helper.py").write_text("def double(x): return 2 * x")
    (tmp_path / "spec.py").write_text(
        "import torch\n"
        "from kernmill import ops\n"
        "from spec_helper import double\n"
        "def ramp(x, step): return double(x) + torch.tensor(0.5) * step\n"
        "kernels = {\n"
        "    'ramp': {'op': ramp, 'x': 'f32[lambda, 2]', 'step': 'i32'},\n"
        "    'top': {'op': ops.topk_softmax, 'logits': 'f32[N, S, 2]', 'k': 1},\n"
        "}\n"
    )
    km.compile(tmp_path / "spec.py", out=tmp_path)
    lib, x = km.load(tmp_path), torch.randn(3, 2)
    for step in (5, -2):
        assert_close(lib.ramp(x, step), 2 * x + 0.5 * step)
    assert lib.top(x[None])[1].flatten().tolist() == x.argmax(1).tolist()


def test_a_scalar_named_by_its_type_keeps_the_ops_default(tmp_path, capsys):
    caches = dict.fromkeys(("k_cache", "v_cache"), "f32[blocks, 4, 1, 16]")
    tables = {"block_table": "i32[seqs, pages]", "seq_lens": "i32[seqs]"}
    entry = {"op": "paged_attention", "q": "f32[tokens, 1, 16]", **caches, **tables}
    km.compile({"kernels": {"a": entry | {"scale": "f32", "window": "i32"}}}, out=tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    assert "scale: f32 = 0.25, causal=True, window: i32," in capsys.readouterr().out


@pytest.mark.parametrize(
    "data",
    [
        NORM.replace("\n", "\r\n").encode("utf-8-sig"),
        NORM.encode("utf-16"),
        NORM.replace("bf16[tokens, 8]", " torch.bfloat16 [ tokens,8 ] ").encode(),
        NORM.replace("bf16", "BF16").encode(),
    ],
    ids=["windows", "utf-16", "torch-dtype-and-spaces", "capitals"],
)
def test_other_spellings_mean_the_same(data, tmp_path, capsys):
    (tmp_path / "spec.toml").write_bytes(data)
    assert main(["explain", str(tmp_path / "spec.toml"), "--json"]) == 0
    [report] = json.loads(capsys.readouterr().out).values()
    assert report["a"][0]["call"] == "rms_norm(bf16[tokens, 8], bf16[8])"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"expected at least one \[kernels.NAME\] table"),
        ("[kernels", "is not valid TOML: "),
        (NORM.replace("kernels", "kernel"), "unknown table 'kernel'; did you mean 'kernels'"),
        (NORM.replace(".a]", ".pack]"), "kernels.pack: expected a name of letters"),
        ("[kernels.a]", "kernels.a: expected a table with a key such as op"),
        (NORM.replace("rms_norm", "rmsnorm"), "op: unknown op 'rmsnorm'; did you mean 'rms_norm'"),
        (NORM.replace("rms_norm", "RMS_NORM"), "unknown op 'RMS_NORM'; did you mean 'rms_norm'"),
        (NORM.replace("op =", "Op ="), "kernels.a: .*got the key 'Op': did you mean 'op'"),
        ('target = "sm_90"\n' + NORM, "Targets are given with --target"),
        (NORM.replace("bf16[8]", "bflaot16[8]"), "weight: unknown dtype .*did you mean 'bf16'"),
        (NORM + 'kernel = "generatd"', "kernel: unknown kernel 'generatd'; did you mean 'gen"),
        (NORM + "stepwise = 1", "stepwise: expected true or false, got 1"),
        (NORM.replace("tokens", "größe"), "x: expected a number or a word .*ASCII"),
        (NORM.replace("tokens", "n" * 101), "x: expected a number or a word .*up to 100"),
        (NORM.replace("tokens", "1, " * 7 + "1"), "x: expected at most 8 axes"),
        (NORM.replace("tokens", str(2**31)), "x: expected .*sizes 1 to 2147483647"),
        (NORM.replace("tokens", f"{2**20}, {2**20}"), "x: expected at most [0-9,]+ elements"),
        (LINEAR + f'weight = {{ format = "int4", shape = [{2**31}, 8] }}', "weight: .*sizes 1 to"),
        (LINEAR + 'weight = { format = "nvpf4", shape = [4, 8] }', "did you mean 'nvfp4'"),
        (LINEAR.replace("linear", "torch:sin"), "op: .* has no signature"),
        (LINEAR.replace("linear", ".model:f"), "op: cannot import .model"),
        pytest.param(NORM + "#" * 2**22, "expected a file of at most 4 MiB", id="long"),
        pytest.param("a = " + "[" * 9999, "is not valid TOML", id="deep"),
        pytest.param(
            "".join(f"[kernels.k{n}]\n" for n in range(4097)), "at most 4096 kernels", id="many"
        ),
        (NORM + "epsilon = 0.5", "kernels.a: unknown key 'epsilon'; did you mean 'eps'"),
        (NORM + 'eps = "small"', "eps: expected a number of type f32.*got 'small'"),
        (NORM + "eps = nan", "eps: expected a number of type f32.*got nan"),
        (NORM + "eps = 1e60", r"eps: expected a number of type f32.*got 1e\+60"),
        (NORM + 'eps = "i32"', "eps: expected a number of type f32.*got 'i32'"),
        (NORM + "kernel = 5", "unknown kernel 5"),
        (NORM + 'out = "bf16[tokens, 9]"', "out: expected size 8 on axis 1 .*got 9"),
        (NORM.replace("bf16[8]", "bf17[8]"), "weight: unknown dtype 'bf17'"),
        (NORM.replace("bf16[8]", "bf16(8)"), r"weight: expected a tensor type .*got 'bf16\(8\)'"),
        (NORM.replace("[8]", "[-8]"), "weight: expected a number or a word for a size, got '-8'"),
        (NORM.replace("[8]", "[0]"), r"weight: expected .*sizes 1 to .*got 'bf16\[0\]'"),
        (NORM.replace("[8]", "[9]"), "weight: expected size 8 on axis 0 .*got 9"),
        (NORM.replace("8]", "hidden]"), "x: expected a static size above zero for hidden"),
        (LINEAR, "expected a type or value for weight, got none"),
        (LINEAR + 'weight = { format = "int4" }', "weight: expected a weight such as"),
        (LINEAR + 'weight = { format = "int7", shape = [4, 8] }', "unknown format 'int7'"),
        (LINEAR + 'weight = { format = "int4", shape = [4, 8], groups = 4 }', "key 'groups'"),
        (LINEAR + 'weight = { format = "int4", shape = [4, 8], group = 0 }', "group: .*got 0"),
        (LINEAR.replace("linear", "absent.py:f"), r"absent\.py.*No such file"),
        (LINEAR.replace("linear", "absent_module:f"), "op: cannot import absent_module"),
        (LINEAR.replace("linear", "model.py:scale"), "unknown function 'scale'; did you mean"),
        (LINEAR.replace("linear", "model.py:broken"), "kernels.a: a cannot be traced"),
        (LINEAR.replace("linear", "model.py:scaled"), r"uses a tensor f32\[8\] that is not an arg"),
    ],
)
def test_a_mistake_names_the_file_the_kernel_and_the_key(text, message, tmp_path):
    (tmp_path / "spec.toml").write_text(text, encoding="utf-8")
    (tmp_path / "model.py").write_text(MODEL)
    with pytest.raises(km.SpecError, match=rf"spec\.toml: .*{message}"):
        km.compile(tmp_path / "spec.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", ["../up", "a/b", "a.b", 'a"', "a\n", "", "_a", "1a", "größe", "class", "a" * 101, 5]
)
def test_a_kernels_name_is_checked_before_it_reaches_a_path(name, tmp_path):
    table = {"op": "rms_norm", "x": "f32[2, 8]", "weight": "f32[8]"}
    with pytest.raises(km.SpecError, match="expected a name of letters"):
        km.compile({"kernels": {name: table}}, out=tmp_path / "a/out", emit=tmp_path / "a/emit")
    assert not list(tmp_path.iterdir())


def test_names_that_mean_something_elsewhere_and_odd_folders_work(tmp_path, monkeypatch):
    def norm(status, größe, kernel=1):
        return ops.rms_norm(status, größe[0]) * kernel

    sizes = {"status": "f32[int, n+1, n_plus_1, 8]", "größe": "f32[None, 8]"}
    kernels = {"void": {"op": norm, "kernel": 2, **sizes}, "Void": {"op": norm, **sizes}}
    folder = tmp_path / "größe 模型 'a' \"b\" \\c $d"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    with pytest.warns(UserWarning, match="void and Void differ only by case"):
        km.compile({"kernels": kernels}, out=folder / "out", emit=folder / "stages")
    lib, x, gain = km.load(folder / "out"), torch.randn(2, 3, 4, 8), torch.randn(5, 8)
    expected = torch.rms_norm(x, [8], gain[0], 1e-6)
    assert_close((lib.void(x, gain), lib.Void(x, gain)), (2 * expected, expected))


@pytest.mark.parametrize("name", ["status", "scratch"])
def test_a_size_cannot_take_a_name_of_a_gpus_launch_plan(name, tmp_path):
    table = {"op": "rms_norm", "x": f"f32[{name}, 8]", "weight": "f32[8]"}
    with pytest.raises(km.SpecError, match=f"kernels.a: .*another name for the size {name}"):
        km.compile({"kernels": {"a": table}}, targets="sm_90", out=tmp_path)


def test_formats_and_dtypes_in_options_have_the_same_spellings():
    def parameters(form, scale):
        weight = {"format": form, "shape": [16, 64], "scale": scale}
        table = {"op": " linear ", "x": "f32[n, 64]", "weight": weight, "act_quant": form}
        return Spec({"kernels": {"a": table}}).functions(host.cpu_target())[0].parameters

    assert parameters(" INT8", "torch.float16") == parameters("int8", "f16")
    assert parameters("float8_e4m3fn", torch.float32) == parameters("fp8", "f32")


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("cuda-sm90", ["sm_90", "SM90", " sm90 ", "sm_90a", "CUDA_SM_90"]),
        ("hip-gfx942", ["gfx942", "GFX942", "hip_gfx942"]),
        ("hip-gfx90a", ["gfx90a"]),
        ("x86-avx2", ["X86_AVX2"]),
    ],
)
def test_a_target_has_its_makers_spellings(name, spellings):
    assert {host.resolve(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("typo", "meant"), [("sm_900", "cuda-sm90"), ("gfx924", "hip-gfx942"), ("AVX2", "x86-avx2")]
)
def test_a_misspelt_target_gets_the_nearest(typo, meant):
    with pytest.raises(km.SpecError, match=f"unknown target '{typo}'; did you mean '{meant}'"):
        km.compile("spec.toml", targets=typo)


def test_a_helper_is_never_another_specs_nor_an_old_version(tmp_path, monkeypatch):
    def width(folder, value, second):
        folder.mkdir(exist_ok=True)
        (folder / "spec_sizes.py").write_text(f"WIDTH = {value}")
        os.utime(folder / "spec_sizes.py", (second, second))
        (folder / "spec.py").write_text(
            "from spec_sizes import WIDTH\r\n"
            "kernels = {'a': {'op': 'silu_and_mul', 'x': f'f32[{WIDTH}]'}}\r\n",
            encoding="utf-8-sig",
        )
        [function] = Spec(folder / "spec.py").functions(host.cpu_target())
        return function.parameters[0].type.shape[0]

    monkeypatch.setattr("sys.dont_write_bytecode", False)
    edits = [("a", 2, 10), ("ü", 4, 10), ("ü", 6, 20), ("ü", 8, 20.5)]
    assert [width(tmp_path / folder, *edit) for folder, *edit in edits] == [2, 4, 6, 8]


def test_mistakes_in_the_call_of_compile_are_named():
    with pytest.raises(km.ArgumentError, match=r"spec: expected .*got None"):
        km.compile(None)
    for targets in ([], None):
        with pytest.raises(km.ArgumentError, match="targets: expected"):
            km.compile("spec.toml", targets=targets)
