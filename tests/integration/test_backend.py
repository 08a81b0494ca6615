"""`torch.compile(backend="kernmill")`."""

import processes
import pytest
import torch
from functions import mlp_block
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill import _backend, ops
from kernmill._jit import compiled as route

pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that go down kernmill's route, as text."""
    torch.compiler.reset()
    seen, fetch = [], route.artifact_of
    monkeypatch.setattr(route, "artifact_of", lambda g, t: seen.append(str(g)) or fetch(g, t))
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="kernmill", fullgraph=True, **options)


def test_torch_finds_the_backend_by_its_name_alone():
    program = "import torch._dynamo as dynamo; print(dynamo.lookup_backend('kernmill').__module__)"
    assert processes.python(program).split() == [_backend.__name__]


def test_one_artifact_serves_all_dynamic_sizes(graphs):
    norm, down = torch.randn(64), torch.randn(64, 48) / 7
    gate_up = km.quantize(torch.randn(96, 64) / 8, "int4", group=32).to("cpu")
    function = compiled(mlp_block, dynamic=True)
    for tokens in (3, 9, 200):
        x = torch.randn(tokens, 64)
        assert_close(function(x, norm, gate_up, down), mlp_block(x, norm, gate_up, down))
    assert len(graphs) == 1 and "f32[size0, 64]" in graphs[0]


def test_a_module_of_plain_torch_follows_its_parameters_and_its_sizes(graphs):
    model = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.GELU(), torch.nn.LayerNorm(48))
    function = compiled(model)
    for batch, tokens in ((2, 3), (4, 5), (3, 7)):
        x = torch.randn(batch, tokens, 64)
        assert_close(function(x), model(x))
        model[0].weight.data.normal_(std=0.1)
    assert len(graphs) == 2  # torch.compile takes sizes as static until they change.
    assert all("\n  linear\n" in graph for graph in graphs)


def test_conditions_on_sizes_and_numbers_are_guards(graphs):
    def function(x, weight, repeats, eps):
        if x.shape[0] > 6:
            x = (x + 1).view(-1, 2, 64).sum(1)
        y = functional.linear(ops.rms_norm(x, weight[0], eps=eps), weight)
        return y[:repeats], x.shape[0] * 2

    fast, weight = compiled(function, dynamic=True), torch.randn(48, 64)
    for tokens, repeats, eps in ((8, 2, 0.5), (12, 2, 0.5), (4, 2, 0.5), (4, 3, 2.0)):
        args = torch.randn(tokens, 64), weight, repeats, eps
        assert_close(fast(*args), function(*args), rtol=1e-5, atol=1e-4)
    assert len(graphs) == 3


def test_updates_in_place_literals_and_negative_indices_mean_what_they_do_in_torch(graphs):
    def function(table, index, rows):
        table[index] = rows * torch.tensor([1.0, 2.0, 3.0])
        return table[index - 1] + torch.tensor(0.5)

    table, args = torch.randn(3, 6).T, (torch.tensor([-1, 0]), torch.randn(2, 3))
    twin = table.clone()
    assert_close((compiled(function)(table, *args), table), (function(twin, *args), twin))
    with pytest.raises(km.ArgumentError, match="ind"):
        compiled(function)(table, torch.tensor([-6, 1]), args[1])  # It reads row -7 of 6.


def test_a_written_argument_may_not_overlap_another(graphs):
    fast, x = compiled(lambda a, b: a.add_(1) + b), torch.zeros(8, 3)
    assert fast(x[:4], x[4:]).eq(1).all()
    with pytest.raises(km.ArgumentError, match="overlaps"):
        fast(x[:4], x[2:6])  # Which is copied, for its alignment.


@pytest.mark.parametrize("backend", ["kernmill", "inductor"])
def test_ops_that_write_caches_need_no_graph_break(backend, graphs):
    def step(x, weight, k_cache, v_cache, slots, table, lengths):
        q, k, v = ops.linear(x, weight).unflatten(1, (8, 16)).split([4, 2, 2], 1)
        ops.write_kv(k, v, k_cache, v_cache, slots)
        return ops.paged_attention(q, k_cache, v_cache, table, lengths, scale=0.3, window=5)

    fast = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    weight = km.quantize(torch.randn(128, 64) / 8, "int4", group=32).to("cpu")
    for tokens in (3, 5):
        x, caches = torch.randn(tokens, 64), [torch.randn(2 * tokens, 1, 2, 16) for _ in "kv"]
        table, twins = torch.arange(2 * tokens).view(-1, 2), [cache.clone() for cache in caches]
        batch = table[:, 1].clone(), table, torch.full((tokens,), 2)
        actual, expected = fast(x, weight, *caches, *batch), step(x, weight, *twins, *batch)
        assert_close((actual, caches), (expected, twins))
    assert len(graphs) == (backend == "kernmill")


def test_a_graph_without_arguments_gives_tensors(graphs):
    assert_close(compiled(lambda: torch.arange(4) * 2)(), torch.tensor([0, 2, 4, 6]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: x.to("meta"), "one device"),
        (torch.autocast("cpu")(lambda x: x @ x), "autocast"),
    ],
)
def test_what_the_route_cannot_do_is_an_error(graphs, function, message):
    with pytest.raises(BackendCompilerFailed, match=f"UnsupportedError: .*{message}"):
        compiled(function)(torch.ones(4, 4))


def test_a_mode_is_an_error(graphs):
    with pytest.raises(BackendCompilerFailed, match=r"UnsupportedError: .*max-autotune"):
        compiled(lambda x: x + 1, mode="max-autotune")(torch.ones(4))


def test_meta_tensors_precompile_a_graph(graphs, tmp_path, monkeypatch):
    def function(x, norm):
        return ops.rms_norm(x, norm) + 1

    x, norm = torch.randn(3, 40), torch.randn(40)
    expected = function(x, norm)
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    with km.precompile("host"):
        assert compiled(function)(x.to("meta"), norm.to("meta")).shape == x.shape
    assert len([*tmp_path.rglob("*.vmfb")]) == 1
    monkeypatch.setenv("KERNMILL_JIT", "0")
    assert_close(compiled(function)(x, norm), expected)


@pytest.mark.gpu
def test_on_cuda(gpu, graphs):
    def function(x, norm, weight):
        return ops.silu_and_mul(functional.linear(ops.rms_norm(x, norm), weight))

    norm, weight = (gpu(torch.randn(s).bfloat16()) for s in ((64,), (96, 64)))
    fast = torch.compile(function, backend=_backend.compile_graph, fullgraph=True, dynamic=True)
    for tokens in (3, 40):
        x = gpu(torch.randn(tokens, 64).bfloat16())
        expected = ops.silu_and_mul(ops.linear(ops.rms_norm(x, norm), weight))
        actual = fast(x, norm, weight)
        gpu.compiled()
        assert torch.equal(actual, expected)
    assert len(graphs) == 1
