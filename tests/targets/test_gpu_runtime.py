"""The runtime against a mock driver: what it launches, with which arguments, on which stream."""

import ctypes
import dataclasses
import itertools
import re
import shutil
from pathlib import Path

import iree.runtime as rt
import mock_gpu
import numpy as np
import processes
import pytest
import torch
import torch.distributed as dist
from backends import artifact_for
from mock_gpu import Launch, Machine, forked

import kernmill as km
from kernmill import ops
from kernmill._cli import reports
from kernmill._conformance.cases import paged_attention
from kernmill._jit import eager
from kernmill._tune import timing
from kernmill.compiler import pipeline
from kernmill.compiler.backend import direct, exports
from kernmill.compiler.specs import OPS
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Copy, Fill, Plan
from kernmill.runtime.drivers import devices
from kernmill.runtime.executors import iree_gpu, vm
from kernmill.runtime.program import Program
from kernmill.targets import TARGETS, toolchain
from kernmill.templates.render import fault_code

pytestmark = pytest.mark.targets

MI300 = "gfx942:sramecc+:xnack-"
FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1" / "cuda-sm90.vmfb"
WIDTH = 4096
SPEC = f"""
[kernels.step]
op = "step.py:step"
x = "f32[tokens, {WIDTH}]"
gain = "f32[{WIDTH}]"
"""
STEP = """
from kernmill import ops

def step(x, gain):
    return ops.rms_norm(x.softmax(-1), gain).sum(-1)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A library in which plain torch ops come before and after one of ours."""
    folder = tmp_path_factory.mktemp("step")
    (folder / "step.py").write_text(STEP)
    (folder / "spec.toml").write_text(SPEC)
    km.compile(folder / "spec.toml", targets=["hip-gfx942", "cuda-sm80"], out=folder / "dist")
    return folder / "dist"


def started(built, *chips, **options):
    machine = Machine(*chips)
    library = km.load(built, device="cuda", **options)
    machine.describe(library._program.artifact)
    return machine, library


def arguments(machine, tokens, device="cuda:0"):
    return [machine.place(torch.ones(shape), device) for shape in ((tokens, WIDTH), WIDTH)]


def addresses(launch):
    """What each two of its words would be."""
    return {low + (high << 32) for low, high in itertools.pairwise(launch.arguments)}


def altered(artifact, path, steps=None, **changes):
    """Store an artifact with another manifest. `steps` changes each entry's launch plan."""
    entries = {
        name: dataclasses.replace(entry, plan=steps(entry)) if steps else entry
        for name, entry in artifact.manifest.entries.items()
    }
    manifest = dataclasses.replace(artifact.manifest, entries=entries, **changes)
    plans = [entry.plan for entry in entries.values() if entry.plan]
    names = {step.image for plan in plans for step in plan.steps if hasattr(step, "image")}
    images = {name: artifact.member(name) for name in names}
    path.write_bytes(Artifact.assemble(b"", manifest, images).data)


@forked
def test_hip_launches_follow_torchs_stream(built):
    machine, library = started(built, MI300)
    assert library.target == "hip-gfx942"
    for machine.streams[0] in (0, 0x7F00_0000_1000):
        x, gain = arguments(machine, 5)
        y = library.step(x, gain)
        softmax, norm, total = machine.launches()
        assert {launch.stream for launch in (softmax, norm, total)} == {machine.streams[0]}
        assert x.data_ptr() in addresses(softmax) and y.data_ptr() in addresses(total)
        assert norm.grid == (5, 1, 1) and norm.shared_bytes == 0
        assert norm.arguments[0] == devices.gpu("cuda").status
        assert gain.data_ptr() in addresses(norm)
    library.step(x, gain)
    assert [type(call) for call in machine.calls()] == [Launch] * 3  # It waits for nothing.


