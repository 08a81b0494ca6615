"""Functions for `km.jit`. Those in FUNCTIONS use only torch, so eager torch can check them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from kernmill import ops


def mlp_block(x, norm, gate_up, down):
    hidden = ops.silu_and_mul(ops.linear(ops.rms_norm(x, norm, eps=1e-5), gate_up))
    return x + ops.linear(hidden, down)


class Example(NamedTuple):
    function: Callable
    arguments: Callable  # For a number of tokens.
    dynamic: dict


FUNCTIONS = []


def example(arguments, *dynamic):
    def register(function):
        FUNCTIONS.append(Example(function, arguments, {name: {0: "tokens"} for name in dynamic}))
        return function

    return register


def rows(tokens, width=24):
    """A slice of a wider buffer, which starts one element in."""
    return torch.randn(tokens, width + 7)[:, 1 : width + 1]


@example(lambda n: [torch.randn(n, 24), torch.randn(24), 0.25 * n], "x")
def elementwise_and_reductions(x, gain, scale):
    y = functional.layer_norm(x * scale, (24,), gain).softmax(-1)
    return {"y": y, "pair": (y.sum(0), x.max(-1).values > 1.5)}


@example(lambda n: [rows(n)], "x")
def views_of_a_strided_argument(x):
    q, k = x.view(-1, 6, 4).split([4, 2], 1)
    return (q[:, ::2] * k).transpose(1, 2), x[-1], x.T + 1, x.flatten()[3:] * 2


@example(lambda n: [rows(n), rows(n)], "x", "out")
def updates_in_place(x, out):
    y = x * 2
    before = y[:, :4] + 1
    y[:, 2:6].mul_(3)
    y += x
    out.copy_(y)
    out[:, 0] = 7
    out[:, 20:].add_(before)
    x[:, 1:3] = x[:, 5:7].clone()
    return out


@example(
    lambda n: [torch.randn(50, 8), torch.randint(50, (n, 2)), torch.randint(8, (n, 3))],
    "ids",
    "columns",
)
def gathers(table, ids, columns):
    first = functional.embedding(ids, table)
    picked = first[:, 0].gather(1, columns)
    return first, picked, table[ids[:, 0], columns[:, 0]], table.index_select(1, columns[:, 1])


@example(lambda n: [torch.randn(2, 6, 4, 8), torch.randperm(24)[:n], rows(n, 8)], "slots", "x")
def scatters_into_a_slice(cache, slots, x):
    cache[1][slots // 4, slots % 4] = x
    cache[0].flatten(0, 1).index_copy_(0, slots, x + 1)


@example(lambda n: [torch.randn(n, 24), torch.randn(10, 24), torch.randn(10)], "x")
def products(x, weight, bias):
    return functional.relu(functional.linear(x, weight, bias)) + x @ weight.T


@example(lambda n: [torch.randn(n, 4)], "x")
def sizes_as_values(x):
    count = x.shape[0]
    ramp = torch.arange(count, device=x.device)[:, None] * x + count
    return torch.cat((ramp, x, x.new_zeros(2, 4))), x.new_ones(count, 2)


@example(lambda n: [torch.randn(n, 24), torch.randn(24)], "x")
def composite_ops(x, gain):
    return functional.pad(functional.rms_norm(x, (24,), gain), (1, 2, 0, 3))


@example(lambda n: [torch.randint(256, (n, 8), dtype=torch.uint8)], "codes")
def unsigned_bytes(codes):
    return codes * 0.5, codes.sum(1), codes // 3 + codes % 7 + 200, (codes >> 4).float()
