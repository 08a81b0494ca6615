"""Conformance can fail: one wrong index turns a cell red, on each back end and each emulator."""

import pytest

from kernmill._conformance import cases, cell
from kernmill._conformance.slice import SLICE
from kernmill.compiler import pipeline
from kernmill.templates import render

pytestmark = pytest.mark.targets
IN_ATTENTION = (
    SLICE["decode"],
    "attention/cpu/decode.h.j2",
    ".p[first + j]",
    ".p[first]",
)
IN_GEMM = (
    "linear-bfloat16-8-1096-bias",
    "gemm/mma/dense.h.j2",
    "stored.pairs[half]",
    "stored.pairs[0]",
)


@pytest.fixture
def turns_red(monkeypatch, tmp_path):
    def forget_templates():
        render.environment.cache_clear()
        render._source.cache_clear()

    def check(target, name, plant):
        planned = cell.Cell(target, cases.BY_NAME[name].op, name)
        sound = cell.prove(planned)
        assert sound.status in ("ran", "emulated"), sound.reason
        monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
        plant()
        forget_templates()
        spoiled = cell.prove(planned)
        assert spoiled.status == "failed" and "relative error" in spoiled.reason

    yield check
    forget_templates()


@pytest.mark.parametrize(
    ("target", "case", "template", "right", "wrong"),
    [
        *((target, *IN_ATTENTION) for target in ("x86-avx2", "x86-amx", "arm-neon")),
        *((target, *IN_GEMM) for target in ("cuda-sm80", "hip-gfx942")),
    ],
)
def test_in_a_template(target, case, template, right, wrong, turns_red, monkeypatch):
    def plant():
        environment = render.environment()
        text = environment.loader.get_source(environment, template)[0]
        assert right in text
        monkeypatch.setitem(render.PLUGIN_TEMPLATES, template, text.replace(right, wrong))

    turns_red(target, case, plant)


def test_in_generated_code(turns_red, monkeypatch):
    """The second half of a row is taken to start one column early."""
    link = pipeline.link

    def spoiled_link(module, *rest):
        offsets = "static_offsets = array<i64: 0, {}>".format
        assert offsets(1536) in module
        return link(module.replace(offsets(1536), offsets(1535)), *rest)

    def plant():
        monkeypatch.setattr(pipeline, "link", spoiled_link)

    turns_red("vulkan", "silu_and_mul-float32-1536", plant)
