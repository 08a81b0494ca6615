"""`linear` with bf16 activations, by a weight in bf16, int4 or block FP8."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from benchmarks.cuda.problems.problem import Contenders, Problem
from benchmarks.cuda.problems.weights import Matrix, nbytes
from benchmarks.cuda.timing import Run
from kernmill import ops


@dataclass
class Linear(Problem):
    format: str
    n: int
    k: int
    m: int

    @property
    def name(self) -> str:
        return f"linear {self.format} {self.n}x{self.k} M={self.m}"

    @property
    def family(self) -> str:
        return f"GEMM, {self.format}"

    @property
    def group(self) -> Hashable:
        return self.format, self.n, self.k

    @property
    def rotated(self) -> int:
        return nbytes(self.format, self.n, self.k)

    @property
    def bytes(self) -> int:
        return self.rotated + 2 * self.m * (self.n + self.k)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @cached_property
    def x(self) -> Tensor:
        return self.randn(self.m, self.k)

    @property
    def weight(self) -> Matrix:
        return self.kept("weight", partial(Matrix, self.format, (self.n, self.k), self.device))

    def reference(self) -> Tensor:
        sample = self.x.float() @ self.weight.sample.values.T
        return sample.repeat(1, self.n // self.weight.period)

    def ours(self) -> Contenders:
        return {"kernmill": self._call}

    def _call(self, copy: int) -> Run:
        weight = self.copy_of("kernmill", copy, lambda: self.weight.ours)
        act_quant = "fp8" if self.format == "fp8" else None
        return partial(ops.linear, self.x, weight, act_quant=act_quant)
