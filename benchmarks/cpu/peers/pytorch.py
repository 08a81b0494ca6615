"""PyTorch: eager ops, its quantized kernels and torch.compile."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cpu.case import Case, Unavailable
from benchmarks.cpu.workloads import Attention, DenseGemm, QuantizedGemm, RowOp, TinyOp


def linear(work: DenseGemm, dtype: torch.dtype) -> Case:
    x, weight = work.x.to(dtype), work.weight.to(dtype, copy=True)
    return Case(lambda: functional.linear(x, weight), weight.nbytes)


def int_mm(work: QuantizedGemm) -> Case:
    codes, scale = work.weight.signed()
    weight = codes.clone().T

    def run() -> Tensor:
        step = work.x.abs().amax(1, keepdim=True) / 127
        return torch._int_mm((work.x / step).round().to(torch.int8), weight) * step * scale

    return Case(run, weight.nbytes)


def fbgemm(work: QuantizedGemm) -> Case:
    """Activations are cut to 7 bits (`reduce_range`), or AVX2's 16-bit pair sums saturate."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        raise Unavailable("this torch has no fbgemm")
    codes, scale = work.weight.signed()
    zeros = torch.zeros(work.n, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # Quantized tensors are deprecated.
        weight = torch._make_per_channel_quantized_tensor(codes, scale.double(), zeros, 0)
        packed = torch.ops.quantized.linear_prepack(weight, None)
    return Case(lambda: torch.ops.quantized.linear_dynamic(work.x, packed, True), codes.nbytes)


def int8pack(work: QuantizedGemm) -> Case:
    codes, scale = work.weight.signed()
    args = work.x.bfloat16(), codes.clone(), scale.bfloat16()
    return Case(lambda: torch._weight_int8pack_mm(*args), codes.nbytes)


def int4pack(work: QuantizedGemm) -> Case:
    grid = work.weight
    packed = grid.converted(
        "int4pack", lambda: torch._convert_weight_to_int4pack_for_cpu(grid.codes.int(), 1)
    ).clone()
    scales = grid.scales(grid.group).T
    table = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16().contiguous()
    args = work.x.bfloat16(), packed, grid.group, table
    return Case(lambda: torch._weight_int4pack_mm_for_cpu(*args), packed.nbytes + table.nbytes)


def sdpa(work: Attention, dtype: torch.dtype, fold: bool = False) -> Case:
    q, k, v = (t.to(dtype, copy=True) for t in (work.q, work.k, work.v))
    attend, nbytes = functional.scaled_dot_product_attention, work.cache_bytes(dtype)
    if fold:
        q = work.folded_q().to(dtype)
        return Case(lambda: attend(q, k, v), nbytes)
    return Case(
        lambda: attend(q, k, v, is_causal=work.prefill, enable_gqa=True),
        nbytes,
        lambda out: out.transpose(1, 2),
    )


def eager(work: RowOp) -> Case:
    return work.case(work.definition)


def compiled(work: RowOp) -> Case:
    return work.case(torch.compile(work.definition, dynamic=False))


def rms_norm(work: RowOp) -> Case:
    return work.case(lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6))


def tiny_op(work: TinyOp) -> Case:
    """A single eager op: the SiLU is done beforehand, and only the product is timed."""
    gate, up = work.x.chunk(2, -1)
    gate = functional.silu(gate)
    return Case(lambda: torch.mul(gate, up))
