"""No result has a gradient, and asking for one raises. A forward pass always works."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill.compat import vllm

ONES = torch.ones(8)


def norm(x):
    return ops.rms_norm(x, ONES)


def into_a_buffer(x):
    buffer = torch.zeros(2, 16)
    for half in buffer.split(8, 1):
        ops.rms_norm(x, ONES, out=half)
    return buffer[:, 8:]


def in_place(x):
    y = x * 1
    return ops.rms_norm(y, ONES, out=y)


def by_an_adapter(x):
    vllm.register()
    torch.ops._C.rms_norm(out := torch.zeros(2, 8), x, ONES, 1e-6)
    return out


def as_bytes(x):
    vllm.shuffle_rows(torch.rms_norm(x, (8,)), torch.arange(2).int(), out := torch.zeros(2, 8))
    return out


def directly(x):
    vllm.rms_norm(out := torch.zeros(2, 8), x, ONES, 1e-6)
    return out


def registered(x):
    return torch.ops.kernmill.rms_norm(x, ONES)


def registered_out(x):
    torch.ops.kernmill.rms_norm(x, ONES, out=(out := torch.zeros(2, 8)))
    return out


ROUTES = {
    "op": norm,
    "out": into_a_buffer,
    "in place": in_place,
    "torch.ops": registered,
    "torch.ops out": registered_out,
    "adapter": by_an_adapter,
    "bytes": as_bytes,
    "aot bytes": torch.compile(as_bytes, backend="aot_eager", fullgraph=True),
    "backend adapter": torch.compile(directly, backend="kernmill", fullgraph=True),
    "jit": km.jit(norm),
    "backend": torch.compile(norm, backend="kernmill"),
    "aot": torch.compile(registered, backend="aot_eager"),
    "aot out": torch.compile(registered_out, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_forward_works_and_backward_raises(route):
    x = torch.randn(2, 8, requires_grad=True)
    y = ROUTES[route](x)
    assert_close(y, torch.rms_norm(x, (8,)), rtol=1e-4, atol=1e-4)
    with pytest.raises(km.UnsupportedError, match="has no gradient"):
        torch.autograd.grad((x + y).sum(), x)
    with torch.no_grad():
        constant = ROUTES[route](x)
    assert torch.equal(torch.autograd.grad((x * constant).sum(), x)[0], constant)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_function_that_disables_grad_itself_gives_constants(mode):
    x, function = torch.randn(2, 8, requires_grad=True), mode()(norm)
    for compiled in km.jit(function), torch.compile(lambda x: function(x), backend="kernmill"):
        assert not compiled(x).requires_grad
    assert km.jit(lambda x: norm(function(x) + x))(x).requires_grad


def test_a_loaded_library_and_a_modules_parameters(tmp_path):
    (spec := tmp_path / "spec.toml").write_text(
        '[kernels.norm]\nop = "rms_norm"\nx = "f32[tokens, 8]"\n'
    )
    km.compile(spec, out=tmp_path / "lib")
    x, linear = torch.randn(2, 8), torch.nn.Linear(8, 8)
    for y in km.load(tmp_path / "lib").norm(linear(x)), km.jit(linear)(x):
        with pytest.raises(km.UnsupportedError, match="has no gradient"):
            y.sum().backward()


def test_pieces_of_a_split_may_be_written_and_their_siblings_used():
    x = torch.randn(2, 24, requires_grad=True)
    q, k, v = (x * 1).split(8, 1)
    earlier = q.view(2, 2, 4)
    for piece in (q, k, q):
        ops.rms_norm(piece, ONES, out=piece)
    assert_close(v + 0, x[:, 16:])
    for result in (q + k, earlier):
        with pytest.raises(km.UnsupportedError, match="has no gradient"):
            result.sum().backward()


def test_a_leaf_may_be_written():
    x = torch.randn(2, 8, requires_grad=True)
    expected = norm(x)
    assert_close(ops.rms_norm(x, ONES, out=x), expected)
    with pytest.raises(km.UnsupportedError, match="has no gradient"):
        x.sum().backward()


def test_torch_notices_that_a_tensor_it_saved_was_overwritten():
    gain, saved = torch.ones(8, requires_grad=True), torch.randn(2, 8)
    loss = (gain * saved).sum()
    with torch.no_grad():
        ops.rms_norm(saved, ONES, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("route", ["op", "torch.ops", "bytes", "jit", "backend"])
def test_forward_mode_and_transforms_raise(route):
    x, function = torch.randn(2, 8), ROUTES[route]
    expected = function(x)
    with torch.no_grad(), forward_ad.dual_level():
        assert torch.equal(function(x), expected)
        with pytest.raises(km.UnsupportedError, match="has no gradient"):
            function(forward_ad.make_dual(x, x))
    with pytest.raises(km.Error):
        torch.func.jvp(function, (x,), (x,))
    with pytest.raises(km.Error):
        torch.func.grad(lambda x: (x + function(x)).sum())(x)
