"""Rotary embedding of heads that lie as the engines have them."""

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import view
from kernmill.errors import ArgumentError


def _heads(name: str, tensor: Tensor, positions: Tensor, head_size: int) -> Tensor:
    columns = tensor.shape[positions.dim() :].numel()
    if head_size < 1 or tensor.shape[: positions.dim()] != positions.shape:
        raise ArgumentError(
            f"{name}: expected heads of {head_size} for positions {list(positions.shape)},"
            f" got shape {list(tensor.shape)}"
        )
    return view(name, tensor, *positions.shape, columns // head_size, head_size)


def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    neox: bool,
    stepwise: bool = False,
) -> None:
    """In place. `query` and `key` have the axes of `positions`, and then their heads."""
    q = _heads("query", query, positions, head_size)
    k = None if key is None else _heads("key", key, positions, head_size)
    batches = [(positions, q, k)]
    if positions.dim() == 2:
        if all(t is None or t.stride(0) == t.shape[1] * t.stride(1) for t in batches[0]):
            batches = [(positions.flatten(), q.flatten(0, 1), k if k is None else k.flatten(0, 1))]
        else:
            batches = [(positions[b], q[b], k if k is None else k[b]) for b in range(len(q))]
    for batch in batches:
        ops.rotary_embedding(*batch, cache, neox=neox, stepwise=stepwise)
