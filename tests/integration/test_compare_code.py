"""tools/compare_code.py."""

import runpy
import shutil
import sys
from pathlib import Path

import processes
import pytest

from kernmill.targets import TARGETS, toolchain

ROOT = Path(__file__).parents[2]
verdict = runpy.run_path(str(ROOT / "tools/compare_code.py"))["verdict"]
ENTRIES = {"cpu": "", "cuda": "__global__", "hip": "__attribute__((global))"}


@pytest.mark.parametrize("name", ["x86-avx2", "arm-neon", "cuda-sm90", "cuda-sm100", "hip-gfx942"])
def test_a_rename_is_told_from_a_change(name):
    target = TARGETS[name]

    def built(kernel="scale", factor=3.5):
        entry = f'extern "C" {ENTRIES[target.device]} void {kernel}(float* x)'
        return {kernel: toolchain.compile_kernel(f"{entry} {{ *x *= {factor}f; }}", target)}

    assert verdict(built(), built()) == "identical"
    assert verdict(built(), built("a_much_longer_name" * 9)) == "symbols only"
    assert verdict(built(), built(factor=4.5)) == "different"  # On x86, only in a constant.
    assert verdict(built(), built() | built("second")) == "different"


@pytest.mark.long
def test_it_compares_a_commit_with_the_working_tree(tmp_path):
    for name in ("kernmill", "compiler", "runtime", "targets", "templates", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        processes.run("git", *author, *command, cwd=tmp_path)
    with (tmp_path / "templates/cpu.cc.j2").open("a") as template:
        template.write('extern "C" int added() { return 1; }\n')

    targets, case = "x86-avx2,hip-gfx942", "rms_norm-float32-576"
    command = "tools/compare_code.py", "HEAD", "--target", targets, "--case", case
    output, _ = processes.finish(processes.start(sys.executable, *command, cwd=tmp_path), status=1)
    changed, old, new, *totals = output.splitlines()
    assert changed == f"different: x86-avx2 {case}" and (old[:4], new[:4]) == ("  - ", "  + ")
    assert totals == ["x86-avx2: 1 different", "hip-gfx942: 1 identical"]
