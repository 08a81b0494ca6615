"""The gated delta rule in Qwen3-Next's shape. q and k come normalized, and a state is kept."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cuda.problems.problem import Contenders, Problem
from benchmarks.cuda.timing import Run
from kernmill import ops

SIZE = 128


@dataclass
class DeltaRule(Problem):
    seqs: int
    length: int
    heads: int  # Of the values. Two share a head of q and k.

    @property
    def name(self) -> str:
        return f"delta {self.seqs}x{self.length}, {self.heads} heads"

    @property
    def family(self) -> str:
        return "Gated delta rule"

    @property
    def tokens(self) -> int:
        return self.seqs * self.length

    @property
    def rotated(self) -> int:
        return self.heads * SIZE * (4 * self.tokens + 4 * self.seqs * SIZE)

    @property
    def bytes(self) -> int:
        return self.rotated + self.heads * SIZE * (2 * self.tokens + 4 * self.seqs * SIZE)

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.heads * SIZE**2

    @cached_property
    def starts(self) -> Tensor:
        return self.ints(range(0, self.tokens + 1, self.length))

    @cached_property
    def first_states(self) -> Tensor:
        return self.randn(self.seqs, self.heads, SIZE, SIZE).float() / 10

    def inputs(self, copy: int) -> list[Tensor]:
        """q, k, v, g and beta, each with a first axis of tokens."""

        def make() -> list[Tensor]:
            q, k = (self.randn(self.tokens, self.heads // 2, SIZE) for _ in "qk")
            q, k = (functional.normalize(t, dim=-1) for t in (q, k))
            g, beta = self.randn(2, self.tokens, self.heads).float()
            v = self.randn(self.tokens, self.heads, SIZE)
            return [q, k, v, functional.logsigmoid(g + 3), beta.sigmoid()]

        return self.copy_of("inputs", copy, make)

    def reference(self) -> Tensor:
        """A token at a time."""
        q, k, v, g, beta = (t.float().unflatten(0, (self.seqs, -1)) for t in self.inputs(0))
        q, k = (t.repeat_interleave(2, 2) for t in (q * SIZE**-0.5, k))
        rows = [t[..., None, :] for t in (q, k, v)] + [t[..., None, None] for t in (g.exp(), beta)]
        state, out = self.first_states.clone(), []
        for query, key, value, decay, rate in zip(*(t.unbind(1) for t in rows), strict=True):
            state *= decay
            state.addcmul_(key.mT, rate * (value - key @ state))
            out.append(query @ state)
        return torch.stack(out, 1)

    def ours(self) -> Contenders:
        return {"kernmill": self._call}

    def _call(self, copy: int) -> Run:
        q, k, v, g, beta = (t[None] for t in self.inputs(copy))
        states = self.first_states.clone()
        return partial(ops.gated_delta_rule, q, k, v, g, beta, states, query_start=self.starts)
