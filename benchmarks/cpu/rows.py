"""The rows of the table: for each, the work, kernmill's call and the peers that race it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from benchmarks.cpu import ours, workloads
from benchmarks.cpu.case import Case
from benchmarks.cpu.models import Generation
from benchmarks.cpu.peers import ggml, llama_cpp, onnx_runtime, open_vino, pytorch
from benchmarks.cpu.workloads import Attention, DenseGemm, Moe, QuantizedGemm, RowOp, Workload
from kernmill._tune.ceilings import BF16_DOT, FP32_FMA, INT4_DOT, INT8_DOT

W = TypeVar("W", bound=Workload)
Contenders = Mapping[str, Callable[[W], Case]]

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
_DTYPES = {"f32": F32, "f16": F16, "bf16": BF16}
_RAGGED_LENGTHS = (4093, 17, 803, 1, 2311, 150, 64, 1207, 389, 31, 3001, 555, 97, 1770, 260, 1635)


@dataclass(frozen=True)
class Row(Generic[W]):
    name: str
    workload: Callable[[], W]
    ours: Callable[[W], Case]
    peers: Contenders[W]
    arithmetic: str | None = FP32_FMA  # The ceiling besides bandwidth. None: show no share.


def _attention_peers(prefill: bool) -> Contenders[Attention]:
    uniform: dict[str, Callable[[Attention], Case]] = {"ggml flash f16": ggml.flash_attention}
    if not prefill:
        uniform["ggml flash f16 folded"] = partial(ggml.flash_attention, fold=True)
        uniform["ggml matmul f16 folded"] = ggml.matmul_decode
    for name, dtype in _DTYPES.items():
        label = f"torch sdpa {name}" if prefill else f"torch sdpa {name} folded"
        uniform[label] = partial(pytorch.sdpa, dtype=dtype, fold=not prefill)
    return {
        **{name: partial(workloads.each_sequence, peer) for name, peer in uniform.items()},
        "ort GQA f16": partial(onnx_runtime.attention, dtype=F16),
        "ort GQA f32": partial(onnx_runtime.attention, dtype=F32),
        "openvino paged f16": partial(open_vino.paged_attention, cache_type="f16"),
        "openvino paged bf16": partial(open_vino.paged_attention, cache_type="bf16"),
    }


def _attention() -> Iterator[Row[Attention]]:
    decode = {
        "1x4096": partial(Attention, [4096]),
        "16x1024": partial(Attention, [1024] * 16),
        "16x1024-bf16": partial(Attention, [1024] * 16, dtype=BF16),
        "16x1024-qwen": partial(Attention, [1024] * 16, heads=28, kv_heads=4),
        "16x1024-head64": partial(Attention, [1024] * 16, head_size=64),
        "ragged": partial(Attention, _RAGGED_LENGTHS),
    }
    for name, work in decode.items():
        yield Row(f"decode-{name}", work, ours.attention, _attention_peers(prefill=False))
    peers, prefill = _attention_peers(prefill=True), partial(Attention, [1024], prefill=True)
    shapes = {"": {}, "-qwen": {"heads": 28, "kv_heads": 4}, "-head64": {"head_size": 64}}
    for name, shape in shapes.items():
        work = partial(prefill, dtype=BF16, **shape)
        yield Row(f"prefill-1024-bf16{name}", work, ours.attention, peers, BF16_DOT)
    # Rounding f16 to bf16 multiplies the error by 17, so the peers that do are in the rows above.
    precise = {name: peer for name, peer in peers.items() if "bf16" not in name}
    yield Row("prefill-1024-f16", prefill, ours.attention, precise)


def _ggml_int4(contender: Callable[..., Case]) -> Contenders[Any]:
    return {
        f"ggml {kind}{' repack' * repack}": partial(contender, kind=kind, repack=repack)
        for kind in ("Q4_0", "Q4_K")
        for repack in (False, True)
    }


def _int4() -> Iterator[Row[QuantizedGemm]]:
    peers: Contenders[QuantizedGemm] = {
        **_ggml_int4(ggml.quantized_gemm),
        "ort int4 g32": partial(onnx_runtime.matmul_nbits, group=32),
        "ort int4 g128": partial(onnx_runtime.matmul_nbits, group=128),
        "openvino int4 g128": open_vino.gemm,
        "openvino int4 g128 bf16": partial(open_vino.gemm, precision="bf16"),
    }
    float_peers: Contenders[QuantizedGemm] = {
        "ort int4 g128 f32": partial(onnx_runtime.matmul_nbits, group=128, int8_activations=False),
        "openvino int4 g128 f32": partial(open_vino.gemm, int8_activations=False),
        "openvino int4 g128 bf16": partial(
            open_vino.gemm, precision="bf16", int8_activations=False
        ),
        "torch int4pack bf16": pytorch.int4pack,
    }
    unquantized = partial(ours.quantized_linear, act_quant=None)
    for m in (1, 2, 4, 8, 16, 32, 64, 512):
        work = partial(QuantizedGemm, m, 4096, 4096, bits=4)
        yield Row(f"int4-m{m}", work, ours.quantized_linear, peers, INT4_DOT)
        if m in (1, 16, 512):
            yield Row(f"int4-m{m}-float", work, unquantized, float_peers)
    for m in (1, 16):
        work = partial(QuantizedGemm, m, 18944, 3584, bits=4)
        yield Row(f"int4-m{m}-qwen", work, ours.quantized_linear, peers, INT4_DOT)
        work = partial(workloads.GemmAmidTorchOps, m, 4096, 4096, bits=4)
        yield Row(f"int4-m{m}-amid-torch", work, ours.quantized_linear, peers, INT4_DOT)


def _int8() -> Iterator[Row[QuantizedGemm]]:
    peers: Contenders[QuantizedGemm] = {
        "ggml Q8_0": partial(ggml.quantized_gemm, kind="Q8_0"),
        "ort int8 g128": partial(onnx_runtime.matmul_nbits, group=128),
        "ort MatMulInteger": partial(onnx_runtime.matmul_integer, bits=8),
        "openvino int8": open_vino.gemm,
        "torch _int_mm": pytorch.int_mm,
        "torch int8pack bf16": pytorch.int8pack,
    }
    seven_bits: Contenders[QuantizedGemm] = {
        "ort MatMulInteger 7-bit weights": partial(onnx_runtime.matmul_integer, bits=7),
        "torch fbgemm 7-bit activations": pytorch.fbgemm,
    }
    for m in (1, 16, 512):
        work = partial(QuantizedGemm, m, 4096, 4096, bits=8)
        yield Row(f"int8-m{m}", work, ours.quantized_linear, {**peers, **seven_bits}, INT8_DOT)
        reduced = partial(ours.quantized_linear, reduce_range=True)
        yield Row(f"int8-m{m}-7bit", work, reduced, seven_bits, None)


def _dense() -> Iterator[Row[DenseGemm]]:
    torch_peers = {f"torch {name}": partial(pytorch.linear, dtype=t) for name, t in _DTYPES.items()}
    for n in (8, 64, 256):
        for m in (1, 16, 512):
            work = partial(DenseGemm, m, n, 4096, BF16)
            yield Row(f"router-n{n}-m{m}", work, ours.dense_linear, torch_peers, BF16_DOT)
    for name in ("bf16", "f16"):
        peers: Contenders[DenseGemm] = {
            **{peer: torch_peers[peer] for peer in (f"torch {name}", "torch f32")},
            f"ggml {name}": ggml.dense_gemm,
        }
        for m in (1, 512):
            work = partial(DenseGemm, m, 4096, 4096, _DTYPES[name])
            peak = BF16_DOT if name == "bf16" else FP32_FMA
            yield Row(f"dense-{name}-m{m}", work, ours.dense_linear, peers, peak)


def _moe() -> Iterator[Row[Moe]]:
    peers: Contenders[Moe] = {
        **_ggml_int4(ggml.moe),
        "ort QMoE g32": partial(onnx_runtime.moe, group=32),
        "ort QMoE g128": partial(onnx_runtime.moe, group=128),
    }
    for tokens in (1, 128):
        yield Row(f"moe-t{tokens}", partial(Moe, tokens), ours.moe, peers, INT4_DOT)


def _row_ops() -> Iterator[Row[RowOp]]:
    peers = {"torch eager": pytorch.eager, "torch.compile": pytorch.compiled}
    work = partial(RowOp, workloads.rms_norm, (2048, 4096), (4096,))
    yield Row("rms_norm", work, ours.rms_norm, {**peers, "torch rms_norm": pytorch.rms_norm})
    work = partial(RowOp, workloads.silu_and_mul, (2048, 2 * 4096))
    yield Row("silu_and_mul", work, ours.silu_and_mul, peers)


def _model() -> Iterator[Row[Generation]]:
    peers = {
        "llama.cpp": partial(llama_cpp.generation, flash_attention=False),
        "llama.cpp flash": partial(llama_cpp.generation, flash_attention=True),
    }
    for bits in (4, 8):
        decode, prefill = partial(Generation, bits, 128, 1), partial(Generation, bits, 512, 512)
        yield Row(f"smollm2-int{bits}-decode128", decode, ours.generation, peers, INT8_DOT)
        yield Row(f"smollm2-int{bits}-prefill512", prefill, ours.generation, peers, None)


def _cache_size(name: str, work: Callable[[], W], contender: Callable[..., Case]) -> Row[W]:
    """The same tokens in a large cache and in a small one, which stands in for a peer."""
    large, small = (partial(contender, cache_bytes=size) for size in (1 << 30, 1 << 20))
    return Row(f"cache-1gib-{name}", work, large, {"kernmill, 1 MiB cache": small}, None)


ROWS: list[Row[Any]] = [
    *_attention(),
    *_int4(),
    *_int8(),
    *_dense(),
    *_moe(),
    *_row_ops(),
    *_model(),
    Row("tiny-call", workloads.TinyOp, ours.tiny_op, {"torch mul": pytorch.tiny_op}, None),
    _cache_size("decode", partial(Attention, [256]), ours.attention),
    _cache_size("write_kv", partial(workloads.WriteKv, 16), ours.write_kv),
]
