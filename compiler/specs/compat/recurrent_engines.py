"""What engines need around the recurrent ops."""

import itertools
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.recurrent import DYNAMIC, causal_conv1d, scan_rules, selective_scan
from kernmill.compiler.specs.spec import Inference, Positive, Scalar, op
from kernmill.errors import ArgumentError

_COLUMNS = ("initial_column", "first_column", "last_column")


@op(results=causal_conv1d.results, dynamic=DYNAMIC, rules=causal_conv1d.rules)
def _conv_transposed_states(
    x: Annotated[Tensor, "T[batch, tokens, dim]"],
    weight: Annotated[Tensor, "float[dim, history+1]"],
    bias: Annotated[Tensor | None, "float[dim]"],
    states: Annotated[Tensor, "float[all_slots, history, dim]", "written", "pinned"],
    *,
    activation: str | None = None,
    query_start: Annotated[Tensor | None, "index[seqs+1]"] = None,
    slots: Annotated[Tensor | None, "index[seqs, drafts?]"] = None,
    has_state: Annotated[Tensor | None, "bool[seqs]"] = None,
    accepted: Annotated[Tensor | None, "index[seqs]"] = None,
) -> Tensor:
    """`causal_conv1d`, for states in which each earlier input's channels lie together."""
    states = states.mT
    return causal_conv1d.definition(**locals())


def _scan_rules(call: Inference) -> None:
    scan_rules(call)
    if len({call.args[name] is None for name in ("slot_table", *_COLUMNS)}) > 1:
        raise ArgumentError(f"expected slot_table, {', '.join(_COLUMNS)} together, or none")


@op(dynamic=(*DYNAMIC, "columns"), rules=_scan_rules)
def _scan_in_place(
    u: Annotated[Tensor, "T[batch, dim, tokens]"],
    delta: Annotated[Tensor, "T[batch, dim, tokens]", "written"],
    A: Annotated[Tensor, "float[dim, state_size]"],
    B: Annotated[Tensor, "T[batch, groups, state_size, tokens]"],
    C: Annotated[Tensor, "T[batch, groups, state_size, tokens]"],
    states: Annotated[Tensor, "float[all_slots, dim, state_size]", "written", "pinned"],
    z: Annotated[Tensor | None, "T[batch, dim, tokens]", "written"] = None,
    *,
    D: Annotated[Tensor | None, "float[dim]"] = None,
    delta_bias: Annotated[Tensor | None, "float[dim]"] = None,
    softplus: bool = False,
    query_start: Annotated[Tensor | None, "index[seqs+1]"] = None,
    slots: Annotated[Tensor | None, "index[seqs]"] = None,
    has_state: Annotated[Tensor | None, "bool[seqs]"] = None,
    slot_table: Annotated[Tensor | None, "index[seqs, columns]"] = None,
    initial_column: Annotated[Tensor | None, "index[seqs]"] = None,
    first_column: Annotated[Tensor | None, "index[seqs]"] = None,
    last_column: Annotated[Tensor | None, "index[seqs]"] = None,
    block_size: Annotated[int | None, Scalar("i32", positive=True)] = None,
) -> None:
    """`selective_scan` into delta, and with the gate into z. A slot of -1 leaves both as they are.

    With `slot_table`, a sequence starts from the slot in its initial column and ends in that of its
    last. After each earlier block, it leaves a state in the columns from its first on. A column of
    -1 has slot -1.
    """
    spans = [(row, 0, u.shape[2]) for row in range(len(u))]
    if query_start is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(query_start.tolist())]
    for s, (row, first, end) in enumerate(spans):
        source = s if slots is None else int(slots[s])
        starts, targets = [first], [source]
        if slot_table is not None:
            assert initial_column is not None and first_column is not None
            assert last_column is not None and block_size
            starts, table = [*range(first, end, block_size)], [*slot_table[s].tolist(), -1]
            targets = [table[first_column[s] + block] for block in range(len(starts) - 1)]
            targets.append(table[last_column[s]])
            source = table[initial_column[s]]
        if first == end or targets[-1] < 0:
            continue
        resumes = source >= 0 and (has_state is None or has_state[s])
        h = states[source, None].float().clone() if resumes else torch.zeros(1, *A.shape)
        for span, target in zip(map(slice, starts, [*starts[1:], end]), targets, strict=True):
            x, d, b, c = (t[row, None, ..., span].float() for t in (u, delta, B, C))
            options = {"D": D, "delta_bias": delta_bias, "softplus": softplus}
            delta[row, :, span] = y = selective_scan.definition(x, d, A, b, c, h, **options)[0]
            if z is not None:
                z[row, :, span] = y * functional.silu(z[row, :, span].float())
            if target >= 0:
                states[target] = h[0]


@op(dynamic=("tokens",))
def _delta_gates(
    a: Annotated[Tensor, "T[tokens, heads]"],
    b: Annotated[Tensor, "T[tokens, heads]"],
    A_log: Annotated[Tensor, "float[heads]"],
    dt_bias: Annotated[Tensor, "float[heads]"],
    g: Annotated[Tensor, "f32[tokens, heads]", "written"],
    beta: Annotated[Tensor, "float[tokens, heads]", "written"],
    *,
    sharpness: Positive = 1.0,
    threshold: float = 20.0,
) -> None:
    """The delta rule's g = -exp(A_log) softplus(a + dt_bias) and beta = sigmoid(b)."""
    g[:] = -A_log.float().exp() * functional.softplus(a.float() + dt_bias, sharpness, threshold)
    beta[:] = b.float().sigmoid()


def _split_rules(call: Inference) -> None:
    sizes, key_size, per_key = call.sizes, call.args["key_size"], call.sizes["per_key"]
    values = sizes["width"] - 2 * key_size
    if key_size < 1 or values < 1 or values % (2 * per_key):
        raise ArgumentError(f"qkvz: expected q, k and {per_key} heads each of v and z a key head")
    sizes["heads"], sizes["value_size"] = sizes["key_heads"] * per_key, values // (2 * per_key)
    sizes["joined"] = sizes["key_heads"] * (2 * key_size + values // 2)


@op(
    results={
        "qkv": "T[tokens, joined]",
        "z": "T[tokens, heads, value_size]",
        "b": "T[tokens, heads]",
        "a": "T[tokens, heads]",
    },
    dynamic=("tokens",),
    rules=_split_rules,
)
def _split_projections(
    qkvz: Annotated[Tensor, "T[tokens, key_heads, width]"],
    ba: Annotated[Tensor, "T[tokens, key_heads, 2*per_key]"],
    key_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Regroups Qwen3-Next's projections, which come by key head, into all q, all k and so on."""
    values = qkvz.shape[2] // 2 - key_size
    parts = *qkvz.split([key_size, key_size, values, values], 2), *ba.chunk(2, 2)
    q, k, v, z, b, a = (part.flatten(1) for part in parts)
    return torch.cat([q, k, v], 1), z.unflatten(1, (b.shape[1], -1)), b, a
