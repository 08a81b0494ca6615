"""`km.jit`: functions, modules and closures as one artifact."""

import collections
import copy

import numpy as np
import pytest
import torch
from functions import FUNCTIONS, mlp_block
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._conformance import reference

TOKENS = {"x": {0: "tokens"}}
pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


def twice(make):
    """Two equal sets of arguments, with the same strides."""
    with torch.random.fork_rng():
        first = make()
    return first, make()


@pytest.mark.parametrize("example", FUNCTIONS, ids=lambda example: example.function.__name__)
def test_matches_torch_and_a_new_token_count_never_recompiles(example, monkeypatch):
    compiled = km.jit(example.function, dynamic=example.dynamic)
    for tokens in (5, 1, 2, 23):
        ours, torchs = twice(lambda tokens=tokens: example.arguments(tokens))
        assert_close((compiled(*ours), ours), (example.function(*torchs), torchs))
        monkeypatch.setenv("KERNMILL_JIT", "0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops_and_torch_mix(dtype):
    compiled = km.jit(mlp_block, dynamic=TOKENS)
    norm, down = torch.randn(64).to(dtype), (torch.randn(64, 48) / 7).to(dtype)
    gate_up = km.quantize(torch.randn(96, 64) / 8, "int4", group=32)
    for tokens in (3, 0, 40):
        args = torch.randn(tokens, 64).to(dtype), norm, gate_up, down
        x, gain, first, second = map(reference.exact, args)
        hidden = reference.silu_and_mul(reference.rms_norm(x, gain, 1e-5) @ first.T)
        assert reference.error(compiled(*args), x + hidden @ second.T) < reference.TOLERANCE[dtype]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 32)
        self.register_buffer("shift", torch.randn(8))
        self.down = km.quantize(torch.randn(8, 32), "int8")

    def forward(self, x, *, gain=1.0):
        return ops.linear(self.project(x).relu(), self.down) * gain + self.shift

    def expected(self, x, gain):
        return (self.project(x).relu() @ self.down.dequantize().T * gain + self.shift).detach()


def test_a_modules_parameters_are_read_at_every_call(monkeypatch):
    block, x = Block(), torch.randn(3, 16)
    compiled = km.jit(block, dynamic=TOKENS)
    assert_close(compiled(x, gain=2.0), block.expected(x, 2.0))
    assert type(block.project.weight) is nn.Parameter

    monkeypatch.setenv("KERNMILL_JIT", "0")
    block.project.weight = nn.Parameter(torch.randn(32, 16) / 4)
    block.shift.add_(1)
    block.down = km.quantize(torch.randn(8, 32), "int8")
    assert_close(compiled(x, gain=0.5), block.expected(x, 0.5))
    other = Block()
    assert_close(km.jit(other, dynamic=TOKENS)(x, gain=3.0), other.expected(x, 3.0))


def test_it_decorates_a_method():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4))

        @km.jit(dynamic=TOKENS)
        def forward(self, x):
            return x * self.gain

    x = torch.randn(3, 4)
    for module in (Scaled(), Scaled()):
        assert_close(module(x), x * module.gain.detach())


def test_a_closures_tensors_and_weights_are_captured_by_reference(monkeypatch):
    def layer(weight, bias):
        return km.jit(lambda x: ops.linear(x, weight) + bias, dynamic=TOKENS)

    x = torch.randn(2, 64)
    for _ in range(2):
        weight, bias = km.quantize(torch.randn(24, 64) / 8, "int4", group=32), torch.randn(24)
        compiled = layer(weight, bias)
        assert_close(compiled(x), x @ weight.dequantize().T + bias)
        bias.add_(5)
        assert_close(compiled(x), x @ weight.dequantize().T + bias)
        monkeypatch.setenv("KERNMILL_JIT", "0")  # The values are not part of the artifact.


def test_an_edited_helper_or_constant_is_never_served_stale():
    x = torch.randn(4)
    for helper, factor in ((torch.sin, 2), (torch.cos, 2), (torch.cos, 3)):

        def edited(x, helper=helper, factor=factor):
            return helper(x) * torch.tensor([1.0, 2.0, factor, 4.0])

        assert_close(km.jit(edited)(x), edited(x))


