"""How both engines describe sequences."""

import torch
from torch import Tensor

from kernmill.errors import UnsupportedError


def check_padding(pad_slot_id: int) -> None:
    if pad_slot_id != -1:
        raise UnsupportedError(f"pad_slot_id: expected -1, got {pad_slot_id}")


def resuming(has_initial_state: Tensor | None, x: Tensor, query_start: Tensor | None) -> Tensor:
    """Unless they are told so, the engines' sequences start from zeros."""
    if has_initial_state is not None:
        return has_initial_state
    seqs = len(x) if query_start is None else len(query_start) - 1
    return x.new_zeros(seqs, dtype=torch.bool)
