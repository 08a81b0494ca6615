"""The least time that a function could take here: its work, over the machine's measured peaks."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from kernmill._tune import ceilings, timing
from kernmill._tune.ceilings import BANDWIDTH, BF16_DOT, FP32_FMA, INT4_DOT, INT8_DOT
from kernmill._tune.inputs import Point
from kernmill.compiler.graph import Graph, Region
from kernmill.runtime import threads
from kernmill.runtime.dtypes import DTYPES
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Storage, View

_TENSOR_CORES = "bf16_mma"
_NARROW_MMA = {"int8": 2, "fp8": 2, "mxfp8": 2, "nvfp4": 4, "mxfp4": 4}  # Times the bf16 rate.
_GEMM_WEIGHTS = {"linear": ["weight"], "batched_linear": ["weight"], "grouped_linear": ["weight"]}
_GEMM_WEIGHTS |= {"fused_experts": ["w13", "w2"], "add_lora": ["down", "up"]}


class Work(NamedTuple):
    bytes: int  # Of arguments and results. Temporaries need not pass through memory.
    operations: int  # Multiplications and additions of GEMMs and attention.
    memory_seconds: float
    compute_seconds: float


def work_of(graph: Graph, point: Point, device: str) -> Work:
    moved = _bytes(graph, point)
    counted = [(c, _operations(c, point)) for c in graph.steps if isinstance(c, Call)]
    rates = [(count, _rate(call, device)) for call, count in counted if count]
    compute = sum(count / rate for count, rate in rates if rate)
    return Work(moved, sum(n for n, _ in rates), moved / peak(BANDWIDTH, device), compute)


@cache
def peak(name: str, device: str) -> float:
    """Bytes or operations a second, at best. 0: it is not known on this processor."""
    if device == "cpu":
        return ceilings.measure(name, threads.get_num_threads())
    if name == BANDWIDTH:
        data = torch.ones(1 << 28, device=device)
        amount, run = data.nbytes, data.sum
    else:
        dtype = torch.bfloat16 if name == _TENSOR_CORES else torch.float32
        square = torch.randn(4096, 4096, dtype=dtype, device=device)
        amount, run = 2 * len(square) ** 3, partial(torch.mm, square, square.T)
    run()
    return amount / timing.medians({name: timing.timer(lambda _: run(), [()], device)})[name]


def peak_names(device: str) -> list[str]:
    others = (BF16_DOT, INT8_DOT, INT4_DOT) if device == "cpu" else (_TENSOR_CORES,)
    return [BANDWIDTH, FP32_FMA, *others]


def _rate(call: Call, device: str) -> float:
    """That of the instructions which multiply the call's types."""
    dtype, mode = (call["x"] or call["q"]).dtype, call["act_quant"]
    if device != "cpu":
        name = FP32_FMA if dtype == "f32" and not mode else _TENSOR_CORES
        return peak(name, device) * _NARROW_MMA.get(mode, 1)
    if mode == "int8":
        bits = call[_GEMM_WEIGHTS[call.op][0]].type.bits
        return peak(INT4_DOT if bits <= 4 else INT8_DOT, device)
    return peak(BF16_DOT if dtype == "bf16" else FP32_FMA, device)


def _operations(call: Call, point: Point) -> int:
    if call.op == "paged_attention":
        (_, heads, head_size), value_size = point.shape(call["q"]), call["out"].shape[-1]
        return int(2 * heads * (head_size + value_size) * _visible_keys(call, point).sum())
    if call.op not in _GEMM_WEIGHTS:
        return 0
    ids = call["topk_ids"] or call["ids"]
    rows = point.value(ids.size if ids else call["x"].rows)
    return sum(2 * rows * math.prod(call[name].shape[-2:]) for name in _GEMM_WEIGHTS[call.op])


def _visible_keys(call: Call, point: Point) -> Any:
    """For each query."""
    tokens, length = point.shape(call["q"])[0], point.length(call)
    keys = np.full(tokens, length)
    if call["query_start"] and call["causal"]:
        query = np.arange(tokens)
        keys -= np.minimum((query // length + 1) * length, tokens) - 1 - query
    return keys if call["window"] is None else np.minimum(keys, point.value(call["window"]))


def _bytes(graph: Graph, point: Point) -> int:
    """Each element that is read counts once, and so does each that is written."""
    read, written = Counter[Storage](), Counter[Storage]()
    results = {view.storage for view in graph.returned}
    for step in graph.steps:
        for view, share, is_read, is_written in _accesses(step, point):
            storage = view.storage
            elements = min(point.value(view.size) * share, point.value(View.whole(storage).size))
            size = round(elements * DTYPES[view.dtype].size)
            if is_read and storage.name:
                read[storage] = max(read[storage], size)
            if is_written and (storage.name or storage in results):
                written[storage] = max(written[storage], size)
    return read.total() + written.total()


def _accesses(step: Call | Region, point: Point) -> Iterator[tuple[View, float, bool, bool]]:
    """Each view, the share of it that is used, and whether that is read, and written."""
    if isinstance(step, Region):
        yield from ((view, 1, True, False) for view in step.views())
        yield from ((View.whole(output.storage), 1, False, True) for output in step.outputs)
        return
    shares = _shares(step, point)
    for name, value in step.args.items():
        is_written = name in step.writes
        is_read = not is_written or name in ("states", "residual", "q", "k", "y")
        views = value.buffers if isinstance(value, Packed) else [value] * isinstance(value, View)
        yield from ((view, shares.get(name, 1), is_read, is_written) for view in views)


def _shares(call: Call, point: Point) -> Mapping[str, float]:
    """Of the tables that a call only picks from."""
    if call.op == "paged_attention":
        seqs, keys = point.shape(call["seq_lens"])[0], point.length(call)
        if call["window"] is not None:
            queries = min(point.shape(call["q"])[0], keys) if call["query_start"] else 1
            keys = min(keys, point.value(call["window"]) + queries - 1)
        picked, rows, tables = seqs * keys, call["k_cache"].shape[:2], ["k_cache", "v_cache"]
    elif call.op == "write_kv":
        picked, rows = point.value(call["slots"].size), call["k_cache"].shape[:2]
        tables = ["k_cache", "v_cache"]
    elif call.op in _GEMM_WEIGHTS and (ids := call["topk_ids"] or call["ids"]):
        tables = _GEMM_WEIGHTS[call.op]
        tokens, choices, *_ = *point.shape(ids), 1
        missed = max(0, 1 - choices / call[tables[0]].shape[0]) ** tokens  # With even routing.
        return dict.fromkeys(tables, 1 - missed)
    elif call.op == "rotary_embedding":
        picked, rows = point.value(call["positions"].size), call["cos_sin_cache"].shape[:1]
        tables = ["cos_sin_cache"]
    elif call["states"] and call["slots"]:
        picked, rows, tables = point.shape(call["slots"])[0], call["states"].shape[:1], ["states"]
    else:
        return {}
    share = min(1, picked / point.value(math.prod(rows)))
    return dict.fromkeys([*tables, "k_scales", "v_scales"], share)
