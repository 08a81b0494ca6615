"""A wrong call names the argument, what was expected and what came, and writes nothing."""

import re
import warnings

import numpy as np
import processes
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._conformance import cases, reference
from kernmill._conformance.cases import F16, F32

# A valid call of each op.
VALID = {
    "rms_norm": lambda: cases.rms_norm(F32, 576, leading=[(7,)]),
    "silu_and_mul": lambda: cases.silu_and_mul(F32, 8, leading=[(3,)]),
    "rotary_embedding": lambda: cases.rotary_embedding(F32, 64, 64, True),
    "write_kv": lambda: cases.write_kv(F32, 64, 64, 16),
    "paged_attention": lambda: cases.paged_attention(F32, 9, 3, 64, 16, [[20, 3]]),
    "linear": lambda: cases.linear(F32, 70, 300, bias=True, rows=[3]),
    "topk_softmax": lambda: cases.topk_softmax(F32, 4, 2, True),
    "fused_experts": lambda: cases.fused_experts(F32, 64, 40, extras=True, tokens=[3]),
}


def valid(op):
    return next(VALID[op]())


def assert_refused(op, args, message, kind=km.ArgumentError):
    tensors = {
        name: value
        for name, value in args.items()
        if type(value) is torch.Tensor and not value.is_meta and not value.is_sparse
    }
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with pytest.raises(kind, match=re.escape(f"{op}: ") + message):
        getattr(ops, op)(**args)
    assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", VALID)
