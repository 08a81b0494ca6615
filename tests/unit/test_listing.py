"""The kernels' source as `--emit` saves it."""

import io
import re
import subprocess
import sys
import zipfile

import pytest

import kernmill as km
from kernmill.compiler.backend.link import object_file
from kernmill.targets import TARGETS, toolchain

NORM = {"op": "rms_norm", "x": "bf16[tokens, 640]", "weight": "bf16[640]"}


@pytest.mark.parametrize("target", ["x86-avx2", "cuda-sm90"])
def test_a_listing_is_readable_and_compiles_to_the_artifacts_code(target, tmp_path):
    (path,) = km.compile({"kernels": {"norm": NORM}}, targets=target, out=tmp_path, emit=tmp_path)
    (listing,) = (tmp_path / target).glob("kernels/*.c[cu]")
    text = listing.read_text()
    assert text.startswith("// Op: rms_norm(x=bf16[tokens, 640], weight=bf16[640], eps=")
    assert "segment=640" in text.partition("\n\n")[0]
    assert max(map(len, text.splitlines())) <= 100 and "/*" not in text
    assert text.partition("struct Args")[0].count("\n") < 20

    whole = re.sub(r'#include "(.*)"', lambda at: (listing.parent / at[1]).read_text(), text)
    archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    code = archive.read(f"kernmill/{object_file(listing.stem, TARGETS[target])}")
    assert toolchain.compile_kernel(whole, TARGETS[target]) == code
    stored = archive.read(f"kernmill/{listing.stem}.cc").decode()
    assert stored.partition("\n\n")[0] == text.partition("\n\n")[0]


def test_a_config_is_shown_alike_in_every_process():
    program = """
from dataclasses import make_dataclass
from kernmill.templates.kernel import Launch
from kernmill.templates.listing import head
from kernmill.templates.render import Site
config = make_dataclass("Tile", ["m", "options", "rule"])(64, frozenset("abcdef"), lambda: 0)
print(head(Site(Launch("a.cc.j2", 1, {}, (), {"tile": config}), "cuda"), []))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "// tile: Tile(m=64, options=(a, b, c, d, e, f), rule=<function <lambda>>)\n" in printed
