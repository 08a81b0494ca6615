"""`km.load` takes the best tier that the process may execute."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import processes
import pytest

import kernmill as km
from kernmill.targets import TARGETS, host, processor

X86 = [name for name, target in TARGETS.items() if "x86_64" in target.features]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")

SPEC = """
[kernels.product]
op = "linear"
x = "f32[tokens, 64]"
weight = "f32[16, 64]"
"""
LOAD_AND_RUN = """
import sys, numpy as np, kernmill as km
library, weight = km.load(sys.argv[1]), np.arange(1024, dtype="f4").reshape(16, 64)
assert np.array_equal(library.product(np.eye(64, dtype="f4"), weight), weight.T)
print(library.target)
"""


@pytest.fixture
def pretend(monkeypatch):
    """Replaces the machine, the system, and what `processor` asks them."""

    def replace(machine, system="linux", **answers):
        monkeypatch.setattr(processor, "machine", lambda: machine)
        monkeypatch.setattr(processor, "sys", type("sys", (), {"platform": system}))
        for name, function in answers.items():
            monkeypatch.setattr(processor, name, function)

    monkeypatch.delenv("KERNMILL_CPU_TARGET", raising=False)
    monkeypatch.setattr(host, "_detected_features", host._detected_features.__wrapped__)
    return replace


@on_x86
def test_cpuid_agrees_with_linux():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line for line in lines if line.startswith("flags")).split()
    needed = {feature for name in X86 for feature in TARGETS[name].features}
    assert needed & set(processor.features()) == needed & {"x86_64", *flags}


@pytest.mark.parametrize(
    ("machine", "hwcap", "hwcap2", "best"),
    [
        ("aarch64", 0x10119FFF, 0, "arm-neon"),
        ("aarch64", 0x10119FFF, 1 << 13, "arm-neon"),  # i8mm, but no bf16.
        ("aarch64", 0x10119FFF, 3 << 13, "arm-i8mm"),
        ("riscv64", 0x112D, 0, "riscv64"),
    ],
)
def test_linux_names_the_features(pretend, machine, hwcap, hwcap2, best):
    pretend(machine, _auxiliary={16: hwcap, 26: hwcap2}.get)
    assert host.cpu_target().name == best


@pytest.mark.parametrize(
    ("names", "best"), [("LSE DotProd", "arm-neon"), ("LSE DotProd I8MM BF16", "arm-i8mm")]
)
def test_macos_names_the_features(pretend, names, best):
    present = {f"hw.optional.arm.FEAT_{name}" for name in names.split()}
    pretend("aarch64", "darwin", _sysctl=present.__contains__)
    assert host.cpu_target().name == best


def test_a_processor_below_every_tier_is_told_what_it_lacks(pretend):
    pretend("aarch64", _auxiliary={16: 0x8FF, 26: 0}.get)
    with pytest.raises(km.UnsupportedError, match="lacks atomics, asimddp, which even arm-neon"):
        host.cpu_target()
    pretend("s390x")
    with pytest.raises(km.UnsupportedError, match="no target for s390x"):
        host.cpu_target()


@pytest.mark.parametrize(
    ("saved", "permitted", "best"),
    [
        (0x600E7, True, "x86-amx"),
        (0x600E7, False, "x86-avx512"),
        (0xE7, True, "x86-avx512"),
        (0x7, True, "x86-avxvnni"),
        (0x3, True, "x86-generic"),
    ],
)
def test_registers_count_only_if_the_system_grants_them(pretend, saved, permitted, best):
    def everything(code, eax, ecx):
        return [saved if code == processor._XGETBV else 2**32 - 1] * 4

    pretend("x86_64", _execute=everything, amx_permitted=lambda: permitted)
    assert host.cpu_target().name == best


def test_a_lower_tier_asks_for_no_tiles(pretend, monkeypatch):
    pretend("x86_64", _execute=lambda *_: [2**32 - 1] * 4, amx_permitted=pytest.fail)
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-avx512")
    assert host.cpu_target().name == "x86-avx512"

    pretend("x86_64", amx_permitted=lambda: False)
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-amx")
    with pytest.raises(km.UnsupportedError, match="cannot run that target"):
        host.cpu_target()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    (folder / "spec.toml").write_text(SPEC)
    km.compile(folder / "spec.toml", targets=[*X86, "arm-neon"], out=folder / "library")
    return folder / "library"


@on_x86
@pytest.mark.targets
@pytest.mark.parametrize(
    ("model", "best"),
    [("Nehalem", "x86-generic"), ("Haswell", "x86-avx2"), ("Haswell,-xsave", "x86-generic")],
)
def test_an_older_processor_loads_and_runs_its_own_tier(library, model, best):
    assert shutil.which("qemu-x86_64"), "qemu-x86_64 is not installed"
    python = "qemu-x86_64", "-cpu", model, sys.executable, "-c"
    if subprocess.run([*python, "import numpy"], capture_output=True).returncode:
        pytest.skip(f"NumPy itself does not start on a {model}, as OPENBLAS_CORETYPE may cause")
    assert processes.run(*python, LOAD_AND_RUN, library, KERNMILL_CPU_TARGET="").strip() == best
