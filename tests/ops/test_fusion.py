"""Elementwise code after a linear runs in its epilogue, and gives torch's result."""

import math
import random

import backends
import pytest
import torch
from ops.aten.test_numbers import assert_within_ulps, floats
from selection import EMULATED, EVERYWHERE, run_on, selected, steps
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._conformance import cell, groups
from kernmill.compiler.backend.entry import instantiate, sites_of
from kernmill.compiler.passes.place import place
from kernmill.runtime.artifact.manifest import SMS
from kernmill.runtime.expr import evaluate
from kernmill.targets.host import resolve
from kernmill.templates.symbolic import to_expr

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
    function, calls = drawn(draw, dtype, 5)[0], [drawn(draw, dtype, n)[1] for n in (5, 1, 70)]
    assert steps(selected(function, *calls[0], target=target)) == ["fused_linear"]
    for values, actual in zip(calls, run_on(target, function, calls), strict=True):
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


ACTIVATIONS = {
    "halves": lambda y, scale: y[:, :48].relu() * y[:, 48:],
    "swapped": lambda y, scale: torch.mul(
        *(half.clamp(min=n) for n, half in enumerate(y.chunk(2, 1)[::-1]))
    ),
    "interleaved": lambda y, scale: y[:, 1::2] * (y[:, ::2].relu() + 1),
    "op": lambda y, scale: ops.gated_activation(y, "relu", gate="second") * 2,
    "op, interleaved": lambda y, scale: ops.gated_activation(y, "relu", gate="even", threshold=3.0),
    "to int8": lambda y, scale: (y * 0.375).round().clamp(-200, 200).to(torch.int8),
    "to f32": lambda y, scale: y.float() / 3,
    "op to int8": lambda y, scale: ops.quantize_rows(y, "int8", scale=scale)[0],
    "op to fp8": lambda y, scale: ops.quantize_rows(y, "fp8", scale=scale)[0],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gating_and_quantizing_join_the_linear(name):
    def function(x, weight, bias, scale):
        return ACTIVATIONS[name](ops.linear(x, weight, bias), scale)

    for weight in integers(96, K, dtype=BF16), km.quantize(torch.randn(96, K), "int4", group=32):
        values = integers(5, K, dtype=BF16), weight, integers(96, dtype=BF16), torch.ones(1)
        for target in ("host", "cuda-sm80", "hip-gfx942"):
            assert steps(selected(function, *values, target=target)) == ["fused_linear"]


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
@pytest.mark.parametrize("third", range(3))
def test_they_give_the_same_bits_as_apart(run, third):
    names = [*ACTIVATIONS][third::3]

    def function(x, weight, bias, scale):
        return [ACTIVATIONS[name](ops.linear(x, weight, bias), scale) for name in names]

    fixed = integers(96, K, dtype=BF16), integers(96, dtype=BF16), torch.tensor([0.5])
    calls = [(integers(tokens, K, dtype=BF16), *fixed) for tokens in (5, 1, 70)]
    for values, results in zip(calls, run(function, calls), strict=True):
        for actual, expected in zip(results, function(*values), strict=True):
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def layer(x, positions, slots, cache, gain, qkv, gate_up, angles):
    """A Llama's, less its attention and two of its projections."""
    q, k, v = ops.linear(ops.rms_norm(x, gain), qkv).unflatten(1, (-1, 16)).split([2, 1, 1], 1)
    ops.rotary_embedding(positions, q, k, angles, q_weight=gain[:16], k_weight=gain[16:32])
    ops.write_kv(k, v, *cache, slots)
    return ops.silu_and_mul(ops.linear(ops.rms_norm(q.flatten(1)), gate_up))


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
def test_norms_and_the_cache_write_join_their_neighbours(run):
    gate_up = km.quantize(torch.randn(64, 32) / 6, "int4", group=32)
    fixed = torch.randn(K).half(), (torch.randn(K, K) / 8).half(), gate_up, torch.randn(40, 16)

    def arguments(tokens):
        indices = torch.arange(tokens) - int(tokens > 1), torch.randperm(tokens)
        return torch.randn(tokens, K).half(), *indices, torch.zeros(2, 3, 8, 1, 16).half(), *fixed

    calls = [arguments(tokens) for tokens in (5, 1, 20)]
    on_gpu = ["fused_linear", "fused_rotary_embedding", "fused_linear"]
    assert steps(selected(layer, *calls[0], target="cuda-sm90")) == on_gpu
    for (x, positions, slots, cache, *_), actual in zip(calls, run(layer, calls), strict=True):
        expected = layer(x, positions, slots, written := torch.zeros_like(cache), *fixed)
        assert_close((actual, cache), (expected, written), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("target", ["cuda-sm90", "hip-gfx942"])
def test_a_layer_of_the_example_is_six_launches_for_one_token(target):
    import llama
    import transformers

    def launches(layers):
        sizes = {
            "hidden_size": 256,
            "intermediate_size": 512,
            "num_attention_heads": 4,
            "vocab_size": 64,
        }
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers)
        model = llama.Model(transformers.LlamaForCausalLM(config).bfloat16(), "cpu")

        def step(ids, caches, table):
            return model.forward(
                [*caches], ids, ids, ids, table[None].expand(ids.shape[0], -1), ids, None
            )

        values = (
            torch.zeros(2, dtype=torch.int64),
            torch.zeros(layers, 2, 4, 16, 4, 64).bfloat16(),
            torch.arange(4),
        )
        graph, chip = selected(step, *values, target=target).graph, resolve(target)
        sites = sites_of(instantiate(graph, place(graph), chip))
        sizes = {"tokens": 1, SMS: chip.processors}
        return sum(evaluate(to_expr(site.words[0].value), sizes) > 0 for site in sites)

    assert launches(3) - launches(1) == 2 * 6


@pytest.mark.parametrize("target", ["host", *EMULATED])
@pytest.mark.parametrize("name", groups.BY_NAME)
def test_conformance_proves_the_groups(name, target):
    proven = cell.prove(cell.Cell(resolve(target).name, groups.BY_NAME[name].op, name))
    assert proven.status == ("ran" if target == "host" else "emulated"), proven.reason


def test_a_group_gets_the_kernel_that_its_spec_asks_for():
    values = integers(5, K, dtype=F16), integers(K, K, dtype=F16)
    function = lambda x, weight: (ops.linear(x, weight) / 3).floor().abs().log()  # noqa: E731
    selection = selected(function, *values, kernel="plain")
    assert steps(selection) == ["fused_linear"] and selection.choices[0].kernel == "plain"
    with pytest.warns(km.SlowPathWarning):
        assert_close(*run_on("host", function, [values], kernel="plain"), function(*values))


def test_ops_that_stay_apart_say_why():
    def function(x, weight, residual):
        y = ops.linear(ops.rms_norm(x, residual=residual), weight)
        return ops.silu_and_mul(y), y, ops.quantize_rows(ops.linear(x, weight), "fp8")

    values = integers(5, K, dtype=F16), integers(K, K, dtype=F16), integers(5, K, dtype=F16)
    choices = selected(function, *values, target="cuda-sm90").choices
    reasons = [dict(choice.passed_over).get("linear's kernel") for choice in choices]
    for reason, words in zip(
        filter(None, reasons), ("residual", "needed again", "given scale"), strict=True
    ):
        assert words in reason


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
        (lambda y: (y * 2).softmax(1), ["fused_linear", "loops"], "cannot take softmax"),
        (lambda y: y.sin(), ["linear", "loops"], "cannot take sin, which computes in f64"),
        (lambda y: y.half(), ["fused_linear"], None),
        (lambda y: (y + 1, y + 2), ["linear", "loops"], "has one result"),
        (both, ["linear", "loops"], "needed again"),
        (lambda y: y[:, :8] * 2, ["linear", "loops"], "sliced or reshaped"),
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
