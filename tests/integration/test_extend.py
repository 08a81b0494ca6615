"""`kernmill.extend`. A plug-in stays for the life of a process, so each test gets its own."""

import importlib
import io
import json
import os
import re
import runpy
import shutil
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import backends
import processes
import pytest
import ranks
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import _plugins, extend, ops
from kernmill._cli import main
from kernmill._conformance.cases import BF16, awkward

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin"


def load(folder, name="acme"):
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    return importlib.import_module(name)


def command(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main([str(argument) for argument in arguments]) == 0
    return output.getvalue()


def _example():
    center = load(EXAMPLE).center
    for x in (torch.randn(3, 100) + 5, awkward(torch.randn(1, 100)), torch.ones(0, 100)):
        assert_close(center(x, gain=2.0), center.definition(x, gain=2.0))
    x = torch.randn(4, 100)
    expected, args = center.definition(x), {"x": x}
    assert_close(backends.emulated("acme_center", args), expected)
    assert_close(backends.cpu("host", "generated")("acme_center", args), expected)
    assert_close(torch.ops.kernmill.acme_center(x), expected)
    assert_close(torch.compile(center, fullgraph=True, backend="aot_eager")(x), expected)
    with pytest.raises(km.ArgumentError, match="acme_center: x: expected dtype"):
        center(x.long())
    assert "acme_center" not in dir(ops)
    assert importlib.reload(sys.modules["acme"]).center is center


def test_the_example_runs_wherever_an_op_of_ours_does():
    ranks.alone(_example)


def _installed(site, folder):
    sys.path.insert(0, str(site))
    assert json.loads(command("ops", "--json"))["acme_center"]["kernels"][0] == "acme_rows"
    assert "-> acme_rows" in command("explain", EXAMPLE / "spec.toml", "--target", "cuda-sm90")
    command("compile", EXAMPLE / "spec.toml", "--out", folder)

    (site / "acme-1.0.dist-info/entry_points.txt").write_text("[kernmill.plugins]\na = absent")
    assert main(["ops"]) == 2


def test_the_command_finds_an_installed_plug_in_and_its_library_needs_none(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    processes.run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    ranks.alone(_installed, site, tmp_path / "dist")
    x = torch.randn(3, 100)
    assert_close(km.load(tmp_path / "dist").center(x, gain=3.0), 3 * (x - x.mean(1, keepdim=True)))


def _cached(folder, cached):
    center, x = load(folder).center, torch.randn(3, 100)
    os.environ["KERNMILL_JIT"] = "0" if cached is not None else "1"
    ops.silu_and_mul(x)  # Never built again for a plug-in that it does not use.
    for function in (center, km.jit(lambda x: center(center(x)))):
        if cached is False:
            with pytest.raises(km.CompileError, match="not in the cache"):
                function(x)
        else:
            assert_close(function(x), center.definition(x))


def test_the_cache_key_covers_the_source_but_not_its_place(tmp_path):
    ranks.alone(_cached, EXAMPLE, None)
    ranks.alone(_cached, shutil.copytree(EXAMPLE, tmp_path / "moved"), True)
    for name in ("center.cc.j2", "__init__.py", "helper.py"):
        folder = shutil.copytree(EXAMPLE, tmp_path / name)
        with (folder / "acme" / name).open("a") as file:
            file.write("\n")
        ranks.alone(_cached, folder, False)


def _lookup(run):
    trial = load(ROOT / "tests" / "support", "trial")
    table, ids = torch.randn(9, 70).to(BF16), torch.tensor([8, 0, 3])
    args = {"table": table, "ids": ids, "seen": torch.ones(3, dtype=torch.int32), "repeat": 2}
    expected = trial.lookup.definition(**args, gain=0.5)
    assert_close(run("trial_lookup", args | {"gain": 0.5}), expected)
    assert args["seen"].tolist() == [3, 3, 3]
    with pytest.raises(km.ArgumentError, match="trial_lookup: ids: expected -1 or a row"):
        run("trial_lookup", args | {"ids": ids + 1})
    return trial, args


def _everything():
    _lookup(backends.emulated)
    trial, args = _lookup(backends.cpu("host"))
    with pytest.raises(km.ArgumentError, match="trial_lookup: repeat: expected at least 1"):
        trial.lookup(**args | {"repeat": 0})
    with pytest.raises(km.SpecError, match="trial_narrow: unknown template 'missing"):
        trial.lookup(**args | {"table": torch.ones(9, 8)})

    def choice(op, **args):
        return backends.artifact_for(op, args, "host")[0].manifest.entries[op].choices[0]

    passed_over = choice("trial_lookup", **args).passed_over
    assert passed_over == (("trial_narrow", "needs at most 8 columns on cpu"),)

    x, weight = torch.randn(3, 40), torch.randn(40)
    assert_close(ops.rms_norm(x, weight, eps=0.5), torch.rms_norm(x, [40], weight, 0.5))
    assert choice("rms_norm", x=x, weight=weight).kernel == "trial_scalar_norm"
    passed_over = choice("rms_norm", x=x, weight=weight, unit_offset=True).passed_over
    assert passed_over == (("trial_scalar_norm", "does not take unit_offset"),)


def test_launches_faults_rules_and_kernels_for_our_ops():
    ranks.alone(_everything)


def _on_the_gpu(precompiling):
    center, x = load(EXAMPLE).center, torch.randn(3, 100)
    if precompiling:
        _lookup(backends.emulated), backends.artifact_for("acme_center", {"x": x}, "cuda-sm90")
    else:
        _lookup(partial(backends.cuda, as_emulated=True))
        assert_close(center(x.cuda()).cpu(), center.definition(x))


@pytest.mark.gpu
def test_on_the_gpu(gpu):
    ranks.alone(_on_the_gpu, gpu.device == "meta")


def _definition(x, *, gain: float = 1.0):
    return x * gain


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"types": {"y": "T[n]"}}, "x: expected an entry in `types`"),
        ({"types": {"x": "T[n]", "y": "T[n]"}}, "unknown parameter 'y'"),
        ({"types": {"x": "T[n"}}, "x: expected a type such as"),
        ({"types": {"x": "f23[n]"}}, "unknown dtype 'f23'"),
        ({"types": {"x": "f32[n]"}}, "out: unknown dtype 'T'"),
        ({"results": {"out": "T[m]"}}, "unknown size of a result 'm'"),
        ({"results": {"x": "T[n]"}}, "x: expected another name"),
        ({"results": {}}, "`results` or `writes`"),
        ({"dynamic": ["m"]}, "unknown dynamic size 'm'"),
        ({"writes": ["gain"]}, "unknown tensor to write 'gain'"),
        ({"writes": ["x"], "generated": True}, "generated: expected"),
    ],
)
def test_a_malformed_op_is_refused(facts, message):
    with pytest.raises(km.SpecError, match=message):
        extend.op(**{"types": {"x": "T[n]"}, "results": {"out": "T[n]"}} | facts)(_definition)