def test_views_that_change_nothing_share_an_artifact(monkeypatch):
    """So a cache serves torch releases that record different ones."""
    x, whole = torch.randn(3, 4), lambda y: torch.ops.aten.slice(y, 0, 0, 2**63 - 1)
    assert_close(km.jit(lambda x: (x * 2)[:, :2] + 1)(x), x[:, :2] * 2 + 1)
    monkeypatch.setenv("KERNMILL_JIT", "0")
    assert_close(km.jit(lambda x: whole(x * 2)[:, :2] + 1)(x), x[:, :2] * 2 + 1)


def test_floats_are_run_time_values_and_other_arguments_are_constants(monkeypatch):
    @km.jit
    def shifted_norm(x, gain, eps, shift):
        return ops.rms_norm(x, gain, eps=eps) + shift

    x, gain = torch.randn(2, 8), torch.randn(8)
    for eps, shift in ((0.5, 1), (2.0, 1), (0.25, 1)):
        expected = reference.rms_norm(*map(reference.exact, (x, gain)), eps) + shift
        assert reference.error(shifted_norm(x, gain, eps, shift), expected) < 1e-5
        monkeypatch.setenv("KERNMILL_JIT", "0")
    with pytest.raises(km.CompileError, match="KERNMILL_JIT=0"):
        shifted_norm(x, gain, 0.5, 7)


def test_containers_keywords_and_numpy():
    Pair = collections.namedtuple("Pair", "a b")

    def nested(result, *more, pair, **named):
        return [result[0] + more[0], None], {"sum": pair.a * pair.b + named["table"]["c"]}

    a, b, c = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    (first, nothing), second = km.jit(nested)([a], b, pair=Pair(b, 0.5), table={"c": c})
    assert isinstance(first, np.ndarray) and nothing is None
    assert_close((first, second), (a + b, {"sum": b * 0.5 + c}))


@pytest.mark.parametrize(
    ("width", "mode"),
    [
        (8, torch.inference_mode),
        (24, lambda: torch.device("meta")),
    ],
    ids=["inference_mode", "default-device"],
)
def test_a_first_call_may_come_inside_any_of_torchs_modes(width, mode):
    def project(x, weight):
        return x @ weight.T + torch.ones(4)

    x, weight = torch.randn(3, width), torch.randn(4, width)
    with mode():
        results = km.jit(project, dynamic=TOKENS)(x, weight), ops.linear(x, weight)
    assert_close(results, (project(x, weight), x @ weight.T))


def test_a_compiled_function_may_call_another():
    inner = km.jit(lambda x: x + 1)
    x = torch.randn(4)
    assert_close(km.jit(lambda x: inner(x) * inner(x * 2))(x), (x + 1) * (x * 2 + 1))


def test_a_cache_is_updated_where_it_lies():
    def store(cache, kv, slots):
        ops.write_kv(kv[:, :2], kv[:, 2:], cache[0], cache[1], slots)

    cache, kv = torch.zeros(2, 3, 4, 2, 8), torch.randn(2, 4, 8)
    expected = copy.deepcopy(cache)
    expected[:, 2, 1] = kv[0].view(2, 2, 8)
    assert km.jit(store)(cache, kv, torch.tensor([9, -1])) is None
    assert torch.equal(cache, expected)


def test_plain_ops_read_a_cache_in_place():
    def store_and_sum(k, k_cache, v_cache, slots):
        ops.write_kv(k, k, k_cache, v_cache, slots)
        return k_cache.sum()

    caches = torch.zeros(2, 3, 4, 2, 8)
    assert km.jit(store_and_sum)(torch.ones(1, 2, 8), *caches, torch.tensor([0])) == 16


def test_indices_are_checked_and_negative_ones_wrap():
    def move(table, source, destination):
        rows = table[source]
        table[destination] = rows + 10
        return rows, table[:, [0, -1]]

    compiled, indices = km.jit(move), (torch.tensor([-1, 0]), torch.tensor([-3, 1]))
    table, twin = twice(lambda: torch.randn(3, 4))
    assert_close((compiled(table, *indices), table), (move(twin, *indices), twin))
    for source, destination in ((3, 0), (-4, 0), (0, 3), (0, 2**40)):
        with pytest.raises(km.ArgumentError, match="index: expected a position"):
            compiled(table, torch.tensor([source, 0]), torch.tensor([destination, 0]))


