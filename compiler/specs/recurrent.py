"""Layers that carry a state along a sequence: convolution, Mamba's scan and the delta rule.

Each row of a batch is a sequence, unless `query_start` cuts a single row into several. Sequence s
has its state in `states[slots[s]]`. It starts from that, or from zeros if `has_state[s]` is false,
and leaves its last state there. A slot of -1 gives zeros; an empty sequence changes nothing.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError, UnsupportedError

_MOST_WIDTH, _MOST_STATE = 8, 256
SEQUENCES = {"query_start": "index[seqs+1]", "slots": "index[seqs]", "has_state": "bool[seqs]"}
DYNAMIC = ("batch", "tokens", "seqs", "all_slots")


class _Sequence(NamedTuple):
    row: int
    tokens: slice
    state: Tensor  # In f32, to be updated in place.


def _sequences(
    shape: tuple[int, ...],
    states: Tensor | None,
    query_start: Tensor | None,
    slots: Tensor | None,
    has_state: Tensor | None,
) -> Iterator[_Sequence]:
    """Those that have tokens and a slot. `shape` is the batch, the tokens and a state's shape."""
    batch, tokens, *state_shape = shape
    spans = [(row, 0, tokens) for row in range(batch)]
    if query_start is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(query_start.tolist())]
    for s, (row, first, end) in enumerate(spans):
        if first < end and (slot := s if slots is None else int(slots[s])) >= 0:
            state = torch.zeros(state_shape)
            if states is not None and (has_state is None or has_state[s]):
                state.copy_(states[slot])
            yield _Sequence(row, slice(first, end), state)
            if states is not None:
                states[slot] = state


def _sequence_rules(call: Inference) -> None:
    args, sizes = call.args, call.sizes
    if args["query_start"] is not None:
        call.equal(1, sizes["batch"], "query_start: expected a batch of {} to cut up, got {}")
    elif "seqs" in sizes:
        call.equal(sizes["batch"], sizes["seqs"], "expected slots and has_state of size {}, got {}")
    for name in ("slots", "has_state"):
        if args["states"] is None and args[name] is not None:
            raise ArgumentError(f"{name}: expected None without states")


def _at_most(call: Inference, name: str, size: str, most: int) -> None:
    if call.sizes[size] > most:
        raise UnsupportedError(f"{name}: expected {size} of at most {most}, got {call.sizes[size]}")


def _multiple(call: Inference, name: str, size: str, of: str) -> None:
    if (found := call.sizes[size]) % (unit := call.sizes[of]):
        raise ArgumentError(f"{name}: expected {size} that is a multiple of {unit}, got {found}")


def _conv_rules(call: Inference) -> None:
    _sequence_rules(call)
    _at_most(call, "weight", "history", _MOST_WIDTH - 1)
    if call.sizes["history"] < 1:
        raise ArgumentError("weight: expected a width of at least 2, got 1")
    if (name := call.args["activation"]) not in (None, "silu"):
        raise ArgumentError(f"activation: expected None or 'silu', got {name!r}")


@op(
    types={
        "x": "T[batch, tokens, dim]",
        "weight": "float[dim, history+1]",
        "bias": "float[dim]",
        "states": "float[all_slots, dim, history]",
        **SEQUENCES,
    },
    results={"out": "T[batch, tokens, dim]"},
    dynamic=DYNAMIC,
    writes=("states",),
    pinned=("states",),
    rules=_conv_rules,
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    states: Tensor | None = None,
    *,
    activation: str | None = None,
    query_start: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
) -> Tensor:
    """Convolves each channel with its own weights, of which the last meets the present token.

    A state is the inputs before the sequence, oldest first. `activation` is None or "silu".
    """
    out, (dim, width) = torch.zeros_like(x), weight.shape
    shape = *x.shape[:2], dim, width - 1
    for row, tokens, state in _sequences(shape, states, query_start, slots, has_state):
        inputs = torch.cat([state, x[row, tokens].T], 1)
        y = (inputs.unfold(1, width, 1) * weight[:, None]).sum(-1).T + (0 if bias is None else bias)
        out[row, tokens], state[:] = functional.silu(y) if activation else y, inputs[:, 1 - width :]
    return out


