"""More rows than the 65,535 that a CUDA grid has room for on its second and third axes."""

import pytest
import torch
from harness import error_of, on

import kernmill as km
from kernmill import ops
from kernmill._conformance.cases import BF16, TOLERANCE, randn
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.executors import plan

COUNT = 2**16 + 1


@on("host")
def test_a_norm_takes_them_on_either_axis(backend):
    for leading in ((COUNT, 1), (1, COUNT)):
        args = {"x": randn(BF16, *leading, 8), "weight": randn(BF16, 8)}
        assert error_of(backend, "rms_norm", args) < TOLERANCE[BF16]


@on("host")
def test_decode_takes_as_many_sequences(backend):
    q, table = randn(BF16, COUNT, 1, 8), torch.arange(COUNT).flip(0)[:, None]
    args = {"q": q, "k_cache": q[:, None], "v_cache": q[:, None], "block_table": table}
    out = backend("paged_attention", args | {"seq_lens": torch.ones(COUNT, dtype=torch.int64)})
    assert torch.equal(out, q.flip(0))


def mixed_code(x, gain):
    x = ops.rms_norm(x, gain)
    return (x * gain).softmax(-1), x.transpose(0, 1).contiguous() + 1, x.sum(1), x @ x.mT


@pytest.mark.targets
def test_no_launch_puts_them_on_a_short_axis(tmp_path):
    entry = {"op": mixed_code, "x": "f32[batch, tokens, 64]", "gain": "f32[64]"}
    km.compile({"kernels": {"mixed": entry}}, targets=["cuda-sm90"], out=tmp_path)
    signature = Artifact.read(tmp_path / "cuda-sm90.vmfb").manifest.entries["mixed"]
    for batch, tokens in ((2**24, 2), (2, 2**17)):
        fixed = {"batch": batch, "tokens": tokens, "x.stride0": 64 * tokens, "x.stride1": 64}
        grids = [step.grid for step in plan.bind(signature, fixed, sms=132).steps]
        assert len(grids) > 4 and max(max(grid) for grid in grids) >= COUNT
        assert all(size < 2**16 for grid in grids for size in grid[1:]), grids
