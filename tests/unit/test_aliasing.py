"""What shares memory in torch shares it in a compiled function, and what does not, does not."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import ops

LAYOUTS = {
    "dense": lambda memory: memory[:24].view(4, 6),
    "sliced": lambda memory: memory.view(4, 8)[:, :6],
    "transposed": lambda memory: memory[:24].view(6, 4).T,
}


def backend(function):
    torch.compiler.reset()
    return torch.compile(function, backend="kernmill", fullgraph=True)


def normalize_compacted(x):
    y = x.contiguous()
    return ops.rms_norm(y, out=y)


def compacted(x):
    return x.contiguous()


def dropped(x):
    return torch.dropout(torch.nn.functional.dropout(x, 0.5, training=False), 0.0, True)


def product_of_one(x):
    return torch.cartesian_prod(x[0])


def views_of_an_argument(x):
    return x[1:, 2], x.T, x.reshape(-1)


def views_of_each_other(x):
    y = ops.rms_norm(x)
    return y[:, :4], y[1]


def observed(function, layout):
    """The results, and what a write to each changes of the others and of the argument."""
    memory = torch.arange(32.0)
    results = function(LAYOUTS[layout](memory))
    results = results if isinstance(results, tuple) else (results,)
    for result in results:
        result += 1
    return memory, results


@pytest.mark.parametrize("route", [km.jit, backend], ids=["jit", "backend"])
@pytest.mark.parametrize(
    "function",
    [
        normalize_compacted,
        compacted,
        dropped,
        product_of_one,
        views_of_an_argument,
        views_of_each_other,
    ],
)
def test_memory_is_shared_as_in_torch(route, function):
    compiled = route(function)
    for layout in LAYOUTS:
        assert_close(observed(compiled, layout), observed(function, layout))


def test_views_follow_dynamic_sizes_and_serve_numpy():
    last = km.jit(lambda x: x[-1], dynamic={"x": {0: "tokens"}})
    for x in (torch.randn(5, 8)[:, :6], torch.randn(1, 6), np.ones((3, 6), np.float32)):
        last(x)[:] = 7
        assert (x[-1] == 7).all() and (x[:-1] != 7).all()


def write_through_a_reshape(x):
    y = (x * 2).relu()
    y.reshape(-1).add_(1)
    return y


def test_a_result_may_be_reshaped_and_written_unless_its_layout_could_show():
    compiled = km.jit(write_through_a_reshape)
    assert_close(observed(compiled, "sliced"), observed(write_through_a_reshape, "sliced"))
    x = LAYOUTS["transposed"](torch.arange(32.0))
    assert_close(km.jit(lambda x: (x * 2).reshape(-1).add_(1))(x), (x * 2).reshape(-1) + 1)
    assert_close(backend(write_through_a_reshape)(x), write_through_a_reshape(x))


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (write_through_a_reshape, "transposed"),
        (lambda x: (x + 1).as_strided((2, 2), (6, 1)) + 1, "transposed"),
        (lambda x: x.reshape(-1).add_(1), "sliced"),
        (lambda x: x[1:].contiguous().add_(1), "sliced"),
        (lambda x: x.T.contiguous().add_(1), "transposed"),
        (lambda x: x.as_strided((2, 2), (6, 1)) + 1, "sliced"),
        (lambda x: x + x.stride(0), "sliced"),
    ],
)
def test_what_other_strides_would_change_is_refused(function, layout):
    compiled, memory = km.jit(function), torch.zeros(32)
    assert_close(observed(compiled, "dense"), observed(function, "dense"))
    with pytest.raises(km.ArgumentError, match="x: expected a contiguous tensor"):
        compiled(LAYOUTS[layout](memory))
    assert not memory.any()