def scan_rules(call: Inference) -> None:
    _sequence_rules(call)
    _at_most(call, "A", "state_size", _MOST_STATE)
    _multiple(call, "u", "dim", of="groups")


SCAN = {
    "u": "T[batch, dim, tokens]",
    "delta": "T[batch, dim, tokens]",
    "A": "float[dim, state_size]",
    "B": "T[batch, groups, state_size, tokens]",
    "C": "T[batch, groups, state_size, tokens]",
    "states": "float[all_slots, dim, state_size]",
    "D": "float[dim]",
    "z": "T[batch, dim, tokens]",
    "delta_bias": "float[dim]",
    **SEQUENCES,
}


@op(
    types=SCAN,
    results={"out": "T[batch, dim, tokens]"},
    dynamic=DYNAMIC,
    writes=("states",),
    pinned=("states",),
    rules=scan_rules,
)
def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor | None = None,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    softplus: bool = False,
    query_start: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
) -> Tensor:
    """Mamba's scan: h = exp(d A) h + d B u, which gives (C h + D u) silu(z).

    d is delta + delta_bias, or its `softplus`. Equal runs of channels share a group of B and C.
    """
    out, (batch, dim, length) = torch.zeros_like(u), u.shape
    steps = delta.float() + (0 if delta_bias is None else delta_bias[:, None])
    steps = functional.softplus(steps) if softplus else steps
    group = torch.arange(dim) // (dim // B.shape[1])
    for row, span, h in _sequences(
        (batch, length, *A.shape), states, query_start, slots, has_state
    ):
        for t in range(span.start, span.stop):
            d, x = steps[row, :, t, None], u[row, :, t].float()
            h[:] = (d * A).exp() * h + d * B[row, group, :, t] * x[:, None]
            y = (h * C[row, group, :, t]).sum(1) + (0 if D is None else D * x)
            out[row, :, t] = y if z is None else y * functional.silu(z[row, :, t].float())
    return out


def _delta_rules(call: Inference) -> None:
    _sequence_rules(call)
    _at_most(call, "k", "key_size", _MOST_STATE)
    _multiple(call, "v", "heads", of="key_heads")


@op(
    types={
        "q": "T[batch, tokens, key_heads, key_size]",
        "k": "T[batch, tokens, key_heads, key_size]",
        "v": "T[batch, tokens, heads, value_size]",
        "g": "float[batch, tokens, heads]",
        "beta": "float[batch, tokens, heads]",
        "states": "f32[all_slots, heads, key_size, value_size]",
        **SEQUENCES,
    },
    results={"out": "T[batch, tokens, heads, value_size]"},
    dynamic=DYNAMIC,
    scalars={
        "scale": Scalar("f32", default=lambda sizes: sizes["key_size"] ** -0.5),
        "eps": Scalar("f32"),
    },
    writes=("states",),
    pinned=("states",),
    rules=_delta_rules,
)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    query_start: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
) -> Tensor:
    """Linear attention: S = exp(g) S, then S += k (beta (v - k S)), which gives scale q S.

    `normalize` divides q and k by the root of their sum of squares plus `eps`.
    """
    out, (heads, size) = torch.zeros_like(v), v.shape[2:]
    q, k = (t.float().repeat_interleave(heads // t.shape[2], 2) for t in (q, k))
    if normalize:
        q, k = (t * (t.square().sum(-1, keepdim=True) + eps).rsqrt() for t in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    for row, span, state in _sequences((*k.shape, size), states, query_start, slots, has_state):
        for t in range(span.start, span.stop):
            key = k[row, t, :, :, None]
            state *= g[row, t, :, None, None].float().exp()
            state += key * (beta[row, t, :, None] * (v[row, t] - (key * state).sum(1)))[:, None]
            out[row, t] = (q[row, t, :, :, None] * state).sum(1)
    return out
