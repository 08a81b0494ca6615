"""Specs as people write them, and their mistakes."""

import json

import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill._cli import main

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
    (tmp_path / "spec.toml").write_text(text)
    (tmp_path / "model.py").write_text(MODEL)
    with pytest.raises(km.SpecError, match=rf"spec\.toml: .*{message}"):
        km.compile(tmp_path / "spec.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mistakes_in_the_call_of_compile_are_named():
    with pytest.raises(km.ArgumentError, match=r"spec: expected .*got None"):
        km.compile(None)
    for targets in ([], None):
        with pytest.raises(km.ArgumentError, match="targets: expected"):
            km.compile("spec.toml", targets=targets)
