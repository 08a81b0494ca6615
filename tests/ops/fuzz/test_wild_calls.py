"""Whatever an op is given, it gives the right result or a km.Error, and writes only its outputs.

--seed and --draws choose the calls. A crash leaves no report, but -s shows the draw that it was in.
"""

import backends
import pytest
from bench import Bench
from draws import SPOILERS, Draw

import kernmill as km
from kernmill import ops
from kernmill._conformance.cases import CASES
from kernmill.compiler.specs import OPS

FIRST_CASES = {case.op: case for case in reversed(CASES)}
_COLLECTIVES = {"_all_gather", "_all_reduce", "_broadcast"}  # They need several ranks.
_QUICK_ON_VULKAN = ("rms_norm", "write_kv", "linear", "fused_experts", "merge_attention")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        names = _QUICK_ON_VULKAN if metafunc.function is test_on_vulkan else FIRST_CASES
        cases = CASES if metafunc.config.getoption("every_case") else map(FIRST_CASES.get, names)
        metafunc.parametrize("case", list(cases), ids=str)


@pytest.fixture
def campaign(case, request, monkeypatch):
    first, count = map(request.config.getoption, ("seed", "draws"))

    def run(place, seeds_a_draw=1):
        bench, served = Bench(case, place, monkeypatch), 0
        for seed in range(first, first + max(count * seeds_a_draw, len(SPOILERS))):
            print(draw := Draw(case, seed), flush=True)
            try:
                served += bench.run(draw)
            except Exception as failure:
                failure.add_note(str(draw))
                raise
        assert served, "every call was refused"

    yield run
    km.set_num_threads(None)


def test_every_op_is_drawn():
    own = {name for name, op in OPS.items() if op.definition.__module__.startswith("kernmill.")}
    assert own - set(FIRST_CASES) == _COLLECTIVES


def test_on_the_host(campaign):
    campaign("host", seeds_a_draw=2)


@pytest.mark.targets
@pytest.mark.skipif("x86-avx2" not in backends.TIERS[1:], reason="needs AVX-512")
def test_without_masked_loads(campaign):
    campaign("x86-avx2")


@pytest.mark.targets
def test_in_the_emulator(campaign):
    campaign("emulated")


@pytest.mark.targets
def test_on_vulkan(case, campaign):
    try:
        backends.artifact_for(case.op, next(case.calls()), "vulkan")
    except km.UnsupportedError as why:
        pytest.skip(str(why))
    campaign("vulkan")


@pytest.mark.gpu
def test_on_the_gpu(case, campaign, gpu):
    getattr(ops, case.op)(**{name: gpu(value) for name, value in next(case.calls()).items()})
    gpu.compiled()
    campaign("cuda", seeds_a_draw=4)
