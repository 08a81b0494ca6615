"""Elementwise code after a linear runs in its epilogue, and gives torch's result."""

import math
import random

import backends
import pytest
import torch
from ops.aten.test_numbers import assert_within_ulps, floats
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill.compiler.frontend.function import Function, parameter
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.passes.select import select
from kernmill.runtime.dtypes import TensorType, short_name
from kernmill.runtime.program import Program
from kernmill.targets.host import resolve

N, K = 72, 64
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Each is exact in f32, so any kernel that rounds where torch does gives torch's bits.
STEPS = {
    "residual": lambda y, residual, column, row: y + residual,
    "bias": lambda y, residual, column, row: y - column,
    "gain": lambda y, residual, column, row: y * (column.abs() + 1).clamp(max=2),
    "by row": lambda y, residual, column, row: y / row,
    "relu": lambda y, residual, column, row: y.relu(),
    "clamp": lambda y, residual, column, row: y.clamp(-9, 30.5),
    "where": lambda y, residual, column, row: torch.where((y > column) & (row > 1), -y, residual),
    "widened": lambda y, residual, column, row: (y.float() * 0.375).to(y.dtype),
    "through f16": lambda y, residual, column, row: y.half().to(y.dtype),
}


def selected(function, *values, target="host"):
    def kind(value):
        if isinstance(value, km.Weight):
            return value._type
        is_by_token = value.dim() > 1 and len(value) == len(values[0])
        shape = ("tokens", *value.shape[1:]) if is_by_token else value.shape
        return TensorType(short_name(value.dtype), tuple(shape))

    target = resolve(target)
    formals = tuple(parameter(f"a{n}", kind(value), target) for n, value in enumerate(values))
    function = Function("f", formals, len(formals), function)
    return select(read(function, trace(function, target)), target)


def steps(selection):
    return [getattr(step, "op", "region") for step in selection.graph.steps]


def integers(*shape, dtype, most=4):
    return torch.randint(-most, most + 1, shape).to(dtype)


def drawn(draw, dtype, tokens):
    """A seeded chain of steps, and arguments whose products are exact."""
    chance = random.Random(draw)
    chain = ["residual", *chance.sample([*STEPS], 4)]

    def function(x, weight, residual, column, row):
        y = x @ weight.T
        for name in chain:
            y = STEPS[name](y, residual, column, row)
        return y

    x, weight = integers(tokens, K, dtype=dtype, most=16), integers(N, K, dtype=dtype)
    residual, column = integers(tokens, N + 3, dtype=dtype)[:, 3:], integers(N, dtype=dtype)
    return function, (x, weight, residual, column, 2.0 ** integers(tokens, 1, dtype=dtype))


def assert_fused_exactly(draw, dtype, target):
    from kernmill.compiler.pipeline import back_end  # The GPU's tests need no compiler.

    function, values = drawn(draw, dtype, 5)
    selection = selected(function, *values, target=target)
    assert steps(selection) == ["fused_linear"]
    artifact = back_end([selection], resolve(target))
    for tokens in (1, 5, 70):
        values = drawn(draw, dtype, tokens)[1]
        if resolve(target).device == "cpu":
            actual = Program(artifact, "cpu").check("f", values)(values)
        else:
            actual = emulator.run(artifact, "f", list(values))
        assert torch.equal(actual, function(*values))


def test_random_epilogues_give_torchs_bits(draw):
    assert_fused_exactly(draw, (BF16, F16, F32)[draw % 3], "host")


@pytest.mark.targets
@pytest.mark.parametrize("target", [*backends.TIERS[1:], "cuda-sm80", "hip-gfx942"])
def test_they_do_so_on_other_targets(target):
    assert_fused_exactly(0, (BF16, F16)[len(target) % 2], target)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_they_do_so_on_a_gpu(gpu, dtype):
    dynamic = {name: {0: "tokens"} for name in ("x", "residual", "row")}
    compiled = km.jit(function := drawn(0, dtype, 1)[0], dynamic=dynamic)
    for tokens in (5, 1, 40, 300, 9000):
        values = drawn(0, dtype, tokens)[1]
        actual = compiled(*map(gpu, values))
        gpu.compiled()
        assert torch.equal(actual.cpu(), function(*values))


