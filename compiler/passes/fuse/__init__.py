"""Joins steps that follow one another into one call, or notes why they stay apart.

A fused call's op is "fused_" and its main op's. Its `before` and `after` name the others.
"""

from dataclasses import replace

from kernmill.compiler.graph import Graph
from kernmill.compiler.passes.forward import forwarded
from kernmill.compiler.passes.fuse import epilogue, pairs


def fuse(graph: Graph, refusal: pairs.Refusal) -> Graph:
    graph = replace(graph, steps=pairs.joined(graph, pairs.AFTER_LINEAR, refusal))
    graph = forwarded(replace(graph, steps=epilogue.fused(graph, refusal)))
    return replace(graph, steps=pairs.joined(graph, pairs.OTHERS, refusal))
