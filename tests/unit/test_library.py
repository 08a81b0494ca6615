"""`km.compile` and `km.load`."""

import dataclasses
import errno
import hashlib
import io
import itertools
import json
import os
import shutil
import signal
import warnings
import zipfile
from unittest import mock

import ml_dtypes
import numpy as np
import processes
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import _build
from kernmill._conformance import reference
from kernmill._conformance.cases import awkward
from kernmill.runtime.artifact.archive import Artifact

pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


def affine(x, gain, shift=1.5, factor=2.0):
    y = x * gain * factor + shift
    y[:, 0] = 7
    return y


NORM = {"op": "rms_norm", "x": "f32[tokens, 24]", "weight": "f32[24]", "eps": 0.5}
SPEC = {
    "kernels": {
        "norm": NORM,
        "act": {"op": "silu_and_mul", "x": "bf16[tokens, 16]"},
        "write": {
            "op": km.ops.write_kv,
            **dict.fromkeys(("k", "v"), "f16[tokens, 2, 8]"),
            **dict.fromkeys(("k_cache", "v_cache"), "f16[blocks, 4, 2, 8]"),
            "slots": "i32[tokens]",
        },
        "project": {
            "op": "linear",
            "x": "f32[tokens, 64]",
            "weight": {"format": "int4", "shape": [20, 64], "group": 32},
        },
        "affine": {"op": affine, "x": "f32[tokens, 24]", "gain": "f32[24]", "shift": "f32"},
    }
}


