"""The package, installed outside the checkout.

Each environment borrows its dependencies from this one, as links, so nothing large is downloaded.
"""

import importlib.metadata
import json
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("compiler", "runtime", "targets", "templates")
RUNTIME = ("iree-base-runtime", "numpy", "ml_dtypes")  # The first brings the last with it.
SPEC = '[kernels.project]\nop = "linear"\nx = "f16[tokens, 64]"\n'
SPEC += 'weight = { format = "int4", shape = [16, 64], group = 32 }'
CALL = """
import sys, numpy as np, kernmill as km
assert km.__file__.startswith(sys.prefix), km.__file__
weight = km.quantize(np.ones((16, 64), np.float32), "int4", group=32)
product = km.load(sys.argv[1]).project(np.ones((3, 64), np.float16), weight)
assert product.tolist() == [[64] * 16] * 3
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's source, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("kernmill", *FOLDERS):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    (folder / "templates/added").mkdir()
    (folder / "templates/added/__init__.py").write_text("KERNELS = ()  # No list names it.")
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        processes.run("git", *author, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which so is checked too."""
    out = tmp_path_factory.mktemp("wheel")
    processes.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", out, repository)
    return next(out.glob("*.whl"))


def install(source, folder, dependencies):
    """A new environment with kernmill from `source`, and returns its bin folder."""
    processes.run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in dependencies:
        for file in distribution.files or ():
            # iree/ and nvidia/ are each shared by several distributions.
            top = Path(*file.parts[: 2 if file.parts[0] in ("iree", "nvidia", "cuda") else 1])
            if top.name not in ("..", "__pycache__") and not (packages / top).exists():
                (packages / top).parent.mkdir(exist_ok=True)
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    processes.run(*pip, "install", "--no-deps", "--no-build-isolation", "--no-index", source)
    return folder / "bin"


def test_the_wheel_holds_every_source_file(repository, wheel):
    tracked = processes.run("git", "ls-files", "kernmill", *FOLDERS, cwd=repository).split()
    expected = {f"kernmill/{name.removeprefix('kernmill/')}" for name in tracked}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("options", [[], ["-S"]], ids=["another is installed", "none is"])
def test_python_in_a_clone_imports_that_clone(options, repository):
    program = "import kernmill.templates.added as a; print(a.__file__)"
    dependencies = os.pathsep.join(filter(None, sys.path))
    command = sys.executable, "-B", *options, "-c", program
    found = processes.run(*command, cwd=repository, PYTHONPATH=dependencies)
    assert Path(found.strip()) == repository / "templates/added/__init__.py"


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installation_compiles_and_a_bare_runtime_loads(origin, repository, wheel, tmp_path):
    everything = [d for d in importlib.metadata.distributions() if d.name != "kernmill"]
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    full = install(source, tmp_path / "full", everything)
    (tmp_path / "spec.toml").write_text(SPEC)
    processes.run(full / "kernmill", "compile", "spec.toml", cwd=tmp_path)
    processes.python(CALL, "dist", interpreter=full / "python", cwd=tmp_path)
    assert "linear(" in processes.run(full / "python", "-Bm", "kernmill", "ops", cwd=repository)
    digest = "from kernmill._cache import sources; print(sources.digest())"  # Equal: one cache.
    in_clone = processes.run(full / "python", "-Bc", digest, cwd=repository)
    assert processes.python(digest, interpreter=full / "python", cwd=tmp_path) == in_clone

    bare = install(wheel, tmp_path / "bare", map(importlib.metadata.distribution, RUNTIME))
    processes.python(CALL, "dist", interpreter=bare / "python", cwd=tmp_path)
    assert "project(x: f16" in processes.run(bare / "kernmill", "inspect", "dist", cwd=tmp_path)
    assert "not installed" in processes.run(bare / "kernmill", "doctor", cwd=tmp_path)
    process = processes.start(bare / "kernmill", "compile", "spec.toml", cwd=tmp_path)
    assert "needs torch, torch-mlir" in processes.finish(process, status=2)[1]


@pytest.mark.targets
def test_an_installation_exports_cases_and_a_bare_runtime_replays_them(wheel, tmp_path):
    everything = [d for d in importlib.metadata.distributions() if d.name != "kernmill"]
    full = install(wheel, tmp_path / "full", everything)
    processes.run(full / "kernmill", "conform", "--case=int4", "--export=kit", cwd=tmp_path)
    bare = install(wheel, tmp_path / "bare", map(importlib.metadata.distribution, RUNTIME))
    output = processes.run(bare / "kernmill", "conform", "--replay=kit", "--json", cwd=tmp_path)
    assert [cell["status"] for cell in json.loads(output)["cells"]] == ["ran"]
