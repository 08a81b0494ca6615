"""The work that is raced: its data, its f32 reference, and kernmill's call."""

from benchmarks.cuda.problems.attention import Attention
from benchmarks.cuda.problems.delta_rule import DeltaRule
from benchmarks.cuda.problems.linear import Linear
from benchmarks.cuda.problems.moe import Experts, Moe
from benchmarks.cuda.problems.problem import Contenders, Problem

__all__ = ["Attention", "Contenders", "DeltaRule", "Experts", "Linear", "Moe", "Problem"]