class Foreign:
    """An array of some other library, known only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self):
        return self._array.__dlpack__()


FAMILIES = {
    "torch": lambda tensor: tensor,
    "numpy": torch.Tensor.numpy,
    "dlpack": Foreign,
    "unversioned-dlpack": OldForeign,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("library")
    assert km.compile(SPEC, out=out) == list(out.iterdir())
    return out


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiers")
    km.compile({"kernels": {"norm": NORM}}, targets="x86-generic,x86-avx2,cuda-sm90", out=out)
    return out


@pytest.fixture
def lib(folder):
    return km.load(folder)


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


def norm(x, weight, eps=0.5):
    return torch.from_numpy(reference.rms_norm(*map(reference.exact, (x, weight)), eps)).float()


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, awkward, lambda x: x.T.contiguous().T, lambda x: x[:1].expand(len(x), -1)],
    ids=["dense", "strided-and-offset", "transposed", "broadcast"],
)
def test_any_array_goes_in_and_its_kind_comes_out(lib, family, arrange):
    kind = torch.Tensor if family is FAMILIES["torch"] else np.ndarray
    for tokens in (5, 1, 0):
        x, gain = arrange(torch.randn(tokens, 24)), awkward(torch.randn(24))
        normed, moved = lib.norm(family(x), family(gain)), lib.affine(family(x), family(gain))
        assert isinstance(normed, kind) and isinstance(moved, kind)
        assert_close(torch.as_tensor(normed), norm(x, gain))
        assert_close(torch.as_tensor(moved), affine(x, gain))


def test_out_is_written_where_it_lies(lib, family):
    x, gain, buffer = torch.randn(3, 24), torch.randn(24), torch.zeros(3, 40)
    out = family(buffer[:, 5:29])
    assert lib.norm(family(x), family(gain), out=out) is out
    assert_close(buffer[:, 5:29], norm(x, gain))
    assert not buffer[:, :5].any() and not buffer[:, 29:].any()


def test_strided_caches_are_written_in_place(lib, family):
    kv, caches = torch.randn(3, 4, 8).half(), torch.zeros(5, 2, 2, 4, 8).half()
    k_cache, v_cache = caches.transpose(2, 3).unbind(1)
    args = kv[:, :2], kv[:, 2:], k_cache, v_cache, torch.tensor([6, -1, 19], dtype=torch.int32)
    assert lib.write(*map(family, args)) is None
    expected = torch.zeros_like(caches)
    expected[1, :, :, 2], expected[4, :, :, 3] = kv[0].view(2, 2, 8), kv[2].view(2, 2, 8)
    assert torch.equal(caches, expected)


def test_a_cache_is_never_copied_and_may_be_beyond_32_bits(lib):
    blocks, k = 2**25 + 1, np.ones((1, 2, 8), np.float16)
    caches = np.zeros((2, blocks, 4, 2, 8), np.float16)  # 8 GiB, of which no page is touched.
    before = resident_bytes()
    lib.write(k, 2 * k, *caches, np.array([4 * blocks - 1], np.int32))
    assert resident_bytes(peak=True) - before < 2**30
    assert caches[:, -1, -1].mean((1, 2)).tolist() == [1, 2] and not caches[:, 0].any()


def resident_bytes(peak=False):
    """With `peak`, the most since the last call without it."""
    with open("/proc/self/status") as status:
        fields = dict(line.split(":", 1) for line in status)
    if not peak:
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024


def test_numpy_has_bf16_reversed_and_read_only_arrays(lib):
    x = np.random.default_rng(0).standard_normal((3, 16)).astype(ml_dtypes.bfloat16)[::-1]
    x.flags.writeable = False
    result = lib.act(x)
    assert result.dtype == ml_dtypes.bfloat16
    assert reference.error(result.astype(float), reference.silu_and_mul(x.astype(float))) < 1e-2


def test_scalars_are_run_time_values_with_the_specs_defaults(lib):
    x, gain = torch.randn(2, 24), torch.randn(24)
    for eps in (3.0, 0.125, 2, np.float32(4)):
        assert_close(lib.norm(x=x, weight=gain, eps=eps), norm(x, gain, float(eps)))
    assert_close(lib["affine"](x, gain, -4.0), affine(x, gain, -4.0))


def test_a_constant_must_keep_its_value(lib):
    x, gain = torch.randn(2, 24), torch.randn(24)
    assert_close(lib.affine(x, gain, factor=2.0), affine(x, gain))
    with pytest.raises(km.ArgumentError, match=r"factor: expected 2\.0, .*got 3\.0"):
        lib.affine(x, gain, factor=3.0)


@pytest.mark.parametrize("convert", [FAMILIES["torch"], FAMILIES["numpy"]], ids=["torch", "numpy"])
def test_a_weight_is_packed_in_place_by_pack_or_by_its_first_use(lib, convert):
    x, dense = convert(torch.randn(3, 64)), convert(torch.randn(20, 64) / 8)
    early, late = (km.quantize(dense, "int4", group=32) for _ in range(2))
    expected = x @ late.dequantize().T
    assert lib.pack("project", early) is early
    assert early.layout != late.layout == "plain"
    buffers = early.buffers
    assert_close((lib.project(x, early), lib.project(x, late)), (expected, expected))
    assert early.buffers is buffers and late.layout == early.layout


def test_mistakes_in_a_call_are_named(lib):
    x, gain, other = torch.randn(2, 24), torch.randn(24), km.quantize(torch.ones(20, 64), "int8")
    mistakes = {
        r"x: expected f32\[tokens, 24\], got f16\[2, 24\]": lambda: lib.norm(x.half(), gain),
        r"weight: expected f32\[24\], got f32\[23\]": lambda: lib.norm(x, gain[1:]),
        r"out: expected .* with tokens = 2, got f32\[1, 24\]": lambda: lib.norm(x, gain, out=x[:1]),
        "weight: expected a tensor, got NoneType": lambda: lib.norm(x),
        "weight: expected device cpu, got meta": lambda: lib.norm(x, gain.to("meta")),
        "at most 2 positional arguments, got 3": lambda: lib.norm(x, gain, 0.5),
        "unknown argument 'epsilon'; did you mean 'eps'": lambda: lib.norm(x, gain, epsilon=1),
        "x: expected one value, got two": lambda: lib.norm(x, gain, x=x),
        "unknown entry 'nrom'; did you mean 'norm'": lambda: lib.nrom,
        "bias: expected None, .*got a tensor": lambda: lib.project(
            torch.ones(1, 64), km.quantize(torch.ones(20, 64), "int4", group=32), gain
        ),
        r"expected a Weight int4\[20, 64\] group=32, got int8": lambda: lib.project(
            torch.ones(1, 64), other
        ),
        r"weight: expected int4\[20, 64\] group=32, got Weight\(int8": lambda: lib.pack(
            lib.project, other
        ),
        "unknown entry None": lambda: lib.pack(None, other),
    }
    for message, call in mistakes.items():
        with pytest.raises(km.ArgumentError, match=message):
            call()
    assert lib.entries == tuple(SPEC["kernels"]) and not hasattr(lib, "nrom")


def test_the_best_artifact_that_the_host_can_run_is_loaded(tiers, monkeypatch):
    x, gain = torch.randn(2, 24), torch.randn(24)
    for target in ("x86-avx2", "x86-generic"):
        monkeypatch.setenv("KERNMILL_CPU_TARGET", target)
        lib = km.load(tiers)
        assert lib.target == target
        assert_close(lib.norm(x, gain), norm(x, gain))


def test_an_artifact_that_the_host_cannot_run_is_refused(tiers, tmp_path, monkeypatch):
    with pytest.raises(km.ArtifactError, match="cuda-sm90 is for device 'cuda'"):
        km.load(tiers / "cuda-sm90.vmfb")
    artifact = Artifact.read(tiers / "x86-generic.vmfb")
    manifest = dataclasses.replace(artifact.manifest, target="arm-neon", features=("aarch64",))
    (tmp_path / "arm-neon.vmfb").write_bytes(Artifact.assemble(b"", manifest, {}).data)
    with pytest.raises(km.ArtifactError, match="arm-neon needs aarch64"):
        km.load(tmp_path)
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-generic")
    with pytest.raises(km.ArtifactError, match=r"x86-avx2 needs .*avx2"):
        km.load(tiers / "x86-avx2.vmfb")


def flip_a_bit(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-1], lambda data: b""])
def test_a_damaged_artifact_is_refused(tiers, tmp_path, damage):
    (tmp_path / "a.vmfb").write_bytes(damage((tiers / "x86-generic.vmfb").read_bytes()))
    with pytest.raises(km.ArtifactError, match=r"a\.vmfb: it is damaged"):
        km.load(tmp_path)


def test_a_newer_format_is_refused_with_both_versions(tmp_path):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("kernmill/manifest.json", json.dumps({"format": 999}))
        archive.comment = bytes(64)
    body = stream.getvalue()[:-64]
    (tmp_path / "a.vmfb").write_bytes(body + hashlib.sha256(body).hexdigest().encode())
    with pytest.raises(km.ArtifactError, match="format version 999, and this release reads"):
        km.load(tmp_path)


def test_a_module_that_iree_cannot_load_is_refused_with_both_versions(tiers, tmp_path):
    manifest = Artifact.read(tiers / "x86-generic.vmfb").manifest
    manifest.tools["iree-base-compiler"] = "99.0"
    (tmp_path / "a.vmfb").write_bytes(Artifact.assemble(bytes(256), manifest, {}).data)
    with pytest.raises(km.ArtifactError, match=r"runtime [\d.]+ cannot load .* IREE 99\.0"):
        km.load(tmp_path)


def test_mistakes_in_load_are_named(tiers, tmp_path):
    with pytest.raises(km.ArtifactError, match=r"holds no \.vmfb file"):
        km.load(tmp_path)
    with pytest.raises(km.ArtifactError, match=r"cannot read .*missing.*No such file"):
        km.load(tmp_path / "missing")
    with pytest.raises(km.ArgumentError, match=r"path: expected .*got None"):
        km.load(None)
    with pytest.raises(km.ArgumentError, match=r"device: expected .*got 'gpu'"):
        km.load(tiers, device="gpu")
    with pytest.raises(km.ArgumentError, match=r"driver: expected .*got 'fast'"):
        km.load(tiers, driver="fast")


def test_a_failed_build_changes_nothing(tiers, tmp_path):
    out = shutil.copytree(tiers, tmp_path / "library")
    faulty = {**NORM, "kernel": "nonesuch"}
    with pytest.raises(km.SpecError, match=r"kernels\.second: .*unknown kernel 'nonesuch'"):
        km.compile({"kernels": {"first": NORM, "second": faulty}}, out=out)
    assert contents(out) == contents(tiers)


@pytest.fixture
def rebuild(tiers, tmp_path, monkeypatch):
    """Builds other artifacts, with no compiler, over a copy of `tiers` in `tmp_path`."""
    shutil.copytree(tiers, tmp_path, dirs_exist_ok=True)
    manifests = [Artifact.read(path).manifest for path in sorted(tiers.iterdir())]
    artifacts = [Artifact(manifest, b"new") for manifest in manifests]
    monkeypatch.setattr(_build, "_artifacts", lambda *args: artifacts)
    return lambda: km.compile({}, out=tmp_path)


def strike(monkeypatch, function, blow):
    """The second call of a function of `os` meets with `blow`."""
    real, calls = getattr(os, function), itertools.count(1)
    monkeypatch.setattr(os, function, lambda *args: blow() if next(calls) == 2 else real(*args))


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_write_changes_no_target(step, error, rebuild, tiers, tmp_path, monkeypatch):
    strike(monkeypatch, step, mock.Mock(side_effect=error))
    with pytest.raises(km.ArtifactError if isinstance(error, OSError) else KeyboardInterrupt):
        rebuild()
    assert contents(tmp_path) == contents(tiers)


def test_a_killed_build_changes_no_target_and_the_next_tidies_up(rebuild, tiers, tmp_path):
    def killed():
        strike(pytest.MonkeyPatch(), "fsync", lambda: signal.raise_signal(signal.SIGKILL))
        rebuild()

    processes.join(processes.fork(killed), status=-signal.SIGKILL)
    assert contents(tmp_path, "*.vmfb") == contents(tiers) != contents(tmp_path)
    assert km.load(tmp_path).entries == ("norm",)
    rebuild()
    assert contents(tmp_path) == dict.fromkeys(contents(tiers), b"new")


def test_artifacts_left_by_another_spec_are_pointed_out(tiers, tmp_path):
    shutil.copy(tiers / "x86-avx2.vmfb", tmp_path)
    with pytest.warns(UserWarning, match=r"x86-avx2\.vmfb is not from this spec"):
        km.compile({"kernels": {"other": NORM}}, targets=["x86-generic"], out=tmp_path)
    with pytest.raises(km.ArtifactError, match="x86-avx2, x86-generic are from different specs"):
        km.load(tmp_path)


def test_an_artifact_of_an_edited_function_is_never_loaded_in_silence(tmp_path):
    def build(function, target):
        weight = {"format": "int8", "shape": [32, 64]}
        spec = {"kernels": {"f": {"op": function, "x": "f32[n, 64]", "w": weight}}}
        km.compile(spec, targets=[target], out=tmp_path)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for target in ("x86-avx2", "cuda-sm90", "x86-generic"):
            build(lambda x, w: km.ops.silu_and_mul(km.ops.linear(x.half(), w)), target)
    assert km.load(tmp_path).target == "x86-avx2"
    with pytest.warns(UserWarning, match="is not from this spec"):
        build(lambda x, w: km.ops.linear(x.half(), w), "x86-generic")
    with pytest.raises(km.ArtifactError, match="different specs"):
        km.load(tmp_path)
