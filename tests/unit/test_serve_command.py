"""`kernmill serve` and vLLM's entry points, as far as they go without vLLM."""

import importlib.metadata
import json

import pytest

import kernmill as km
from kernmill import _cli
from kernmill.integrations import vllm as plugin
from kernmill.integrations.vllm._command import vllm_arguments


def test_the_plug_in_does_nothing_until_it_is_switched_on(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: plugin.RELEASE)
    monkeypatch.delenv("KERNMILL_VLLM", raising=False)
    assert plugin.platform() is None and plugin.register() is None
    monkeypatch.setenv("KERNMILL_VLLM", "1")
    assert plugin.platform().endswith("KernmillPlatform")


def test_another_release_is_refused_by_name(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.35.1+cpu")
    monkeypatch.setenv("KERNMILL_VLLM", "1")
    assert plugin.platform() is None
    with pytest.raises(km.UnsupportedError, match=rf"vLLM {plugin.RELEASE}, but 0\.35\.1 is"):
        plugin.register()
    assert _cli.main(["serve", "a/model"]) == 2 and plugin.RELEASE in capsys.readouterr().err


def test_its_own_flags_join_the_users_additional_config():
    assert vllm_arguments(["m", "--quantization", "fp8"]) == ["m", "--quantization", "fp8"]
    theirs = json.dumps({"other": 1, "kernmill": {"fuse": False}})
    *rest, config = vllm_arguments(
        ["m", "--quantize=INT4", "--additional-config", theirs, "-tp", "2"]
    )
    assert rest == ["m", "-tp", "2", "--additional-config"]
    assert json.loads(config) == {"other": 1, "kernmill": {"fuse": False, "quantize": "int4"}}
