"""Plain torch ops on dynamic sizes: torch's result from 2 up, and at 0 and 1 that or a refusal."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km

pytestmark = pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning", "ignore:.*degrees of")


def pad_to_eight(x):
    return functional.pad(x, (0, 0, 0, -x.shape[0] % 8))


# Each takes f32[n, 6], and comes with the least n that it must accept.
CASES = {
    "elementwise": (lambda x: (x.sin() * x.shape[0], x.long() // (x.long() * 0 + 2)), 0),
    "rows": (lambda x: (x.softmax(1), x.argmax(1), x.var(1), x.sort().values, x.cumsum(1)), 0),
    "columns": (lambda x: (x.sum(0), x.mean(0), x.var(0), x.amax(0), x.argmin(0), x.prod()), 1),
    "sums alone": (lambda x: (x.sum(0), x.sum(), x[:, 0] @ x[:, 1], x + 1), 1),
    "scans": (lambda x: (x.cumsum(0), x.sort(0).indices, x.median(0).values, x.flip(0)), 1),
    "remainders": (lambda x: (pad_to_eight(x), x + -x.shape[0] % 8, x + (3 - x.shape[0]) // 2), 1),
    "joins": (lambda x: (torch.cat([x, x.new_ones(3, 6)]), x.repeat(2, 2)), 1),
    "slices": (lambda x: (functional.pad(x * 2, (0, 0, 1, 0))[:-1] + 1, (x * 2)[:, 1::2] + 1), 1),
    "last": (lambda x: ((x * 2)[-1] + 1, (x * 2).roll(1, 0)), 1),
    "squares": (lambda x: ((x @ x.T).tril().flatten() * 2, (x[:, None] - x).view(-1, 3) + 1), 1),
    "heads": (lambda x: (x * 2).view(-1, 2, 3).transpose(0, 1).reshape(-1, 3).exp(), 0),
    "positions": (lambda x: torch.arange(x.shape[0]).outer(torch.arange(3.0)).cos() + x[:, :3], 0),
    "convolution": (
        lambda x: functional.conv1d(x.T[None], torch.ones(6, 1, 3), None, 1, 2, 1, 6),
        1,
    ),
    "search": (lambda x: torch.searchsorted(x[:, 0].sort().values, x[:, 1] * 1), 1),
    "squeeze": (lambda x: x.squeeze(0) * 2, 2),
    "truth": (lambda x: x * 2 if x.shape[0] - 1 else x * 3, 2),
    "at least": (lambda x: x * max(x.shape[0], 2), 2),
    "quarter": (lambda x: x * max(1, x.shape[0] // 4), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_every_size_gives_torchs_result_or_is_refused(name, monkeypatch):
    function, least = CASES[name]
    compiled = km.jit(function, dynamic={"x": {0: "n"}})
    for n in (12, 0, 1, 2, 3, 8, 67):
        x = torch.randn(n, 6)
        try:
            actual = compiled(x)
        except km.ArgumentError as why:
            assert n < least and "expected n of at least" in str(why)
        else:
            assert_close(actual, function(x), equal_nan=True)
        monkeypatch.setenv("KERNMILL_JIT", "0")


def test_two_dynamic_axes_are_joined_and_split():
    def function(x):
        y = (x * 2).flatten(0, 1).exp()
        whole = x.amax() + x.long() // (x.abs().long() + 1)
        return (
            whole,
            y,
            y.view(x.shape[1], x.shape[0], 2, 2).sum(0),
            (x + 1).transpose(0, 1).flatten() * 2,
        )

    compiled = km.jit(function, dynamic={"x": {0: "batch", 1: "tokens"}})
    for shape in ((3, 5, 4), (1, 7, 4), (6, 1, 4), (1, 1, 4)):
        x = torch.randn(shape)
        assert_close(compiled(x), function(x))


def test_the_backend_takes_a_remainder_of_a_size_as_python_does():
    compiled = torch.compile(pad_to_eight, backend="kernmill", dynamic=True)
    for n in (12, 16, 3):
        assert_close(compiled(x := torch.randn(n, 4)), pad_to_eight(x))


def test_a_size_that_divides_may_not_be_zero():
    compiled = km.jit(lambda x: x + 12 // (x.shape[0] - 3), dynamic={"x": {0: "n"}})
    assert compiled(torch.zeros(2)).tolist() == [-12, -12]
    with pytest.raises(km.ArgumentError, match="n - 3 other than 0"):
        compiled(torch.zeros(3))
    ramp = km.jit(lambda x: torch.arange(5) + 12 // x.shape[0], dynamic={"x": {0: "n"}})
    assert ramp(torch.zeros(4)).tolist() == [3, 4, 5, 6, 7]
    with pytest.raises(km.ArgumentError, match="n of at least 1"):
        ramp(torch.zeros(0))


@pytest.mark.long
def test_positions_beyond_32_bits_are_right_or_refused():
    rows, columns = torch.arange(2.0**15 + 1)[:, None], torch.arange(2.0**16)
    assert km.jit(lambda a, b: (a + b).argmax())(rows, columns) == 2**31 + 2**16 - 1
    first = km.jit(lambda a, b: (a + b).flatten().topk(1).indices, dynamic={"a": {0: "n"}})
    assert first(rows[:3], columns) == 3 * 2**16 - 1
    with pytest.raises(km.ArgumentError, match="at most 2147483647 keys in a row"):
        first(rows, columns)


def test_empty_results_and_operands():
    def function(x, nothing):
        return (
            x.repeat(0, 2),
            nothing.sum(0),
            torch.cat([nothing, x]),
            nothing.T @ nothing,
            x[:0] + 1,
        )

    args = torch.ones(2, 3), torch.ones(0, 3)
    assert_close(km.jit(function)(*args), function(*args))
