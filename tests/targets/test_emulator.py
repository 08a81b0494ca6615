"""The emulator must catch the faults that it is there for."""

import re

import backends
import pytest
import torch

from kernmill import _emulator as emulator
from kernmill._conformance import reference

WIDTH = 1021  # Several warps, and a tail.


def rms_norm(pattern=None, replacement=None):
    """The error of the GPU kernel, with `pattern` replaced in its source."""

    def edit(source):
        edited, count = re.subn(pattern, replacement, source)
        assert count, f"the kernel no longer has {pattern}"
        return edited

    args = {"x": torch.randn(2, WIDTH), "weight": torch.randn(WIDTH)}
    artifact, values = backends.artifact_for("rms_norm", args, "cuda-sm90")
    result = emulator.run(artifact, "rms_norm", values, **({"edit": edit} if pattern else {}))
    return reference.error(result, reference.rms_norm(*map(reference.exact, args.values())))


def test_the_kernel_as_it_is_passes():
    assert rms_norm() < 1e-5


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (r"a\.weight\.data", "a.weight.data + 1", "READ of size"),
        (r"a\.out\.row\(segment\.row\)", r"\g<0> + 1", "WRITE of size"),
    ],
    ids=["read", "write"],
)
def test_an_access_one_element_out_of_bounds_is_caught(pattern, replacement, report):
    with pytest.raises(emulator.Failure, match=report):
        rms_norm(pattern, replacement)


def test_a_missing_barrier_gives_a_wrong_result():
    assert not rms_norm(r"(?m)^\s+team_sync\(\);$", "") < 1e-2


def test_a_barrier_that_only_some_threads_reach_is_caught():
    with pytest.raises(emulator.Failure, match="only some threads reach a barrier"):
        rms_norm(r"(?m)^\s+team_sync\(\);$", "if (warp() == 0) team_sync();")


def test_a_kernel_that_never_ends_is_stopped(monkeypatch):
    barrier = r"(?m)^\s+team_sync\(\);$"
    emulator.build.machine()  # Its own build is not to be cut short.
    monkeypatch.setattr(emulator.build, "_MOST_SECONDS", 3)
    with pytest.raises(emulator.Failure, match="did not end within 3 s"):
        rms_norm(barrier, "for (volatile int zero = 0; zero == 0;) {}")
