"""Plain torch ops as loop nests: what fuses, and that each kind of nest gives torch's result."""

import random

import pytest
import torch
from selection import EVERYWHERE, selected, steps
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill.targets.host import resolve

BF16 = torch.bfloat16


def llama_norm(x, other, gain):
    y = x.float()
    return gain * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, other, gain):
    y = x.float()
    return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + gain.float())).type_as(x)


def vllm_norm(x, residual, gain):
    y = x.float() + residual.float()
    return llama_norm(y, None, 1).to(x.dtype) * gain, y.to(x.dtype)


def qk_norm_and_rotary(x, angles, gain):
    q = llama_norm(x.unflatten(1, (2, 64)), None, gain[:64]).transpose(0, 1)
    return q * angles[:, :64] + torch.cat((-q[..., 32:], q[..., :32]), -1) * angles[:, 64:]


def updated(x, other, gain):
    x[:, 64:] += other[:, ::2].sigmoid() * gain[:64]
    return x


ONE_NEST = {
    "llama's norm": llama_norm,
    "gemma's": gemma_norm,
    "vllm's": vllm_norm,
    "torch's": lambda x, other, gain: functional.rms_norm(x + other, [128], gain, 1e-6),
    "layer norm": lambda x, other, gain: functional.layer_norm(x, [128], gain, gain),
    "softmax": lambda x, other, gain: x.masked_fill(other > 1, -torch.inf).softmax(1),
    "argmax": lambda x, other, gain: (x * other).argmax(1),
    "columns": lambda x, other, gain: (x * other).mean(0) + gain,
    "rotary": qk_norm_and_rotary,
    "transposed": lambda x, other, gain: (x.view(-1, 4, 32) + 1).mT.flatten(1) * other,
    "in place": updated,
}


def arguments(tokens):
    x, other = torch.randn(tokens, 128).to(BF16), torch.randn(tokens, 130).to(BF16)[:, 1:-1]
    return x, other, torch.randn(128).to(BF16)


@pytest.mark.parametrize("name", ONE_NEST)
def test_it_is_one_launch(name):
    assert steps(selected(ONE_NEST[name], *arguments(5))) == ["loops"]


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
def test_each_gives_torchs_result(run):
    def every(x, other, gain):
        return [function(x, other, gain) for function in ONE_NEST.values()]

    calls = [arguments(tokens) for tokens in (5, 1, 37)]
    expected = [every(x.clone(), *rest) for x, *rest in calls]
    assert_close([*run(every, calls)], expected, rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize("run", EVERYWHERE, indirect=True)
def test_other_dtypes_gathers_and_long_rows(run):
    def function(x, n):
        small = n.to(torch.int8) * 3, (n > 0) & (x[:, :3] < 0), n // 7, n.sum(0), n.to(torch.uint8)
        picked = functional.pad((x * 2).flip(1), (3, 2)), (x + 1).gather(1, n.abs())
        return *small, *picked, x.softmax(1), x.sum(), x.sin().half(), x.abs().log1p().floor()

    calls = [(torch.randn(rows, 4500), torch.randint(-999, 999, (rows, 3))) for rows in (3, 1)]
    assert_close(
        [*run(function, calls)], [function(*values) for values in calls], rtol=1e-3, atol=1e-4
    )


def test_the_last_lanes_of_a_row_keep_their_own_values():
    bases, exponents = torch.arange(50), torch.randint(1, 8, (5, 50))
    assert torch.equal(km.jit(lambda x, y: x**y)(bases, exponents), bases**exponents)


def test_long_axes_with_few_results_are_reduced_in_parts():
    def function(x):
        return x.amin(), x[:-1].view(-1, 18).sum(0)

    x = torch.randint(-99, 99, (18 * 20_000 + 1,)).float()  # Its length has no useful divisor.
    assert steps(selected(function, x)) == ["loops"] * 3
    assert_close(km.jit(function)(x), function(x), rtol=0, atol=0)


def test_an_entry_with_plain_ops_has_a_command_list_unless_iree_generates_them():
    from kernmill.compiler.pipeline import back_end  # The GPU's tests need no compiler.

    for kernel, expected in ((None, "loops"), ("generated", "region")):
        selection = selected(llama_norm, *arguments(5), kernel=kernel)
        entry = back_end([selection], resolve("host")).manifest.entries["f"]
        assert steps(selection) == [expected] and bool(entry.tape_bytes) == (kernel is None)


def test_an_update_reads_all_of_its_old_values_first():
    def function(x):
        x[1:] += x[:-1].clone()
        x.copy_(x.flip(1) * 2)
        x -= x.mean(0)

    km.jit(function)(x := torch.arange(60.0 * 70).view(60, 70))
    function(expected := torch.arange(60.0 * 70).view(60, 70))
    assert_close(x, expected)


def test_a_result_that_is_copied_onto_itself_keeps_its_values():
    def function(x):
        y = x * 2
        return y.copy_(y) + 1

    assert torch.equal(km.jit(function)(x := torch.randn(3, 20)), function(x))


def butterflies(x):
    for _ in range(10):
        even, odd = x[:, ::2], x[:, 1::2]
        x = torch.cat((even + odd, even - odd), 1)
    return x


@pytest.mark.parametrize(
    "function", [butterflies, lambda x: sum(x[:, n : n + 8] for n in range(99))]
)
def test_code_grows_no_faster_than_the_function(function):
    nests = selected(function, torch.ones(2, 1024)).graph.steps
    assert sum(len(nest["loops"].body) for nest in nests) < 2000
    assert max(len(nest.tensors()) for nest in nests) < 24


MOVES = [
    lambda x, pick: x.transpose(pick(range(x.dim())), -1),
    lambda x, pick: x.flatten(pick(range(x.dim()))),
    lambda x, pick: x.unflatten(-1, (pick([n for n in (1, 2, 3, 4) if x.shape[-1] % n == 0]), -1)),
    lambda x, pick: x[..., pick(range(min(x.shape[-1], 3))) :: pick([1, 2])],
    lambda x, pick: torch.cat([x, x.flip(-1) * 2][:: pick([1, -1])], pick(range(x.dim()))),
    lambda x, pick: torch.stack([x, -x], pick(range(x.dim() + 1))),
    lambda x, pick: x - x.amax(pick(range(x.dim())), keepdim=True),
    lambda x, pick: x + x.sum(pick(range(x.dim())), keepdim=True),
    lambda x, pick: x.roll(pick([1, 5]), pick(range(x.dim()))),
    lambda x, pick: x + torch.arange(x.shape[-1]),
]


def test_random_views_joins_and_reductions_are_exact(draw):
    def function(x):
        chance = random.Random(draw)
        for _ in range(7):
            x = chance.choice(MOVES)(x, chance.choice)
        return x + 1

    x = torch.randint(-3, 4, (3, 19, 28)).float()[:, 1:, 4:]
    assert torch.equal(km.jit(function)(x), function(x))
