"""The adapters' place in `torch.ops`, beside the engines' own."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch._library.simple_registry import singleton

from kernmill.compat import _engine, sglang, vllm


def listed(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()[1:]
    return {op: arguments for op, *arguments in map(str.split, lines)}


def left_out(title):
    """The names in the first column of the manual's table."""
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    table = page.partition(f"### Ops that {title} has and kernmill leaves out\n\n")[2]
    cells = (row.split("|")[1] for row in table.partition("\n\n")[0].splitlines())
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


@pytest.mark.parametrize("title", ["vLLM", "SGLang"])
def test_every_op_is_offered_with_its_keywords_or_listed_as_left_out(title):
    vllm.register(), sglang.register()
    upstream, absent = listed(f"{title.lower()}_ops.txt"), left_out(title)
    for op, arguments in upstream.items():
        namespace, name = op.split(".")
        assert hasattr(getattr(torch.ops, namespace), name) != (name in absent), op
        if arguments and name not in absent:
            schema = getattr(getattr(torch.ops, namespace), name).default._schema
            assert [argument.name for argument in schema.arguments] == arguments, op
    assert absent <= {op.split(".")[1] for op in upstream}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a stand-in for an engine, and gives its adapters."""

    def install(version, extension=None):
        name = f"engine_{len(list(tmp_path.iterdir()))}_{tmp_path.name}"
        (package := tmp_path / name).mkdir()
        (package / "__init__.py").write_text(f"from . import {extension}" if extension else "")
        if extension:
            (package / f"{extension}.py").write_text(
                f"import torch\nlibrary = torch.library.Library('{name}', 'DEF')\n"
                "library.define('double(Tensor x) -> Tensor')"
            )
        (facts := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (facts / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        upstream = vllm._ENGINE.upstream._replace(name=name)
        return _engine.Engine(upstream, {"double": _engine.Adapter(double)}, namespace=name)

    return install


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("extension", ["_C", "_moe_C_stable_libtorch"])
def test_an_engine_that_defines_its_ops_still_imports(install, extension, imported_first):
    engine = install("0.16.0", extension)
    if imported_first:
        __import__(engine.namespace)
    with pytest.warns(UserWarning, match=f"{extension} is installed, and defines these ops itself"):
        assert engine.register() == []
    assert (engine.namespace in sys.modules) == imported_first
    assert getattr(__import__(engine.namespace), extension).library.ns == engine.namespace


def test_without_its_extensions_only_the_same_release_gets_the_ops(install):
    with pytest.warns(UserWarning, match=r"0\.36\.0\+empty is installed, and expects other"):
        assert install("0.36.0+empty").register() == []
    engine = install("0.16.0+empty")
    assert engine.register() == [engine.namespace]
    assert getattr(torch.ops, engine.namespace).double(torch.ones(1)) == 2


@pytest.mark.parametrize("engine", [vllm._ENGINE, sglang._ENGINE], ids=["vllm", "sglang"])
def test_an_engine_can_register_its_own_fakes(engine):
    engine.register()
    for name in engine.adapters:
        with torch.library._scoped_library(engine.namespace_of(name), "FRAGMENT") as library:
            op = f"{library.ns}::{name}"
            torch.library.register_fake(op, lambda *_: None, lib=library)
            assert singleton.find(op).fake_impl.kernel.source.startswith(__file__)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torch_knows_that_a_result_in_place_is_the_argument(mode):
    def twice(x):
        y = torch.ops._C.hadacore_transform(x, True)
        y.mul_(2)
        return x + 0

    vllm.register()
    x = torch.randn(3, 64)
    expected = 2 * vllm.hadacore_transform(x, False)
    for function in twice, torch.compile(twice, backend="aot_eager", fullgraph=True):
        with mode():
            result = function(given := x.clone())
        assert torch.equal(result, expected) and torch.equal(given, expected)
