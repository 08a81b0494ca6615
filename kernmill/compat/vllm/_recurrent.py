"""Mamba's scan."""

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out
from kernmill.compat._recurrent import check_padding, resuming


def selective_scan_fwd(
    u: Tensor,
    delta: Out,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Out | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    query_start_loc: Tensor | None,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    ssm_states: Out,
    pad_slot_id: int,
    block_size: int = 1024,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
) -> None:
    """pad_slot_id must be -1. With prefix caching, the last column's slot marks padding."""
    check_padding(pad_slot_id)
    if query_start_loc is not None:
        u, delta, B, C, z = u[None], delta[None], B[None], C[None], None if z is None else z[None]
    has_initial_state = resuming(has_initial_state, u, query_start_loc)
    caching = block_idx_first_scheduled_token is not None
    ops._scan_in_place(
        *(u, delta, A, B, C, ssm_states),
        D=D,
        z=z,
        delta_bias=delta_bias,
        softplus=delta_softplus,
        query_start=query_start_loc,
        slots=None if caching else cache_indices,
        has_state=has_initial_state,
        slot_table=cache_indices if caching else None,
        initial_column=initial_state_idx,
        first_column=block_idx_first_scheduled_token,
        last_column=block_idx_last_scheduled_token,
        block_size=block_size if caching else None,
    )
