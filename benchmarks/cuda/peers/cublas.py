"""cuBLAS, as torch calls it."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.cuda.problems import Contenders, Linear, Problem
from benchmarks.cuda.timing import Run

VERSION = f"torch {torch.__version__}"


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="bf16"):
            return {"cuBLAS": partial(_linear, problem)}
    return {}


def _linear(p: Linear, copy: int) -> Run:
    return partial(functional.linear, p.x, p.copy_of("cuBLAS", copy, lambda: p.weight.codes))