@forked
def test_irees_hip_driver_makes_the_same_launches(built):
    machine, library = started(built, MI300)
    x, gain = arguments(machine, 5)
    seen = []
    for each in (library, km.load(built, device="hip", driver="iree")):
        y = each.step(x, gain)
        launches = machine.launches()
        scratch = launches[0].arguments[1]

        def named(value, scratch=scratch, result=y.data_ptr()):  # noqa: B008
            inside = 0 <= value - scratch < 2 * x.nbytes
            is_y = value in (result % 2**32, result >> 32)
            return "y" if is_y else ("scratch", value - scratch) if inside else value

        seen.append([k._replace(stream=0, arguments=[*map(named, k.arguments)]) for k in launches])
    assert len(seen[0]) == 3 and seen[0] == seen[1]


@forked
def test_stock_iree_locates_the_buffers_and_makes_the_same_launches(built):
    machine, library = started(built, MI300)
    library.step(*arguments(machine, 5))
    expected, artifact = machine.launches(), library._program.artifact
    locator = exports.locator(TARGETS["hip-gfx942"]).name
    device = iree_gpu._device(devices.gpu("cuda:0"))
    module = vm.Module(artifact, device)
    step = rt.FunctionInvoker(module._context, device, module._functions["step"])
    machine.calls()
    assert step(np.ones((5, WIDTH), "f4"), np.ones(WIDTH, "f4")).shape == [5]
    launches = machine.launches()
    assert [(k.kernel, k.arguments[-1]) for k in launches[:3]] == [(locator, n) for n in (8, 9, 10)]
    assert [(k.kernel, k.grid) for k in launches[3:]] == [(k.kernel, k.grid) for k in expected]


def test_hip_runs_without_torch(built):
    program = f"""
        import ctypes, sys
        sys.modules["torch"] = None
        import numpy as np
        import kernmill as km
        from kernmill.runtime.call import arrays
        from kernmill.runtime.drivers import cuda

        def absent():
            raise km.UnsupportedError("no driver")

        cuda.driver, mock = absent, ctypes.CDLL(sys.argv[2])
        for name, sizes in eval(sys.argv[3]).items():
            mock.mock_describe(name.encode(), sizes.encode())
        library, ones = km.load(sys.argv[1], device="cuda"), np.ones((3, {WIDTH}), "f4")
        x, gain = (arrays.DLPACK.from_numpy(a, "cuda:0") for a in (ones, ones[0]))
        assert np.array_equal(arrays.DLPACK.to_numpy(x), ones)
        y = library.step(x, gain)
        km.check_errors()
        mock.mock_take_log.restype = ctypes.c_char_p
        print(library.target, *y.__dlpack_device__(), mock.mock_take_log().count(b"launch"))
    """
    sizes = mock_gpu.kernels_of(Artifact.read(built / "hip-gfx942.vmfb"))
    printed = processes.python(program, built, mock_gpu.library(), sizes, MOCK_CHIPS=MI300)
    assert printed.split() == ["hip-gfx942", "10", "0", "3"]  # 10 is DLPack's number for ROCm.


@pytest.mark.parametrize("chip", [MI300, "sm_80"])
@forked
def test_a_call_goes_to_the_card_of_its_tensors(built, chip):
    machine, library = started(built, chip, chip)
    machine.streams[:] = 11, 22
    library.step(*arguments(machine, 2, "cuda:1"))  # The mock refuses another card's kernel.
    assert [launch.stream for launch in machine.launches()] == [22] * 3
    assert devices.canonical("cuda") == "cuda:0"
    with pytest.raises(km.UnsupportedError, match="no device cuda:2"):
        km.load(built, device="cuda:2")


