"""Layers that carry a state along a sequence: convolution, Mamba's scan and the delta rule.

Each row of a batch is a sequence, unless `query_start` cuts a single row into several. Sequence s
has its state in `states[slots[s]]`. It starts from that, or from zeros if `has_state[s]` is false,
and leaves its last state there. A slot of -1 gives zeros; an empty sequence changes nothing.

To roll drafts back, `slots[s]` is a row. The state after token t goes to its column t, or to its
last, and the sequence starts from column `accepted[s] - 1`.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError, UnsupportedError

_MOST_WIDTH, _MOST_STATE = 8, 256
DYNAMIC = ("batch", "tokens", "seqs", "all_slots")
QueryStart = Annotated[Tensor | None, "index[seqs+1]"]
Slots = Annotated[Tensor | None, "index[seqs, drafts?]"]
HasState = Annotated[Tensor | None, "bool[seqs]"]
Accepted = Annotated[Tensor | None, "index[seqs]"]


def _tokens(
    shape: tuple[int, ...],
    states: Tensor | None,
    query_start: Tensor | None,
    slots: Tensor | None,
    has_state: Tensor | None,
    accepted: Tensor | None,
) -> Iterator[tuple[int, int, Tensor]]:
    """The row and the position of each token but padding, and an f32 state to update in place.

    `shape` is the batch, the tokens and a state's shape.
    """
    batch, tokens, *state_shape = shape
    spans = [(row, 0, tokens) for row in range(batch)]
    if query_start is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(query_start.tolist())]
    for s, (row, first, end) in enumerate(spans):
        own = [s] if slots is None else slots[s].reshape(-1).tolist()
        targets = (own + own[-1:] * (end - first))[: end - first]
        if not targets or targets[-1] < 0:
            continue
        state = torch.zeros(state_shape)
        if states is not None and (has_state is None or has_state[s]):
            source = own[0 if accepted is None else accepted[s] - 1]
            state[:] = states[source] if source >= 0 else 0
        for t, target in enumerate(targets, first):
            yield row, t, state
            if states is not None and target >= 0:
                states[target] = state


def _sequence_rules(call: Inference) -> None:
    args, sizes = call.args, call.sizes
    if args["query_start"] is not None:
        call.equal(1, sizes["batch"], "query_start: expected a batch of {} to cut up, got {}")
    elif "seqs" in sizes:
        call.equal(sizes["batch"], sizes["seqs"], "expected slots and has_state of size {}, got {}")
    for name in ("slots", "has_state"):
        if args["states"] is None and args[name] is not None:
            raise ArgumentError(f"{name}: expected None without states")
    if args.get("accepted") is not None and "drafts" not in sizes:
        raise ArgumentError("accepted: expected None without a row of slots for each sequence")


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


@op(results={"out": "T[batch, tokens, dim]"}, dynamic=DYNAMIC, rules=_conv_rules)
def causal_conv1d(
    x: Annotated[Tensor, "T[batch, tokens, dim]"],
    weight: Annotated[Tensor, "float[dim, history+1]"],
    bias: Annotated[Tensor | None, "float[dim]"] = None,
    states: Annotated[Tensor | None, "float[all_slots, dim, history]", "written", "pinned"] = None,
    *,
    activation: str | None = None,
    query_start: QueryStart = None,
    slots: Slots = None,
    has_state: HasState = None,
    accepted: Accepted = None,
) -> Tensor:
    """Convolves each channel with its own weights, of which the last meets the present token.

    A state is the inputs before the sequence, oldest first. `activation` is None or "silu".
    """
    out, shape = torch.zeros_like(x), (*x.shape, weight.shape[1] - 1)
    for row, t, state in _tokens(shape, states, query_start, slots, has_state, accepted):
        window = torch.cat([state, x[row, t, :, None]], 1)
        y = (window * weight).sum(1) + (0 if bias is None else bias)
        out[row, t], state[:] = functional.silu(y) if activation else y, window[:, 1:]
    return out


def scan_rules(call: Inference) -> None:
    _sequence_rules(call)
    _at_most(call, "A", "state_size", _MOST_STATE)
    _multiple(call, "u", "dim", of="groups")


@op(results={"out": "T[batch, dim, tokens]"}, dynamic=DYNAMIC, rules=scan_rules)
def selective_scan(
    u: Annotated[Tensor, "T[batch, dim, tokens]"],
    delta: Annotated[Tensor, "T[batch, dim, tokens]"],
    A: Annotated[Tensor, "float[dim, state_size]"],
    B: Annotated[Tensor, "T[batch, groups, state_size, tokens]"],
    C: Annotated[Tensor, "T[batch, groups, state_size, tokens]"],
    states: Annotated[
        Tensor | None, "float[all_slots, dim, state_size]", "written", "pinned"
    ] = None,
    *,
    D: Annotated[Tensor | None, "float[dim]"] = None,
    z: Annotated[Tensor | None, "T[batch, dim, tokens]"] = None,
    delta_bias: Annotated[Tensor | None, "float[dim]"] = None,
    softplus: bool = False,
    query_start: QueryStart = None,
    slots: Slots = None,
    has_state: HasState = None,
    accepted: Accepted = None,
) -> Tensor:
    """Mamba's scan: h = exp(d A) h + d B u, which gives (C h + D u) silu(z).

    d is delta + delta_bias, or its `softplus`. Equal runs of channels share a group of B and C.
    """
    out, (batch, dim, length) = torch.zeros_like(u), u.shape
    steps = delta.float() + (0 if delta_bias is None else delta_bias[:, None])
    steps = functional.softplus(steps) if softplus else steps
    group = torch.arange(dim) // (dim // B.shape[1])
    shape = batch, length, *A.shape
    for row, t, h in _tokens(shape, states, query_start, slots, has_state, accepted):
        d, x = steps[row, :, t, None], u[row, :, t].float()
        h[:] = (d * A).exp() * h + d * B[row, group, :, t] * x[:, None]
        y = (h * C[row, group, :, t]).sum(1) + (0 if D is None else D * x)
        out[row, :, t] = y if z is None else y * functional.silu(z[row, :, t].float())
    return out


def _delta_rules(call: Inference) -> None:
    _sequence_rules(call)
    _at_most(call, "k", "key_size", _MOST_STATE)
    _multiple(call, "v", "heads", of="key_heads")
    if (states := call.args["states"]) is not None:
        axes = ["key_size", "value_size"][:: -1 if call.args["transposed_states"] else 1]
        if list(states.shape[2:]) != (due := [call.sizes[axis] for axis in axes]):
            raise ArgumentError(f"states: expected last axes {due}, as in {axes}, got {states}")


@op(results={"out": "T[batch, tokens, heads, value_size]"}, dynamic=DYNAMIC, rules=_delta_rules)
def gated_delta_rule(
    q: Annotated[Tensor, "T[batch, tokens, key_heads, key_size]"],
    k: Annotated[Tensor, "T[batch, tokens, key_heads, key_size]"],
    v: Annotated[Tensor, "T[batch, tokens, heads, value_size]"],
    g: Annotated[Tensor, "float[batch, tokens, heads, key_size?]"],
    beta: Annotated[Tensor, "float[batch, tokens, heads]"],
    states: Annotated[
        Tensor | None, "float[all_slots, heads, state_rows, state_columns]", "written", "pinned"
    ] = None,
    *,
    scale: Annotated[
        float | None, Scalar("f32", default=lambda sizes: sizes["key_size"] ** -0.5)
    ] = None,
    normalize: bool = False,
    eps: float = 1e-6,
    query_start: QueryStart = None,
    slots: Slots = None,
    has_state: HasState = None,
    accepted: Accepted = None,
    erase: bool = True,
    D: Annotated[Tensor | None, "float[heads]"] = None,
    transposed_states: bool = False,
) -> Tensor:
    """Linear attention: S = exp(g) S, then S += k (beta (v - k S)), which gives scale q S + D v.

    g is a number for each head, or for each row of its state. `normalize` divides q and k by the
    root of their sum of squares plus `eps`. Without `erase`, k S is left out, as in Mamba-2.
    A state is [key_size, value_size], or with `transposed_states` the other way round.
    """
    out, (heads, size) = torch.zeros_like(v), v.shape[2:]
    q, k = (t.float().repeat_interleave(heads // t.shape[2], 2) for t in (q, k))
    if normalize:
        q, k = (t * (t.square().sum(-1, keepdim=True) + eps).rsqrt() for t in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    if states is not None and transposed_states:
        states = states.mT
    shape = *k.shape, size
    for row, t, state in _tokens(shape, states, query_start, slots, has_state, accepted):
        key, value = k[row, t, :, :, None], v[row, t].float()
        state *= g[row, t].float().exp().reshape(heads, -1, 1)
        miss = value - (key * state).sum(1) if erase else value
        state += key * (beta[row, t, :, None] * miss)[:, None]
        y = (q[row, t, :, :, None] * state).sum(1)
        out[row, t] = y if D is None else y + D[:, None] * value
    return out