def test_a_malformed_kernel_is_refused():
    with pytest.raises(km.SpecError, match="op: expected a function of"):
        extend.kernel(torch.relu)
    with pytest.raises(km.SpecError, match="unknown device 'gpu'"):
        extend.kernel(ops.rms_norm, device="gpu")
    with pytest.raises(km.SpecError, match="unknown parameter 'gain'"):
        extend.kernel(ops.rms_norm)(_definition)
    with pytest.raises(km.SpecError, match="defined in a file"):
        extend.kernel(ops.rms_norm)(eval("lambda x: ()", {}))


LOOSE = """
from kernmill import extend

@extend.op(types={"x": "T[n]"}, results={"out": "T[n]"}, dynamic="n")
def same(x):
    return x.clone()

@extend.kernel(same)
def launches(x, out):
    yield extend.Launch(**{"template": "bad.cc.j2", "units": 1} | change(x))
"""


def _bad_launches(folder):
    loose = load(folder, "loose")
    for error, message, change in (
        (km.SpecError, "units: expected a whole number", lambda x: {"units": x.size / 2}),
        (km.SpecError, "team: expected a multiple of 32", lambda x: {"team": 48}),
        (km.SpecError, "scratch: expected a count", lambda x: {"scratch": x.size}),
        (km.SpecError, "constants: n: expected a fixed", lambda x: {"constants": {"n": x.size}}),
        (km.SpecError, "writes: expected .* got 'x'", lambda x: {"writes": ["x"]}),
        (km.CompileError, "loose:bad.cc.j2: .*'n' is undefined", lambda x: {}),
        (km.CompileError, "clang failed", lambda x: {"constants": {"n": "no C++"}}),
    ):
        loose.change = change
        with pytest.raises(error, match=message):
            loose.same(torch.ones(3))
    (folder / "loose.py").write_text(LOOSE + "\n")
    with pytest.raises(km.SpecError, match="loose_same is an op already"):
        importlib.reload(loose)


def test_a_malformed_launch_is_refused(tmp_path):
    (tmp_path / "loose.py").write_text(LOOSE)
    (tmp_path / "bad.cc.j2").write_text("{{ n }}")
    ranks.alone(_bad_launches, tmp_path)


def test_the_manual_quotes_the_example():
    blocks = re.findall(
        r"(?ms)^```(?:py|cpp|toml)\n(.*?)^```$", (ROOT / "docs/extending.md").read_text()
    )
    files = [p.read_text() for p in EXAMPLE.rglob("*") if p.suffix in (".py", ".j2", ".toml")]
    assert len(blocks) >= 3 and all(any(block in file for file in files) for block in blocks)


def test_the_key_of_a_lone_module_covers_the_helpers_beside_it(tmp_path):
    (tmp_path / "lone.py").write_text("def twice(x):\n    from helper import N\n    return x * N\n")
    function = runpy.run_path(str(tmp_path / "lone.py"))["twice"]
    function.__globals__["__file__"], digests = str(tmp_path / "lone.py"), []
    for name, text in (("helper", "N = 2"), ("unrelated", "N = 3"), ("helper", "N = 4")):
        (tmp_path / f"{name}.py").write_text(text)
        os.utime(tmp_path / f"{name}.py", (len(digests),) * 2)
        digests.append(_plugins.origin_of(function).digest)
    assert digests[0] == digests[1] != digests[2]
