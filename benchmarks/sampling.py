"""Sampling from Qwen's vocabulary, for both devices' benchmarks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.recurrent import Work
from kernmill import ops

VOCABULARY = 151_936
FILTERS = {"plain": {}, "top-p": {"top_p": 0.9}, "top-k-p": {"top_k": 50, "top_p": 0.9}}


class Sampling:
    """Contenders have their own random numbers, so a result is judged by `are_kept`."""

    def __init__(self, seqs: int, filters: dict[str, float], is_flat: bool, device: str) -> None:
        self.logits = torch.randn(seqs, VOCABULARY, device=device)
        if not is_flat:  # As a model's, whose probabilities fall with a power of their rank.
            self.logits = -1.5 * torch.rand_like(self.logits).clamp(min=1e-7).log()
        self.filters = {name: torch.full((seqs,), v, device=device) for name, v in filters.items()}
        seeds = torch.arange(seqs, device=device)
        ours = partial(ops.sample, seeds=seeds, offsets=seeds, **self.filters)
        self.work = Work((self.logits,), ours, {"sort": self._by_sorting}, 4 * seqs)

    def _filtered(self, logits: Tensor, slack: float = 0) -> Tensor:
        if not self.filters:
            return logits
        ranked, order = logits.sort(descending=True)
        if "top_k" in self.filters:
            last = ranked.gather(1, self.filters["top_k"][:, None] - 1)
            ranked = ranked.masked_fill(ranked < last, -torch.inf)
        before = (probabilities := ranked.softmax(1)).cumsum(1) - probabilities
        ranked = ranked.masked_fill(before >= self.filters["top_p"][:, None] + slack, -torch.inf)
        return ranked.scatter(1, order, ranked)

    def _by_sorting(self, logits: Tensor) -> Tensor:
        probabilities = self._filtered(logits).softmax(1)
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(1)

    def reference(self) -> Tensor:
        return torch.ones_like(self.logits[:, 0])

    def are_kept(self, ids: Tensor) -> Tensor:
        return self._filtered(self.logits, 1e-4).gather(1, ids.long()[:, None]).isfinite()[:, 0]


SAMPLINGS: dict[str, Callable[[str], Sampling]] = {
    f"sample-{name}-{seqs}{'-flat' * is_flat}": partial(Sampling, seqs, filters, is_flat)
    for name, filters in FILTERS.items()
    for seqs in (1, 64)
    for is_flat in (False, True)
}
