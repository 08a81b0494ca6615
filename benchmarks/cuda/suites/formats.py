"""`linear` on every encoding, with bf16 activations."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import kernmill as km
from benchmarks.cuda.timing import Row, Run
from kernmill import ops
from tests.random_weights import random_weight

_N, _K, _SAMPLE = 28672, 8192, 64
# The encoding, what differs from the tests' form of it, and act_quant.
FORMATS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "gptq2": ("int2", {"group": 128}, None),
    "gptq3": ("int3", {"group": 128}, None),
    "awq": ("awq", {}, None),
    "act_order": ("act_order", {"group": 128}, None),
    "gptq8": ("gptq8", {"group": 128}, None),
    **{name: (name, {}, None) for name in ("q4_0", "q8_0", "q3_k", "q4_k", "q5_k", "q6_k")},
    **{name: (name, {}, None) for name in ("nvfp4", "mxfp4", "mxfp8", "block_fp8")},
    "w4a8": ("awq", {}, "int8"),
    "nvfp4_w4a4": ("nvfp4", {}, "nvfp4"),
    "int8_w8a8": ("w8", {}, "int8"),
    "int8_w8a8_azp": ("w8", {"inputs": "asymmetric"}, "int8"),
    "fp8_w8a8": ("block_fp8", {"group": None}, "fp8"),
    "block_fp8_w8a8": ("block_fp8", {}, "fp8"),
    **{name: (name, {}, None) for name in ("sparse_bf16", "sparse_int8")},
    "sparse_int8_w8a8": ("sparse_int8", {}, "int8"),
    "sparse_fp8_w8a8": ("sparse_fp8", {}, "fp8"),
}


@lru_cache(maxsize=2)
def _weight(name: str, n: int, k: int, device: str) -> tuple[Tensor, km.Weight]:
    """A few random rows, dense, and a weight that repeats them. That is quick to make."""
    encoding, changes, _ = FORMATS[name]
    torch.manual_seed(0)
    sample = random_weight((_SAMPLE, k), encoding, **changes)
    packed = sample.to(device)
    buffers = [
        b.repeat(1, n // _SAMPLE, *[1] * (b.ndim - 2)) if b.ndim > 2 else b for b in packed.buffers
    ]
    weight = km.Weight(replace(sample._type, shape=(n, k)), packed.layout, buffers)
    return sample.dequantize().to(device), weight


def _activations(m: int, k: int, mode: str | None, device: str) -> Tensor:
    """For FP4, which would round others by a tenth, numbers that it holds."""
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    if mode == "nvfp4":
        x = (2 * x).round().clamp(-4, 4)
        x[:, ::16] = 6
    return x


def _linear(name: str, m: int, n: int, k: int, device: str) -> Row:
    mode = FORMATS[name][2]
    x, (dense, weight) = _activations(m, k, mode, device), _weight(name, n, k, device)

    def call(weight: km.Weight) -> Run:
        return partial(ops.linear, x, copy.deepcopy(weight), act_quant=mode)

    def reference() -> Tensor:
        return (x.float() @ dense.T).repeat(1, n // _SAMPLE)

    return Row(reference, {"kernmill": partial(call, weight)}, weight.nbytes, 2 * m * n * k)


ROWS: dict[str, Callable[[str], Row]] = {
    **{
        f"format {name} M={m}": partial(_linear, name, m, _N, _K)
        for name in FORMATS
        for m in (1, 16, 1024)
    },
    **{
        f"format {name} M=4096 N={n}": partial(_linear, name, 4096, n, 4096)
        for n in (4096, _N)
        for name in ("fp8_w8a8", "block_fp8_w8a8")
    },
}
