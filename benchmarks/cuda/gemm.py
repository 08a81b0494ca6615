"""`linear` and the MoE layer, with bf16 activations."""

import copy
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

import kernmill as km
from benchmarks.cuda.timing import Row, Run
from kernmill import ops

GROUP = 128
BF16 = torch.bfloat16
ACT_QUANT = {"int8": "int8", "fp8": "fp8"}  # W8A8


@lru_cache(maxsize=4)
def _weight(shape: tuple[int, ...], kind: str, device: str) -> tuple[Tensor, Tensor | km.Weight]:
    """A random weight that its format holds exactly, as bf16 and in that format."""
    if kind == "bf16":
        dense = torch.randn(shape, dtype=BF16, device=device) / shape[-1] ** 0.5
        return dense, dense
    if kind == "fp8":
        values = (torch.randn(shape, device=device) * 100).clamp(-448, 448)
        values[..., 0] = 448
        dense = values.to(torch.float8_e4m3fn).to(BF16) / 4096
        return dense, km.quantize(dense, kind).to(device)
    half, group = (8, GROUP) if kind == "int4" else (128, shape[-1])
    codes = torch.randint(1 - half, half, shape, dtype=torch.int8, device=device)
    codes[..., ::group] = -half
    groups = (*shape[:-1], shape[-1] // group, 1)
    scales = torch.exp2(-torch.randint(5, 8, groups, device=device).to(BF16)) / half
    dense = (codes.unflatten(-1, (-1, group)) * scales).flatten(-2)
    return dense, km.quantize(dense, kind, group=GROUP if kind == "int4" else None).to(device)


def linear(kind: str, m: int, n: int, k: int, device: str) -> Row:
    x = torch.randn(m, k, dtype=BF16, device=device)
    dense, weight = _weight((n, k), kind, device)

    def kernmill() -> Run:
        return partial(ops.linear, x, copy.deepcopy(weight), act_quant=ACT_QUANT.get(kind))

    def torch_int4() -> Run:
        groups = dense.unflatten(1, (-1, GROUP))
        scales = groups[..., 0] / -8
        codes = (groups / scales[..., None] + 8).flatten(1).to(torch.uint8)
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        table = torch.stack((scales.T, torch.zeros_like(scales.T)), -1).contiguous()
        return partial(torch._weight_int4pack_mm, x, packed, GROUP, table)

    def torch_fp8() -> Run:
        """It is given its activations already quantized; kernmill quantizes them in its time."""
        scales = [t.abs().amax(1, keepdim=True).float() / 448 for t in (x, dense)]
        a, b = ((t / s).to(torch.float8_e4m3fn) for t, s in zip((x, dense), scales, strict=True))
        return partial(torch._scaled_mm, a, b.T, scales[0], scales[1].T, out_dtype=BF16)

    contenders = {
        "kernmill": kernmill,
        "cuBLAS bf16": lambda: partial(functional.linear, x, dense.clone()),
        **({"torch int4": torch_int4} if kind == "int4" and m <= 256 else {}),
        **({"torch fp8": torch_fp8} if kind in ACT_QUANT else {}),
    }
    return Row(lambda: x.float() @ dense.float().T, contenders, weight.nbytes, 2 * m * n * k)


def moe(kind: str, tokens: int, device: str) -> Row:
    """128 experts of 2048 x 768, top 8, with the routing given."""
    experts, top, hidden, inner = 128, 8, 2048, 768
    x = torch.randn(tokens, hidden, dtype=BF16, device=device)
    dense13, w13 = _weight((experts, 2 * inner, hidden), kind, device)
    dense2, w2 = _weight((experts, hidden, inner), kind, device)
    shares, chosen = torch.randn(tokens, experts).softmax(-1).topk(top)
    shares, first_ids, used = shares.to(device), chosen.int().to(device), len(chosen.unique())
    made: dict[str, int] = {}

    def routing(contender: str) -> Tensor:
        """Each copy of a call goes to other experts, which rotates the weights."""
        made[contender] = made.get(contender, -1) + 1
        return (
            first_ids
            if made[contender] == 0
            else torch.randperm(experts).int().to(device)[first_ids]
        )

    def reference() -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(experts):
            rows, ranks = torch.where(first_ids == expert)
            gate, up = (x[rows].float() @ dense13[expert].float().T).chunk(2, -1)
            y = (functional.silu(gate) * up) @ dense2[expert].float().T
            out.index_add_(0, rows, y * shares[rows, ranks, None])
        return out

    def grouped_mm(ids: Tensor) -> Tensor:
        ordered, order = ids.flatten().sort()
        every = torch.arange(experts, dtype=torch.int32, device=device)
        ends = torch.searchsorted(ordered, every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // top], dense13.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * up, dense2.mT, ends)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top, hidden)
        return torch.bmm(shares.to(BF16)[:, None], by_token)

    def kernmill(name: str, *weights: Tensor | km.Weight, act_quant: str | None = None) -> Run:
        return partial(ops.fused_experts, x, *weights, shares, routing(name), act_quant=act_quant)

    contenders = {
        "kernmill": partial(kernmill, "own", w13, w2, act_quant=ACT_QUANT.get(kind)),
        "torch._grouped_mm bf16": lambda: partial(grouped_mm, routing("torch")),
        **({"kernmill bf16": partial(kernmill, "bf16", dense13, dense2)} if kind != "bf16" else {}),
    }
    read = (w13.nbytes + w2.nbytes) * used // experts
    return Row(reference, contenders, read, 6 * tokens * top * hidden * inner)
