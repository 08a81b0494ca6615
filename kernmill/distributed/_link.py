"""What the kernels know of a group: `Link` in templates/comm/exchange.h.j2."""

from collections.abc import Sequence

import torch
from torch import Tensor

TIMEOUT = 300.0
UNWATCHED = -1


def make(rank: int, peers: Sequence[tuple[int, int]], timeout: float, device: object) -> Tensor:
    """Each peer is the address of a rank's region, and its pidfd."""
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.tensor([(rank, int(timeout * 1e9)), *peers], device=str(device))