def test_a_negative_index_is_an_error_where_it_is_one_in_torch():
    with pytest.raises(km.ArgumentError, match="index: expected a position"):
        km.jit(lambda ids, table: functional.embedding(ids, table))(
            torch.tensor([-1]), torch.eye(3)
        )


def test_a_copy_is_updated_and_not_its_source():
    def update(x, index):
        y, z = x.clone(), x * 1
        y[index] = x[:1]
        z[:, 0] = 7
        return y, z, x.index_add(0, index + 3, x[:1])

    x, twin = twice(lambda: torch.randn(3, 4))
    index = torch.tensor([-1])
    assert_close((km.jit(update)(x, index), x), (update(twin, index), twin))


@pytest.mark.parametrize(
    ("function", "fewest"),
    [
        (lambda x: x[-1] + 1, 1),
        (lambda x: x[1] + 1, 2),
        (lambda x: x[:2].mul_(2), 2),
        (lambda x: x + 1 if x.shape[0] == 1 else x + 2, 2),
    ],
    ids=["last", "second", "slice", "branch"],
)
def test_a_size_too_small_for_a_slice_or_a_branch_is_refused(function, fewest):
    compiled = km.jit(function, dynamic=TOKENS)
    ours, torchs = twice(lambda: torch.randn(fewest, 4))
    assert_close(compiled(ours), function(torchs))
    buffer = torch.ones(4, 4)
    with pytest.raises(km.ArgumentError, match=f"tokens of at least {fewest}, .*got {fewest - 1}"):
        compiled(buffer[1:fewest])
    assert buffer.eq(1).all()


def test_attention_that_no_microkernel_serves_is_reported():
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)

    compiled, x = km.jit(attend, dynamic={"x": {2: "tokens", 3: "size"}}), torch.randn(1, 2, 5, 8)
    with pytest.warns(km.SlowPathWarning, match=r"attention\) runs on generated code"):
        assert_close(compiled(x), attend(x))
    assert_close(compiled(x[:, :, :1]), attend(x[:, :, :1]))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, km.SpecError, "needs the value of a tensor"),
        (lambda x: x[x > 0], km.UnsupportedError, "depends on data"),
        (lambda x: x * x[0].item(), km.UnsupportedError, "cannot read a tensor's value"),
        (lambda x: x.double(), km.UnsupportedError, "dtype float64"),
        (lambda x: x.lgamma() + 1, km.UnsupportedError, "lgamma.*not among the ops"),
        (lambda x: x[: int(x.equal(x))], km.UnsupportedError, "aten.equal"),
        (lambda x: (x + 1).as_strided((9,), (1,)), km.UnsupportedError, "as_strided may reach"),
        (lambda x: x + torch.rand_like(x), km.UnsupportedError, "random"),
        (lambda x: x.undefined(), km.SpecError, "AttributeError.*undefined"),
        (lambda x: "text", km.SpecError, "may return tensors.*not str"),
        (lambda x: ops.rms_norm(x, x[:2]), km.ArgumentError, "weight: expected size 4"),
        (lambda x, y: x, km.ArgumentError, "missing a required argument: 'y'"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, kind, message):
    with pytest.raises(kind, match=message):
        km.jit(function)(torch.randn(4))


def test_mistakes_in_dynamic_and_in_arguments_are_named():
    def add(x, y):
        return x + y

    x = torch.randn(3, 4)
    with pytest.raises(km.SpecError, match="unknown argument 'xx'; did you mean 'x'"):
        km.jit(add, dynamic={"xx": {0: "tokens"}})
    for dynamic in (["x"], {"x": 0}, {"x": {0: 5}}):
        with pytest.raises(km.SpecError, match=r"dynamic: .*expected"):
            km.jit(add, dynamic=dynamic)
    with pytest.raises(km.ArgumentError, match=r"x: expected an axis 2.*got shape \[3, 4\]"):
        km.jit(add, dynamic={"x": {2: "tokens"}})(x, x)
    with pytest.raises(km.ArgumentError, match=r"y: expected one of .*got float64"):
        km.jit(add)(x, x.double())
    with pytest.raises(km.ArgumentError, match=r"y: expected f32\[n, 4\] with n = 3, got f32\[2"):
        km.jit(add, dynamic={"x": {0: "n"}, "y": {0: "n"}})(x, x[:2])
