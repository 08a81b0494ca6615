"""Each GGUF type beside ggml's own kernel, and every format beside the memory's bandwidth."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.cpu import ours
from benchmarks.cpu.case import Case
from benchmarks.cpu.checkpoints import FORMATS, GGUF_TYPES, K, N, StoredGemm
from benchmarks.cpu.peers import ggml
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import DenseGemm
from kernmill import ops
from kernmill._tune.ceilings import INT8_DOT

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_REPACKED = ("Q4_0", "Q4_K")  # By ggml, on x86.
_ACT_QUANT = {
    "int8": ("awq", "int8_azp", "mxfp4", "sparse_int8"),
    "fp8": ("block_fp8",),
    "nvfp4": ("nvfp4",),
}


def _linear(work: StoredGemm) -> Case:
    x, weight, act_quant = work.x, copy.deepcopy(work.weight), work.act_quant
    return Case(lambda: ops.linear(x, weight, act_quant=act_quant), weight.nbytes)


def _one_token(name: str, act_quant: str | None = None) -> Row[StoredGemm]:
    work = partial(StoredGemm, name, 1, act_quant)
    return Row(f"format-{name}-{act_quant or 'float'}", work, _linear, {})


def _rows() -> Iterator[Row[Any]]:
    for name, dtype in _DENSE.items():
        for m in (1, 16, 512):
            dense = partial(DenseGemm, m, N, K, dtype)
            yield Row(f"gguf-{name}-m{m}", dense, ours.dense_linear, {"ggml": ggml.dense_gemm})
    for name in GGUF_TYPES:
        peers = {
            "ggml" + " repack" * repack: partial(ggml.stored_gemm, repack=repack)
            for repack in dict.fromkeys((False, name in _REPACKED))
        }
        for m in (1, 16, 512):
            work = partial(StoredGemm, name, m, "int8")
            yield Row(f"gguf-{name}-m{m}", work, _linear, peers, INT8_DOT)
        yield _one_token(name)
    for name in FORMATS:
        if name != "int8_azp":
            yield _one_token(name)
        yield from (_one_token(name, mode) for mode, names in _ACT_QUANT.items() if name in names)


ROWS = list(_rows())