@pytest.mark.parametrize("target", ["hip-gfx942", "cuda-sm80"])
@forked
def test_copies_and_fills_are_queued(built, tmp_path, target):
    at = [("add", "x.address", offset) for offset in (0, 4, 8, 16)]
    steps = Fill(at[0], 4, 1, 1), Fill(at[1], 4, 2, 2), Fill(at[2], 8, 3, 4), Copy(at[0], at[3], 16)
    artifact = Artifact.read(built / f"{target}.vmfb")
    altered(artifact, tmp_path / "a.vmfb", lambda entry: Plan((), 0, steps))
    machine, library = started(tmp_path, TARGETS[target].features[0])
    x, gain = arguments(machine, 1)
    machine.calls()
    machine.streams[0] = 7 << 40
    library.step(x, gain)
    assert x[0, :8].view(torch.int32).tolist() == [0x01010101, 0x00020002, 3, 3] * 2
    assert [call[-1] for call in machine.calls()] == [7 << 40] * 4


@forked
def test_hips_failures_are_errors(built):
    machine, library = started(built, MI300)
    x, gain = arguments(machine, 1)
    machine.driver.mock_fail_next_launch(1)
    with pytest.raises(km.Error, match=r"HIP runtime reports hipErrorInvalidValue \(1\)"):
        library.step(x, gain)
    launch = library._program.artifact.manifest.entries["step"].plan.steps[1]
    with pytest.raises(km.UnsupportedError, match=r"fewer than 2\^32 threads"):
        devices.gpu("cuda").launcher(None, launch, (2**32 // launch.block[0], 1, 1), None)


@forked
def test_a_second_hip_runtime_is_refused(built, tmp_path):
    machine, library = started(built, MI300)
    ctypes.CDLL(shutil.copy(mock_gpu.library(), tmp_path))
    with pytest.raises(km.UnsupportedError, match="two HIP runtimes"):
        library.step(*arguments(machine, 1))


@pytest.fixture
def needs_lds():
    """An artifact whose microkernel has shared memory, and its arguments."""
    return artifact_for("hadamard_transform", {"x": torch.ones(2, 4096)}, "hip-gfx942")


@forked
def test_lds_is_the_kernels_own(needs_lds):
    machine, (artifact, values) = Machine(MI300), needs_lds
    machine.describe(artifact)
    (step,) = artifact.manifest.entries["hadamard_transform"].plan.steps
    assert 0 < step.shared_bytes <= mock_gpu.declared_lds(artifact.member(step.image))
    machine.place(values[0])
    for iree_driver in (False, True):
        program = Program(artifact, "cuda", iree_driver=iree_driver)
        program.check("hadamard_transform", values)(values)
        assert [launch.shared_bytes for launch in machine.launches()] == [0]


def write_kv_arguments(device):
    k, cache = torch.zeros(2, 1, 16, device=device), torch.zeros(3, 4, 1, 16, device=device)
    slots = torch.zeros(2, dtype=torch.int32, device=device)
    return {"k": k, "v": k.clone(), "k_cache": cache, "v_cache": cache.clone(), "slots": slots}


@pytest.fixture
def precompiled():
    with km.precompile("hip-gfx1100"):
        ops.write_kv(**write_kv_arguments("meta"))


@forked
def test_an_eager_op_runs_from_the_cache_and_reports_bad_indices(precompiled):
    machine = Machine("gfx1100")
    args = {name: machine.place(value) for name, value in write_kv_arguments("cpu").items()}
    artifact = artifact_for("write_kv", args, "hip-gfx1100")[0]
    machine.describe(artifact)
    ops.write_kv(**args)
    (launch,) = machine.launches()
    km.check_errors()
    (message,) = artifact.manifest.faults.values()
    ctypes.c_uint32.from_address(launch.arguments[0]).value = fault_code(message)
    with pytest.raises(km.ArgumentError, match="write_kv: slots: expected"):
        km.check_errors()
    km.check_errors()


@pytest.fixture
def tunable(needs_lds):
    """As `kernmill tune` builds each of its candidates."""
    target, values = TARGETS["hip-gfx942"], needs_lds[1]
    function = eager.specialize(OPS["hadamard_transform"], values)[0](target)
    return direct.link(pipeline.front_end(function, target), target)


@forked
def test_a_kernel_linked_without_iree_launches_alike(needs_lds, tunable):
    machine, seen = Machine(MI300), []
    values = [machine.place(torch.ones(2, 4096)) for _ in ("x", "out")]
    for artifact in (needs_lds[0], tunable):
        machine.describe(artifact)
        Program(artifact, "cuda").check("hadamard_transform", values)(values)
        seen += machine.launches()
    assert seen[0] == seen[1]


@forked
def test_a_weight_moves_to_an_amd_card():
    Machine(MI300)
    weight = km.quantize(torch.randn(32, 128), "int4", group=32)
    moved = weight.to("hip")
    assert (moved.device, moved.layout) == ("cuda:0", TARGETS["hip-gfx942"].weight_layout)
    assert np.array_equal(moved.to("cpu").dequantize(), weight.dequantize())


@forked
def test_what_amd_cards_cannot_do_is_said(built, tmp_path):
    Machine(MI300, "gfx1030")
    with pytest.raises(km.UnsupportedError, match="no target for cuda:1, a gfx1030"):
        devices.target_of("cuda:1")
    reasons = "cuda-sm80 is for device 'cuda'; hip-gfx942 needs gfx942"
    with pytest.raises(km.ArtifactError, match=reasons):
        km.load(built, device="cuda:1")

    torch.cuda.is_available = lambda: True
    assert timing.device_for(TARGETS["hip-gfx942"]) == "cuda:0"
    with pytest.raises(km.UnsupportedError, match="is hip-gfx942, so it cannot time"):
        timing.device_for(TARGETS["hip-gfx90a"])
    with pytest.raises(km.UnsupportedError, match="torch built for CUDA"):
        timing.device_for(TARGETS["cuda-sm90"])

    torch.cuda.device = lambda device: torch.no_grad()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.warns(km.SlowPathWarning, match="needs an NVIDIA GPU"):
        assert not km.distributed.Communicator(device="cuda").shares_memory


@pytest.mark.parametrize(
    ("chip", "offered", "outcome"),
    [
        ("sm_89", ["80", "86", "89", "90"], "cuda-sm89"),
        ("sm_89", ["80", "86", "87"], "cuda-sm86"),
        ("sm_86", ["80", "89"], "cuda-sm80"),
        ("sm_103", ["90", "100"], "cuda-sm100"),
        ("sm_87", ["80"], "cuda-sm80 needs sm_80"),
        ("sm_90", ["80"], "cuda-sm80 needs sm_80"),
        ("sm_100", ["90"], "cuda-sm90 needs sm_90"),
        ("sm_121", ["120"], "cuda-sm120 needs sm_120"),
    ],
)
@forked
def test_load_takes_the_newest_cubins_that_the_card_runs(tmp_path, chip, offered, outcome):
    for target in (TARGETS[f"cuda-sm{number}"] for number in offered):
        path = tmp_path / f"{target.name}.vmfb"
        changes = {"target": target.name, "features": target.features}
        altered(Artifact.read(FORMAT1), path, lambda entry: Plan((), 0, ()), **changes)
    Machine(chip)
    if "needs" in outcome:
        with pytest.raises(km.ArtifactError, match=outcome):
            km.load(tmp_path, device="cuda")
    else:
        assert km.load(tmp_path, device="cuda").target == outcome
        assert not TARGETS[outcome].arch.endswith("a")


@forked
def test_an_older_chips_artifact_must_fit_in_shared_memory(built, tmp_path):
    def enlarged(entry):
        launch = dataclasses.replace(entry.plan.steps[1], shared_bytes=100 << 10)
        return dataclasses.replace(entry.plan, steps=(launch,))

    altered(Artifact.read(built / "cuda-sm80.vmfb"), tmp_path / "a.vmfb", enlarged)
    Machine("sm_80", "sm_86")
    assert km.load(tmp_path, device="cuda:0").target == "cuda-sm80"
    with pytest.raises(km.ArtifactError, match="102400 bytes of shared memory, and it has 101376"):
        km.load(tmp_path, device="cuda:1")
    with pytest.raises(km.UnsupportedError, match=r"HIP|AMD"):
        km.load(tmp_path, device="hip")


@pytest.fixture
def decode(request):
    """One long sequence, whose keys are split to fill the GPU."""
    args = next(paged_attention(torch.bfloat16, 2, 1, 32, 16, [[16384]]))
    return artifact_for("paged_attention", args, request.param)


def decode_grid(machine, decode, **options):
    artifact, values = decode
    machine.describe(artifact)
    placed = [machine.place(v) if isinstance(v, torch.Tensor) else v for v in values]
    call = Program(artifact, "cuda", **options).check("paged_attention", placed)

    def grid():
        call(placed)
        (attention,) = (launch for launch in machine.launches() if "flash" in launch.kernel)
        return attention.grid[0] - 1  # One is spare, since a tile's splits may be rounded up.

    return grid


@pytest.mark.parametrize("decode", ["cuda-sm80"], indirect=True)
@forked
def test_a_grid_follows_the_sms_of_the_card_or_of_the_streams_green_context(decode):
    machine = Machine("sm_80")
    machine.driver.mock_set_sms(30)
    machine.driver.mock_make_green(ctypes.c_size_t(7), 10)
    grid = decode_grid(machine, decode)
    seen = [grid() for machine.streams[0] in (0, 7, 0)]
    assert seen == [90, 30, 90]  # An SM holds three blocks.


@pytest.mark.parametrize("decode", ["hip-gfx942"], indirect=True)
@pytest.mark.parametrize("iree_driver", [False, True])
@forked
def test_a_grid_follows_the_compute_units_on_both_drivers(decode, iree_driver):
    machine = Machine(MI300)
    machine.driver.mock_set_sms(20)
    assert decode_grid(machine, decode, iree_driver=iree_driver)() == 4 * 20


@pytest.mark.parametrize(
    ("tools", "old", "enough", "remedy"),
    [
        ({"nvidia-cuda-nvrtc": "13.0.88"}, 12080, 13000, r"CUDA 12\.8, .* need driver 580"),
        ({"nvidia-cuda-nvrtc-cu12": "12.9.86"}, 12020, 12040, r"CUDA 12\.2, .* driver 550"),
    ],
)
@forked
def test_a_driver_that_is_too_old_is_named(
    built, tmp_path, monkeypatch, tools, old, enough, remedy
):
    altered(Artifact.read(built / "cuda-sm80.vmfb"), tmp_path / "a.vmfb", tools=tools)
    machine = Machine("sm_80")
    machine.driver.mock_set_cuda_version(old)
    with pytest.raises(km.ArtifactError, match=f"driver is too old: it supports {remedy}"):
        km.load(tmp_path, device="cuda:0")
    monkeypatch.setattr(toolchain, "version", tools.get)
    monkeypatch.setattr(reports, "_adapter", lambda kind: None)
    (problem,) = reports.doctor().data["problems"]
    assert re.search(remedy, problem)
    machine.driver.mock_set_cuda_version(enough)
    assert km.load(tmp_path, device="cuda:0").target == "cuda-sm80" and reports.doctor().healthy


@forked
def test_there_is_no_pdl_before_hopper(built):
    machine, library = started(built, "sm_86")
    library.step(*arguments(machine, 5))
    assert [launch.pdl for launch in machine.launches()] == [False] * 3


@forked
def test_hoppers_microkernels_get_pdl_and_their_shared_memory():
    machine, library = started(FORMAT1, "sm_90")
    weight = library.pack(
        "block", km.quantize(torch.ones(64, 64), "int4", group=32, symmetric=False)
    )
    x, gain = (machine.place(torch.ones(shape).half()) for shape in ((1, 64), 64))
    library.block(x, gain, weight, 0.5)
    calls = machine.calls()
    norm, product, total = (call for call in calls if isinstance(call, Launch))
    assert norm.pdl and product.pdl and not total.pdl
    assert product.shared_bytes == 640 and ("attribute", product.kernel, 8, 640) in calls
