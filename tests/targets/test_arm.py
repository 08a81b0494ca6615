"""Arm and RISC-V artifacts, with their machine code under QEMU."""

import ctypes
import io
import re
import time
import zipfile

import backends
import ops.test_cpu as limits
import ops.test_cpu_formats as formats
import pytest
import torch

import kernmill as km
from kernmill._conformance import cases, prepare, reference
from kernmill._conformance.cases.common import awkward
from kernmill._conformance.checks._tools import llvm, output
from kernmill._conformance.runner import Mismatch
from kernmill._conformance.runners import qemu
from kernmill._conformance.runners.qemu import elf
from kernmill._conformance.runners.qemu.guest import Guest, linked
from kernmill._conformance.slice import SLICE
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import TARGETS
from kernmill.targets.toolchain import cpu
from kernmill.templates.render import environment

pytestmark = pytest.mark.targets
ARM = ("arm-neon", "arm-i8mm")
MACHINES = ("arm-neon", "riscv64")


def run_on(target):
    runner = qemu.runner(TARGETS[target])
    assert not isinstance(runner, str), runner
    return runner.run


def backend(target):
    def run(op, args):
        artifact, values = backends.artifact_for(op, args, target)
        return run_on(target)(artifact, op, values)

    return run


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize("label", ["decode", "prefill", "int4", "w8a8", "moe"])
def test_matches_reference(label, target):
    for trial in prepare.trials(cases.BY_NAME[SLICE[label]], TARGETS[target]):
        trial.attempt(run_on(target))


def block(x, weight):
    table = torch.arange(24) % 7
    y = km.ops.linear(x.tanh(), weight).float()
    return (y.floor() + y.round() + y.erf() + y.abs() ** 0.3 * table).softmax(-1).bfloat16()


@pytest.mark.parametrize("target", MACHINES)
def test_generated_code_runs_beside_microkernels(target, tmp_path):
    """With conversions and functions that a compiler likes to leave to a C library."""
    (tmp_path / "spec.toml").write_text(
        f'[kernels.block]\nop = "{__file__}:block"\nx = "f16[tokens, 24]"\nweight = "f16[24, 24]"'
    )
    km.compile(tmp_path / "spec.toml", targets=[target], out=tmp_path)
    artifact = Artifact.read(tmp_path / f"{target}.vmfb")
    x, weight = torch.randn(300, 24).sign().half(), 2 * torch.eye(24).half()
    assert reference.error(run_on(target)(artifact, "block", [x, weight]), block(x, weight)) < 1e-2

    if target in ARM:
        with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
            (code,) = (archive.read(name) for name in archive.namelist() if name.endswith(".so"))
        registers = set(re.findall(r"\b[wx](\d+)\b", output(llvm("objdump"), "-d", of=code)))
        assert {"17", "19"} < registers and "18" not in registers  # macOS overwrites it.


def test_matrix_products_of_small_integers_are_exact():
    weight = awkward(torch.randint(-1, 2, (75, 421)).bfloat16())
    for rows in (2, 17, 18, 19, 300):
        x = awkward(torch.randint(-2, 3, (rows, 421)).bfloat16())
        y = backend("arm-i8mm")("linear", {"x": x, "weight": weight})
        assert torch.equal(y.double(), x.double() @ weight.double().T), rows


@pytest.mark.parametrize("target", ARM)
def test_integer_sums_are_exact_at_the_limits(target):
    limits.test_integer_sums_are_exact_at_the_limits(backend(target), bits=8, k=2048)


@pytest.mark.parametrize(
    ("target", "encoding", "act_quant", "k"),
    [
        ("arm-neon", "mxfp4", "int8", 1100),
        ("arm-neon", "sparse_f16", None, 1100),
        ("arm-i8mm", "q5_k", "int8", 1024),
    ],
)
def test_decoder(target, encoding, act_quant, k):
    formats.test_decoder(backend(target), encoding, act_quant, k)


def test_every_f16_number_is_converted():
    limits.test_fp8_codes_are_read_and_written_as_torch_does(backend("arm-neon"))


def test_a_bad_index_is_reported():
    k, (k_cache, v_cache) = torch.ones(1, 1, 8), torch.zeros(2, 1, 1, 1, 8)
    args = {"k": k, "v": k, "k_cache": k_cache, "v_cache": v_cache, "slots": torch.tensor([1])}
    with pytest.raises(km.ArgumentError, match="write_kv: slots: expected"):
        backend("arm-neon")("write_kv", args)


def test_the_lower_tiers_model_lacks_the_higher_ones_instructions():
    (trial, *_) = prepare.trials(cases.BY_NAME[SLICE["w8a8"]], TARGETS["arm-i8mm"])
    with pytest.raises(Mismatch, match="SIGILL"):
        trial.attempt(run_on("arm-neon"))
    trial.attempt(run_on("arm-i8mm"))


WAITING = """
{% include "isa/cpu/common.h.j2" %}
{% include "isa/cpu/peers.h.j2" %}
}
extern "C" __attribute__((visibility("default")))
i64 wait(i64 waited, i64 process, i64* now) {
  relax();
  const bool alive = rest(waited, process);
  *now = nanoseconds();
  return alive;
}
"""


@pytest.mark.parametrize("name", MACHINES)
def test_collectives_can_wait_for_a_peer(name):
    """A live peer is a file that cannot be read yet, like the guest's output."""
    target = TARGETS[name]
    source = environment().from_string(WAITING).render(target=target)
    with Guest(target, (f"qemu-{target.features[0]}",)) as guest:
        wait = elf.load(linked(source, target, "-shared"), guest)["wait"]
        now = guest.place(bytes(8))
        before = time.monotonic_ns()
        assert guest.call(wait, 0, 1, now) and guest.call(wait, 10**9, 1, now)
        assert before + 5_000_000 < ctypes.c_int64.from_address(now).value < time.monotonic_ns()
        assert not guest.call(wait, 10**9, guest._file, now)


FLUSHING = """
extern "C" __attribute__((visibility("default")))
void flush() { asm volatile("msr fpcr, %0" : : "r"(1ul << 24)); }
"""


@pytest.mark.parametrize(
    ("kernel", "resets"), [(None, True), ("generated", True), ("generated", False)]
)
def test_generated_code_keeps_subnormals_that_iree_would_flush(
    kernel, resets, tmp_path, monkeypatch
):
    """The guest starts in the mode that IREE's runtime sets. Without the reset, they are lost."""
    target, x = TARGETS["arm-neon"], torch.linspace(1, 2, 40)

    def flushing(guest):
        guest.call(elf.load(linked(FLUSHING, target, "-shared"), guest)["flush"], 0, 0, 0)
        return guest

    monkeypatch.setattr(Guest, "__enter__", flushing)
    if not resets:
        monkeypatch.setitem(cpu._KEEP_SUBNORMALS, "aarch64", "")
    entry = {"op": lambda x: x * 1e-20 * 1e-20, "x": "f32[40]"}
    spec = {"kernels": {"f": entry | ({"kernel": kernel} if kernel else {})}}
    artifact = Artifact.read(*km.compile(spec, targets=target.name, out=tmp_path))
    result = qemu.runner(target).run(artifact, "f", [x])
    assert torch.equal(result, x * 1e-20 * 1e-20 * resets) and result.any() == resets


def test_a_dispatch_that_cannot_be_found_is_an_error():
    module = b"hal.executable.export public @f\nllvm.func @f(%state: !llvm.ptr) -> i32 {\n"
    with pytest.raises(km.CompileError, match="found 0 of the 1 functions"):
        cpu.keeping_subnormals(module, TARGETS["arm-neon"])
