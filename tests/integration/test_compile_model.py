"""`kernmill compile --model`."""

import os
from pathlib import Path

import processes
import pytest
import tiny_models as tiny
import torch
from tiny_models import generate, prompts

from kernmill import _cache
from kernmill._cli import main
from kernmill.integrations.transformers import _build, _parts, accelerate

SERVE = """
    import sys
    sys.modules.update(dict.fromkeys(["torch_mlir", "iree.compiler", "ziglang"]))  # Not installed.
    import torch, transformers
    from tiny_models import generate, prompts
    from kernmill.integrations.transformers import accelerate

    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    accelerate(model, "int4", act_quant="int8")
    for lengths in ((1,), (200,), (9, 4, 1)):
        inputs = prompts(*lengths)
        static = generate(model, inputs, 1, cache_implementation="static")
        torch.testing.assert_close(generate(model, inputs, 3)[1][:1], static[1], rtol=0, atol=0.5)
    print("kernmill.compiler.frontend.trace" in sys.modules)
"""


@pytest.mark.long
def test_the_folder_serves_any_batch_without_a_compiler_or_a_trace(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", os.environ["KERNMILL_OBJECT_CACHE"])
    monkeypatch.delenv("KERNMILL_OBJECT_CACHE")
    source, out, settings = tmp_path / "model", tmp_path / "out", dict(os.environ)
    tiny.config("qwen3", dtype="bfloat16").save_pretrained(source)
    options = "--quantize", "int4", "--act-quant", "int8", "--out", str(out)
    assert main(["compile", "--model", str(source), *options]) == 0
    printed, count = capsys.readouterr(), len(list(out.glob("*/*.vmfb")))
    assert f"{count} artifacts" in printed.out and f"KERNMILL_CACHE={out}" in printed.out
    assert dict(os.environ) == settings and not (out / "objects").exists()

    tiny.model("qwen3", torch.bfloat16).save_pretrained(source)
    settings = {"KERNMILL_CACHE": out, "KERNMILL_JIT": 0, "cwd": Path(tiny.__file__).parent}
    assert processes.python(SERVE, source, **settings).split() == ["False"]


@pytest.mark.long
@pytest.mark.parametrize("name", [*tiny.CONFIGS, "gpt_oss", "lfm2", "gpt2"])
def test_the_config_alone_names_every_artifact_that_the_model_uses(name, tmp_path, monkeypatch):
    tiny.config(name).save_pretrained(tmp_path)
    skeleton = _build._skeleton(str(tmp_path), "f32")
    accelerate(skeleton)
    keys, fetch = [], _cache.fetch
    monkeypatch.setattr(_cache, "fetch", lambda name, key, *_: keys.append((name, key)))
    with _cache.precompile("host"):
        _build._exercise(skeleton)

    def fetch_if_planned(name, key, *rest):
        used.append((name, key))
        return fetch(name, key, *rest)

    used, model = [], tiny.model(name)
    monkeypatch.setattr(_cache, "fetch", fetch_if_planned)
    for part in _parts.COMPILED:  # Which remember no earlier test's artifacts.
        monkeypatch.setitem(_parts.COMPILED, part, _parts._seal(part))
    accelerate(model)
    generate(model, prompts(9, 4), 2)
    assert used and set(used) <= set(keys)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ('{"model_type": "t5"}', [], "[kernels.down]"),
        ('{"model_type": "no_such_model"}', [], "Write its spec by hand"),
        ("{", [], "config.json"),
        ("{}", [], "model_type"),
        ('{"model_type": "llama", "num_hidden_layers": 1}', ["--quantize", "int7"], "int7"),
        ("{}", ["--emit", "stages"], "--emit needs a spec"),
    ],
)
def test_mistakes_are_messages(config, options, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text(config)
    out = tmp_path / "out"
    assert main(["compile", "--model", str(tmp_path), "--out", str(out), *options]) == 2
    assert message in capsys.readouterr().err and not out.exists()


def test_a_models_options_need_a_model(capsys):
    assert main(["compile", "spec.toml", "--act-quant", "int8"]) == 2
    assert "--act-quant needs --model" in capsys.readouterr().err
