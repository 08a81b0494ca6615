"""`kernmill bench`: each entry's time over its sizes, and its share of this machine's roofline."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kernmill._jit import compiled
from kernmill._tune import inputs, roofline, timing
from kernmill._tune.inputs import Point
from kernmill.compiler.backend.signature import dynamic_sizes
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.spec_file import Source, Spec
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.graph import Graph
from kernmill.errors import ArgumentError, _unknown
from kernmill.runtime import threads
from kernmill.runtime.call import memo, status
from kernmill.runtime.program import Program
from kernmill.targets import Target

_MEMORY_SHARE = 0.25  # Of the device's, for a call's arguments and their copies.


def bench(
    spec: Source, target: Target, tokens: Sequence[int], context: int, sizes: Mapping[str, int]
) -> dict[str, Any]:
    """`sizes` gives dynamic sizes by their names. The others follow `tokens` and `context`."""
    device, graphs = timing.device_for(target), graphs_of(spec, target)
    known = dict.fromkeys(name for graph in graphs for name in dynamic_sizes(graph))
    if unknown := [name for name in sizes if name not in known]:
        raise ArgumentError(f"--size: {_unknown('size', unknown[0], known)}")
    entries = {}
    for graph in graphs:
        points = [inputs.point_of(graph, count, context, sizes) for count in tokens]
        distinct = {tuple(point.sizes.values()): point for point in points}.values()
        program = Program(compiled.artifact_of(graph, target), device)
        call = memo.memoized(partial(program.check, graph.name))
        entries[graph.name] = [_measure(call, graph, point, device) for point in distinct]
    machine = (
        {"threads": threads.get_num_threads()}
        if device == "cpu"
        else {"gpu": torch.cuda.get_device_name(device)}
    )
    peaks = {name: roofline.peak(name, device) for name in roofline.peak_names(device)}
    return {**machine, "peaks": peaks, "entries": entries}


def graphs_of(spec: Source, target: Target) -> list[Graph]:
    source, graphs = Spec(spec), []
    for function in source.functions(target):
        with source.located(function.name):
            graphs.append(read(function, trace(function, target)))
    return graphs


def _measure(call: memo.Caller, graph: Graph, point: Point, device: str) -> dict[str, Any]:
    sizes = {"sizes": {name: point.sizes[name] for name in dynamic_sizes(graph)}}
    held, room = inputs.size_of(inputs.arguments(graph, point, "meta")), _room(device)
    if held > room:
        return sizes | {"skipped": f"its arguments would take {held / 2**30:.1f} GiB"}
    work, first = roofline.work_of(graph, point, device), inputs.arguments(graph, point, device)
    try:
        call(first)
        status.check_errors()
    except ArgumentError as why:
        return sizes | {"skipped": str(why)}
    count = min(timing.copies(work.bytes), room // max(held, 1))
    sets = [first, *(inputs.copy_of(first) for _ in range(count - 1))]
    seconds = timing.medians({"": timing.timer(call, sets, device)})[""]
    return sizes | {
        "seconds": seconds,
        "bytes": work.bytes,
        "operations": work.operations,
        "bound": "memory" if work.memory_seconds >= work.compute_seconds else "compute",
        "share": max(work.memory_seconds, work.compute_seconds) / seconds,
    }


def _room(device: str) -> int:
    if device == "cpu":
        return int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return int(_MEMORY_SHARE * torch.cuda.mem_get_info(device)[1])