def test_each_tensor_is_checked_for_kind_dtype_rank_and_device(op, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    args = valid(op)
    names = [name for name, value in args.items() if isinstance(value, torch.Tensor)]
    for name in names:
        value = args[name]
        assert_refused(op, args | {name: [1]}, f"{name}: expected a tensor .*, got list")
        assert_refused(op, args | {name: value.double()}, f"{name}: expected dtype .*, got float64")
        assert_refused(op, args | {name: value.new_ones(())}, f"{name}: expected .* axes, .*got")
        if name != names[0]:
            message = f"{name}: expected device cpu, like {names[0]}, got meta"
            assert_refused(op, args | {name: value.to("meta")}, message)
    assert not list(tmp_path.iterdir()), "a wrong call was compiled"


MISTAKES = [
    ("rms_norm", "weight", lambda w: w[1:], r"expected size 576 on axis 0 .*got 575"),
    ("rms_norm", "eps", lambda _: "small", "expected a number .*got 'small'"),
    ("rms_norm", "eps", lambda _: float("nan"), "expected a number .*got nan"),
    ("rms_norm", "eps", lambda _: torch.tensor(0.5), r"expected a number .*got tensor\("),
    ("rms_norm", "x", torch.Tensor.to_sparse, "expected a strided tensor, got layout"),
    ("rms_norm", "out", lambda _: torch.zeros(6, 576), "expected size 7 on axis 0 .*got 6"),
    ("rms_norm", "out", lambda _: torch.zeros(7, 576).half(), "expected dtype f32, got f16"),
    ("rms_norm", "out", lambda _: torch.zeros(576, 7).T, "expected a contiguous last axis"),
    ("rms_norm", "out", lambda _: torch.zeros(576).expand(7, -1), "expected distinct elements"),
    ("rms_norm", "out", lambda _: np.zeros((7, 576), "f")[::-1], "expected no negative stride"),
    ("rms_norm", "out", lambda _: np.broadcast_to(np.zeros(576, "f"), (7, 576)), "expected a wri"),
    ("silu_and_mul", "x", lambda x: x[:, 1:], r"expected a multiple of 2 .*got f32\[3, 15\]"),
    ("rotary_embedding", "neox", lambda _: "yes", "expected True or False, got 'yes'"),
    ("rotary_embedding", "cos_sin_cache", lambda c: c.repeat(1, 2), "expected at most 64 .*128"),
    ("write_kv", "slots", lambda s: s.repeat(2), "expected size 1 on axis 0 .*got 2"),
    ("write_kv", "v_cache", lambda c: c.mT.contiguous().mT, "expected a contig.*never copied"),
    ("paged_attention", "q", lambda q: q[:, 1:], "expected a multiple of .* 3 heads, got 8"),
    ("paged_attention", "q", lambda q: q[:1], "expected 2 tokens, .*got 1"),
    ("paged_attention", "window", lambda _: 0, "expected a positive integer .*got 0"),
    ("paged_attention", "window", lambda _: 2.5, r"expected a positive integer .*got 2\.5"),
    ("linear", "weight", lambda w: w.T, "expected size 300 on axis 1 .*got 70"),
    ("linear", "weight", lambda w: w.to(F16), "expected dtype f32, got f16"),
    ("linear", "weight", lambda w: w.T.contiguous().T, "expected a contig.*never copied"),
    ("linear", "act_quant", lambda _: "int3", "expected .*got 'int3'"),
    ("topk_softmax", "k", lambda _: 5, "expected an integer from 1 to 4, got 5"),
    ("fused_experts", "w2", lambda w: w[1:], "expected size 5 on axis 0 .*got 4"),
]


@pytest.mark.parametrize(("op", "name", "change", "message"), MISTAKES)
def test_a_mistake_is_named(op, name, change, message):
    args = valid(op)
    assert_refused(op, args | {name: change(args.get(name))}, f"{name}: {message}")


def test_a_tensor_without_memory_is_refused():
    args = valid("rms_norm")
    ops.rms_norm(**args)
    fake = FakeTensorMode().from_tensor(args["x"])
    assert_refused("rms_norm", args | {"x": fake}, "x: expected .*memory.*, got FakeTensor")


BAD_INDICES = [
    ("rotary_embedding", "positions", [50, -2]),
    ("write_kv", "slots", [64, -2, 2**40]),
    ("paged_attention", "block_table", [5, -2, 2**31 - 1]),
    ("paged_attention", "seq_lens", [33, -2]),
    ("fused_experts", "topk_ids", [7, -2]),
    ("fused_experts", "expert_map", [5, -2]),
]


@pytest.mark.parametrize(("op", "name", "values"), BAD_INDICES)
def test_an_index_out_of_range_raises_and_the_next_call_works(op, name, values):
    args = valid(op)
    for value in values:
        bad = args | {name: torch.full_like(args[name], value)}
        assert_refused(op, bad, f"{name}: expected .*, got a value out of that range")
    exact = {key: reference.exact(value) for key, value in args.items()}
    expected, result = getattr(reference, op)(**exact), getattr(ops, op)(**args)
    for key in set(args) & {"q", "k_cache"} if result is None else ():
        assert reference.error(args[key], exact[key]) < 1e-5
    assert result is None or reference.error(result, expected) < 2e-5


def test_a_written_tensor_may_not_overlap_another():
    args, overlap = valid("rms_norm"), "expected memory of its own, .*overlaps"
    buffer = torch.randn(8, 576)
    ops.rms_norm(**args | {"x": buffer[:7], "out": torch.empty(7, 576)})
    assert_refused("rms_norm", args | {"x": buffer[:7], "out": buffer[1:]}, f"out: {overlap} x")
    args = valid("write_kv")
    assert_refused("write_kv", args | {"k_cache": args["v_cache"]}, f"._cache: {overlap} ._cache")
    args = valid("linear")
    assert_refused("linear", args | {"out": args["x"][:, :70]}, f"out: {overlap} x")


def test_out_may_be_the_input_or_interleave_with_it():
    args = valid("rms_norm")
    expected, pair = ops.rms_norm(**args), torch.stack([args["x"]] * 2, 1)
    assert torch.equal(ops.rms_norm(**args | {"x": pair[:, 0], "out": pair[:, 1]}), expected)
    assert torch.equal(ops.rms_norm(**args, out=args["x"]), expected)


def test_a_slow_kernel_warns_once_and_strict_mode_raises():
    processes.python(
        """
        import os, warnings
        import pytest, torch
        import kernmill as km

        x, weight = torch.ones(2, 16), torch.ones(8, 16)
        os.environ["KERNMILL_STRICT"] = "1"
        with pytest.raises(km.UnsupportedError, match="portable code: .*KERNMILL_STRICT"):
            km.ops.linear(x, weight)
        del os.environ["KERNMILL_STRICT"]
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", km.SlowPathWarning)
            for rows in (x, x, x[:1]):
                assert km.ops.linear(rows, weight).eq(16).all()
        [warning] = [w for w in seen if w.category is km.SlowPathWarning]
        assert "linear(f32[rows0, 16], f32[8, 16]) runs on portable" in str(warning.message)
        assert "x86-generic" in str(warning.message)
        assert warning.filename == "<string>", warning.filename
        """,
        KERNMILL_CPU_TARGET="x86-generic",
    )


def test_a_large_copy_of_an_activation_is_reported(monkeypatch):
    weight = torch.ones(576)
    with warnings.catch_warnings(action="error", category=km.SlowPathWarning):
        ops.rms_norm(torch.ones(576, 7).T, weight)
    with pytest.warns(km.SlowPathWarning, match="x is copied at every call"):
        assert_close(ops.rms_norm(torch.ones(576, 500).T, weight), torch.ones(500, 576))
    monkeypatch.setenv("KERNMILL_STRICT", "1")
    with pytest.raises(km.UnsupportedError, match="x is copied at every call"):
        ops.rms_norm(torch.ones(576, 501).T, weight)


def test_fp8_options_need_fp8_operands():
    k, slots = torch.ones(1, 1, 8), torch.tensor([0])
    wide, narrow = torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 8).to(torch.float8_e4m3fn)
    with pytest.raises(km.ArgumentError, match="k_scale: expected None, since the caches are f32"):
        ops.write_kv(k, k, wide, wide.clone(), slots, k_scale=2.0)
    with pytest.raises(km.ArgumentError, match="v_cache: expected dtype fp8, like k_cache"):
        ops.write_kv(k, k, narrow, wide, slots)
    assert not wide.any()
    with pytest.raises(
        km.UnsupportedError, match=r"weight: expected an int2 or .* or fp8 or mxfp8 Weight"
    ):
        ops.linear(k, km.quantize(torch.ones(4, 8), "int8"), act_quant="fp8")
    with pytest.raises(km.ArgumentError, match="fp8 has no zero point"):
        km.quantize(torch.ones(4, 8), "fp8", symmetric=False)
    for function, x in ((lambda x: x.float(), narrow), (lambda x: x.to(narrow.dtype).float(), k)):
        with pytest.raises(km.UnsupportedError, match="cannot compute with fp8"):
            km.jit(function)(x)
