import gc
import os
from functools import partial

import backends
import pytest
import torch
import torch._functorch.config

import kernmill as km
from kernmill._conformance.slice import SLICE
from kernmill.runtime import resident
from kernmill.runtime.call import status
from kernmill.targets import toolchain

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

# These import the compiler, which a machine that only runs the GPU's tests may lack.
if not toolchain.version("torch-mlir"):
    collect_ignore = [
        "unit/test_cache.py",
        "integration/test_load.py",
        "unit/test_object_cache.py",
        "targets/test_emulator_layouts.py",
    ]
    collect_ignore += ["targets/test_gpu_runtime.py", "targets/test_planted.py"]
    collect_ignore += ["targets/test_spirv.py"]

# Otherwise torch only warns, unless the variable CI is set.
torch._functorch.config.error_on_custom_op_aliasing = True


def pytest_addoption(parser):
    parser.addoption(
        "--precompile",
        action="store_true",
        help="fill KERNMILL_CACHE for the GPU tests, for a GPU machine that has no compiler",
    )
    parser.addoption("--seed", type=int, default=0, help="of the random tests' first draw")
    parser.addoption("--draws", type=int, default=12, help="how many each random test makes")
    parser.addoption(
        "--every-case",
        action="store_true",
        help="draw calls from every conformance case, and not from one for each op",
    )


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("seed", "draws"))
        metafunc.parametrize("draw", range(first, first + count))


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the marks.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU and not config.getoption("precompile"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU of compute capability 9.0"))
        params = item.callspec.params if hasattr(item, "callspec") else {}
        for_others = params.get("backend") in ("emulated", *backends.TIERS[1:])
        if for_others and str(params.get("case")) not in SLICE.values():
            item.add_marker(pytest.mark.targets)


def pytest_collection_finish():
    """What the tests have imported stays, so the collector need not go over it again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    """Unless KERNMILL_CACHE is set, a run starts cold and leaves the user's cache alone.

    Tests that make a cache of their own still share the run's objects.
    """
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("KERNMILL_CACHE", str(shared / "cache"))
    os.environ.setdefault("KERNMILL_OBJECT_CACHE", os.path.abspath(os.environ["KERNMILL_CACHE"]))


@pytest.fixture(scope="module", autouse=True)
def _close_adapters():
    """Mesa's software Vulkan would spin on a core for the rest of the run."""
    yield
    if resident.adapter.cache_info().currsize:
        resident.adapter.cache_clear()
        gc.collect()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    """A slow path warns once in a process, and another test may have taken it."""
    status._warned.clear()


@pytest.fixture
def backend(request):
    if request.param == "cuda" and request.config.getoption("precompile"):
        return backends.precompiled
    if request.param in ("host", "emulated", "cuda", "definition"):
        return getattr(backends, request.param)
    return backends.cpu(*request.param.split(":"))


@pytest.fixture
def run(request):
    """Takes a function and lists of arguments, and yields its results on a target, or "gpu"."""
    import selection

    if request.param == "gpu":
        return partial(selection.run_on_gpu, request.getfixturevalue("gpu"))
    return partial(selection.run_on, request.param)


class Gpu:
    """Places a test's tensors. With --precompile they are meta, and `compiled` ends the test."""

    def __init__(self, precompiling):
        self.device = "meta" if precompiling else "cuda"

    def __call__(self, value):
        return backends.move(value, self.device)

    def compiled(self):
        if self.device == "meta":
            pytest.skip("only precompiled")


@pytest.fixture
def gpu(request):
    with km.precompile("cuda-sm90"):
        yield Gpu(request.config.getoption("precompile"))
    torch.cuda.empty_cache()  # Some tests take 24 GiB, which other processes need back.
