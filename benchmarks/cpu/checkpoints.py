"""Random weights as checkpoints store them, and the products that use them."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernmill as km
from benchmarks.cpu.workloads import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, Workload

N = K = 4096
_E4M3 = torch.float8_e4m3fn
# Where a block has its f16 numbers. Any other byte may be random.
_GGUF_SCALES = {
    "Q4_0": [0],
    "Q8_0": [0],
    "Q3_K": [54],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [104],
}
GGUF_TYPES = tuple(_GGUF_SCALES)
_ROUNDED_TO_FP4 = 0.15


def _bytes(*shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _words(rows: int, columns: int) -> Tensor:
    return _bytes(rows, 4 * columns).view(torch.int32)


def _scales(*shape: int) -> Tensor:
    return (0.5 + torch.rand(shape)) / 1024


def _fp8() -> Tensor:
    return (32 * torch.randn(N, K)).to(_E4M3)


def _gptq(bits: int, act_order: bool = False) -> km.Weight:
    raw = _words(K * bits // 32, N), _words(K // 128, N * bits // 32), _scales(K // 128, N).half()
    groups = (torch.randperm(K) // 128).int() if act_order else None
    return km.formats.from_gptq(*raw, g_idx=groups, bits=bits)


def _int8(**inputs: Any) -> km.Weight:
    return km.formats.from_int8(_bytes(N, K).view(torch.int8), _scales(N, 1), **inputs)


def _sparse(dtype: torch.dtype) -> km.Weight:
    kept = torch.rand(N, K // 4, 4).argsort(-1).view(N, K) < 2
    return km.formats.from_sparse((16 * torch.randn(N, K) * kept).to(dtype), _scales(N, 1))


FORMATS: dict[str, Callable[[], km.Weight]] = {
    "awq": lambda: km.formats.from_awq(
        _words(K, N // 8), _words(K // 128, N // 8), _scales(K // 128, N).half()
    ),
    **{f"gptq{bits}": partial(_gptq, bits) for bits in (2, 3, 8)},
    "gptq4_act_order": partial(_gptq, 4, act_order=True),
    "int8": _int8,
    "int8_azp": partial(_int8, input_symmetric=False),
    "fp8": lambda: km.formats.from_fp8(_fp8(), _scales(N, 1)),
    "block_fp8": lambda: km.formats.from_fp8(_fp8(), _scales(N // 128, K // 128), block=(128, 128)),
    "mxfp8": lambda: km.formats.from_mxfp8(_fp8(), _bytes(N, K // 32, low=115, high=119)),
    "mxfp4": lambda: km.formats.from_mxfp4(
        _bytes(N, K // 2), _bytes(N, K // 32, low=119, high=123)
    ),
    "nvfp4": lambda: km.formats.from_nvfp4(
        _bytes(N, K // 2), _bytes(N, K // 16, high=127).view(_E4M3), weight_scale_2=_scales(1)
    ),
    **{
        f"sparse_{name}": partial(_sparse, dtype)
        for name, dtype in {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": _E4M3}.items()
    },
}


class Stored(NamedTuple):
    weight: km.Weight
    dense: Tensor
    blocks: Tensor | None = None  # Of a GGUF type.


@lru_cache(maxsize=1)
def _stored(name: str) -> Stored:
    if name in FORMATS:
        weight = FORMATS[name]()
        return Stored(weight.to("cpu"), weight.dequantize())
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _bytes(N, K // length, size)
    for place, factor in zip(_GGUF_SCALES[name], (1, 8), strict=False):
        blocks.view(torch.float16)[..., place] = factor * _scales(N, K // length)
    blocks = blocks.flatten(1)
    dense = torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind))
    return Stored(km.formats.from_gguf(blocks, name, shape=(N, K)).to("cpu"), dense, blocks)


class StoredGemm(Workload):
    """Activations and results are f32, as in ggml."""

    def __init__(self, name: str, m: int, act_quant: str | None) -> None:
        self.name, self.act_quant, self.x = name, act_quant, torch.randn(m, K)
        self.weight, self.dense, self.blocks = _stored(name)
        self.operations = 2 * m * math.prod(self.weight.shape)
        self.nbytes = (self.weight if self.blocks is None else self.blocks).nbytes
        rounded = _ROUNDED_TO_FP4 if "fp4" in (act_quant or "") else QUANTIZED_TOLERANCE
        self.tolerance = rounded if act_quant else FLOAT_TOLERANCE

    def reference(self) -> Tensor:
        return self.x @ self.dense.T
