"""Gathers, and the ops on logits."""

import torch

from kernmill._conformance.cases.common import F16, F32, Calls, case, randn
from kernmill._conformance.measure import IDENTICAL


def _select_columns(dtype: torch.dtype, columns: int) -> Calls:
    order = torch.randperm(columns).int() - 1
    for rows in (3, 0):
        yield {"x": randn(dtype, rows, columns), "order": order}


def _penalize(dtype: torch.dtype, vocabulary: int) -> Calls:
    for seqs in (3, 0):
        in_prompt, in_output = (torch.rand(seqs, vocabulary) < 0.1 for _ in range(2))
        args = {"logits": randn(dtype, seqs, vocabulary), "penalties": torch.rand(seqs) + 1}
        yield args | {"in_prompt": in_prompt, "in_output": in_output}


def _top_k_indices(dtype: torch.dtype, k: int) -> Calls:
    """Rounded logits have many ties, and crowded ones differ only in their last bits."""
    for listed in ([1500, 1400, 1300, k + 9, 4], []):
        logits = randn(dtype, len(listed), 1500)
        logits[1:2], logits[2:3] = (logits[1:2] * 2).round(), logits[2:3] / 2**18 - 1
        args = {"logits": logits, "indices": torch.zeros(len(listed), k, dtype=torch.int32)}
        ends = torch.tensor(listed, dtype=torch.int32)
        yield args | {"ends": ends, "starts": torch.full_like(ends, 9)}


def _select_rows(dtype: torch.dtype, width: int) -> Calls:
    for rows, order in ((3, [2, -1, 0, 2]), (0, [-1]), (2, [])):
        x = torch.randint(256, (rows, width), dtype=torch.uint8)
        yield {"x": x, "order": torch.tensor(order, dtype=torch.int32)}


CASES = [
    case(_select_rows, F32, 300, strided=True, bound=IDENTICAL),
    case(_select_columns, F16, 203, strided=True, bound=IDENTICAL),
    case(_penalize, F32, 4203, strided=True),
    case(_top_k_indices, F32, 100, strided=True, portable=True),
]