def mlp(x, gate, up, down):
    hidden = functional.silu(ops.linear(x, gate)) * ops.linear(x, up, act_quant="int8")
    x += ops.linear(hidden, down)


def mlp_arguments(tokens, dtype):
    shapes = (256, 128), (256, 128), (128, 256)
    weights = [km.quantize(torch.randn(shape) / 8, "int4", group=32) for shape in shapes]
    return torch.randn(tokens, 128).to(dtype), *weights


def test_an_mlp_is_three_calls_and_is_reported_so():
    x, *weights = mlp_arguments(20, F32)
    selection = selected(mlp, x, *weights)
    assert steps(selection) == ["fused_linear"] * 3
    groups = [choice.call.partition(" + ")[2] for choice in selection.choices]
    assert groups == ["torch(silu)", "torch(mul)", "torch(add_)"]
    expected = x.clone()
    km.jit(mlp)(x, *weights), mlp(expected, *weights)
    assert_close(x, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_an_mlp_on_a_gpu(gpu):
    compiled = km.jit(mlp, dynamic={"x": {0: "tokens"}})
    for tokens in (3, 700):
        x, *weights = map(gpu, mlp_arguments(tokens, BF16))
        compiled(actual := x.clone(), *weights)
        gpu.compiled()
        mlp(x, *weights)
        assert (actual - x).float().norm() < 1e-3 * x.float().norm()


@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "sigmoid", "sqrt"])
def test_functions_are_within_a_few_ulps(name):
    def function(x, weight, values):
        return getattr(torch, name)(values.where(x @ weight.T == 0, 0))

    values = torch.cat([floats(), torch.linspace(-4.5, 4.5, 20000), torch.linspace(-105, 90, 9000)])
    values = functional.pad(values, (0, -len(values) % 16)).view(-1, 16)
    given = torch.zeros(len(values), 16), torch.zeros(16, 16), values
    assert steps(selected(function, *given)) == ["fused_linear"]
    exact = getattr(torch, name)(values.double())
    assert_within_ulps({name: km.jit(function)(*given)}, {name: exact})


def test_numbers_and_broadcast_tensors_are_operands():
    def function(x, weight, scale, gain, position):
        y = functional.gelu(functional.linear(x, weight) * scale) * gain + position
        return y.masked_fill(y < -1, -math.inf), y.new_ones(3) * scale

    values = torch.randn(2, 3, K), torch.randn(N, K), 0.25, torch.tensor(3.0), torch.randn(3, N)
    assert_close(km.jit(function)(*values), function(*values), rtol=1e-4, atol=1e-4)
    assert any(
        "+ torch(mul, gelu, add, lt, masked_fill)" in used.call for used in km.kernels_used()
    )


def in_place(y):
    return y.relu_()


def both(y):
    return y.relu(), y


@pytest.mark.parametrize(
    ("after", "expected", "reason"),
    [
        (in_place, ["fused_linear"], None),
        (lambda y: (y * 2).softmax(1), ["fused_linear", "region"], "cannot take softmax"),
        (lambda y: y.sin(), ["linear", "region"], "cannot take sin, which computes in f64"),
        (lambda y: y.half(), ["linear", "region"], "has one result in f32"),
        (lambda y: (y + 1, y + 2), ["linear", "region"], "has one result"),
        (both, ["linear", "region"], "needed again"),
        (lambda y: y[:, :8] * 2, ["linear", "region"], "sliced or reshaped"),
    ],
)
def test_what_cannot_move_stays_and_says_why(after, expected, reason):
    def function(x, weight):
        return after(x @ weight.T)

    values = integers(5, K, dtype=F32), integers(N, K, dtype=F32)
    selection = selected(function, *values)
    assert steps(selection) == expected
    given = dict(selection.choices[-1].passed_over).get("linear's epilogue")
    assert reason in given if reason else given is None
    assert_close(km.jit(function)(*values), function(*values))


def test_a_result_is_not_written_over_what_the_product_still_reads():
    def function(x, weight):
        x += x @ weight.T

    x, weight = integers(70, K, dtype=F32), integers(K, K, dtype=F32)
    assert steps(selected(function, x, weight)) == ["fused_linear", "copy"]
    expected = x + x @ weight.T
    km.jit(function)(x, weight)
    assert torch.equal(x, expected)
