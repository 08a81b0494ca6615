"""A whole MoE layer, with the routing given."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cuda.problems.problem import Contenders, Problem
from benchmarks.cuda.problems.weights import Matrix, nbytes
from benchmarks.cuda.timing import Run
from kernmill import ops

OSS_ALPHA, OSS_LIMIT = 1.702, 7.0


class Experts(NamedTuple):
    """A model's layer, as one rank has it."""

    model: str
    total: int
    top: int
    hidden: int
    inner: int


@dataclass
class Moe(Problem):
    """In MXFP4 it is gpt-oss's layer: biases, interleaved gates and a clamped activation."""

    format: str
    experts: Experts
    tokens: int
    skew: float = 0  # The deviation of a bias on each expert's logit. That of the noise is 1.
    seed: int | None = None  # Of the routing. By default it is the count of tokens.

    @property
    def name(self) -> str:
        skew = {0.0: "", 1.0: ", skewed"}.get(self.skew, f", skewed by {self.skew}")
        return f"moe {self.format} {self.experts.model} T={self.tokens}{skew}"

    @property
    def family(self) -> str:
        return f"MoE, {self.format}"

    @property
    def group(self) -> Hashable:
        return self.format, self.experts

    @property
    def is_oss(self) -> bool:
        return self.format == "mxfp4"

    @property
    def rows(self) -> int:
        return self.tokens * self.experts.top

    @property
    def rotated(self) -> int:
        used = len(self._routing[1].unique())
        return nbytes(self.format, used, 3 * self.experts.inner, self.experts.hidden)

    @property
    def bytes(self) -> int:
        return self.rotated + 4 * self.tokens * self.experts.hidden

    @property
    def flops(self) -> int:
        return 6 * self.rows * self.experts.hidden * self.experts.inner

    @cached_property
    def x(self) -> Tensor:
        return self.randn(self.tokens, self.experts.hidden)

    @property
    def weights(self) -> list[Matrix]:
        """The gate and up projections as one, and the down projection."""
        _, count, _, hidden, inner = self.experts
        shapes = (count, 2 * inner, hidden), (count, hidden, inner)
        return self.kept("weights", lambda: [Matrix(self.format, s, self.device) for s in shapes])

    @property
    def biases(self) -> list[Tensor | None]:
        def bias(w: Matrix) -> Tensor | None:
            return w.repeated(self.randn(w.period, w.shape[1]) / 4) if self.is_oss else None

        return self.kept("biases", lambda: [bias(weight) for weight in self.weights])

    @cached_property
    def _routing(self) -> tuple[Tensor, Tensor]:
        count, top = self.experts.total, self.experts.top
        generator = torch.Generator().manual_seed(self.tokens if self.seed is None else self.seed)
        noise = torch.randn(self.tokens, count, generator=generator)
        logits = noise + self.skew * torch.randn(count, generator=generator)
        shares, ids = logits.softmax(-1).topk(top)
        ids = ids if self.tokens > 1 else torch.arange(top)[None]  # So that no copies overlap.
        return shares / shares.sum(1, keepdim=True), ids

    @cached_property
    def shares(self) -> Tensor:
        return self._routing[0].to(self.device)

    def ids(self, copy: int) -> Tensor:
        """Each copy goes to other experts, which rotates the weights."""
        shifted = (self._routing[1] + copy * self.experts.top) % self.experts.total
        return shifted.int().to(self.device)

    def reference(self) -> Tensor:
        (w13, w2), (bias13, bias2) = self.weights, self.biases
        out = torch.zeros_like(self.x, dtype=torch.float32)
        for expert in range(w13.period):
            tokens, ranks = torch.where(self.ids(0) % w13.period == expert)
            h = self.x[tokens].float() @ w13.sample.values[expert].T
            y = self._gated(h if bias13 is None else h + bias13[expert])
            y = y @ w2.sample.values[expert].T + (0 if bias2 is None else bias2[expert])
            out.index_add_(0, tokens, y * self.shares[tokens, ranks, None])
        return out

    def _gated(self, h: Tensor) -> Tensor:
        if not self.is_oss:
            gate, up = h.chunk(2, -1)
            return functional.silu(gate) * up
        gate, up = h[:, ::2].clamp(max=OSS_LIMIT), h[:, 1::2].clamp(-OSS_LIMIT, OSS_LIMIT)
        return gate * torch.sigmoid(OSS_ALPHA * gate) * (up + 1)

    def ours(self) -> Contenders:
        return {"kernmill": self._call}

    def _call(self, copy: int) -> Run:
        options: dict[str, Any] = {"act_quant": "fp8"} if self.format == "fp8" else {}
        if self.is_oss:
            options = {"activation": "swigluoai", "gate": "even"}
            options["w13_bias"], options["w2_bias"] = self.biases
        w13, w2 = (weight.ours for weight in self.weights)
        return partial(ops.fused_experts, self.x, w13, w2, self.shares, self.ids(copy), **options)
