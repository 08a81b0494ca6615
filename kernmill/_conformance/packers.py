"""Random tensors in the formats on disk, each with the values that it stands for."""

import math

import gguf
import numpy as np
import torch

from kernmill.runtime.weights.ggml import BLOCKS

GGUF_TYPES = list(BLOCKS)
_HALVES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}
_HALVES |= {"MXFP4": [], "NVFP4": [], **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}}


def words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """The last axis as one stream of bits, in int32."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).reshape(*fields.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little").copy().view(np.int32))


def _integers(
    n: int, k: int, groups: int, bits: int, dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    scales = ((torch.rand(groups, n) + 0.5) * k**-0.5 / 2 ** (bits - 1)).to(dtype)
    return torch.randint(2**bits, (k, n)), torch.randint(2**bits, (groups, n)), scales


def awq(
    n: int, k: int, group: int, dtype: torch.dtype = torch.float16
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    codes, zeros, scales = _integers(n, k, -(-k // group), 4, dtype)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    tensors = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
    of = torch.arange(k) // group
    return tensors | {"scales": scales}, ((codes - zeros[of]) * scales[of].float()).T


def gptq(
    n: int, k: int, g_idx: torch.Tensor, bits: int = 4, v2: bool = False, symmetric: bool = False,
    dtype: torch.dtype = torch.float16,
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:  # fmt: skip
    codes, zeros, scales = _integers(n, k, int(g_idx.max()) + 1, bits, dtype)
    zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    if symmetric:
        zeros[:] = 2 ** (bits - 1) - (not v2)
    tensors = {
        "qweight": words(codes.T, bits).T.contiguous(),
        "qzeros": words(zeros, bits),
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    return tensors, ((codes - zeros[g_idx] - int(not v2)) * scales[g_idx].float()).T


def ggml(name: str, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `gguf` package cannot make K types, so these are random bytes with finite scales."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (math.prod(shape) // values, size), dtype=torch.uint8)
    for at in _HALVES.get(name, [0]):
        halves = torch.randn(len(blocks), 1) / (4096 if "K" in name else 128)
        blocks[:, at : at + 2] = halves.half().view(torch.uint8)
    if name == "MXFP4":
        blocks[:, 0] = 118 + blocks[:, 0] % 4
    if name == "NVFP4":
        blocks[:, :4] &= 0x7F
    if name == "IQ1_M":
        blocks[:, 55] &= 0xBF  # The top bit of its scale's exponent.
    data = blocks.view(*shape[:-1], -1)
    return data, torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind))


def two_of_four(n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    """Some fours have fewer than two numbers."""
    kept = torch.rand(n, -(-k // 4), 4).argsort(-1).flatten(1)[:, :k] < 2
    dense = (torch.randn(n, k) * 30).clamp(-128, 127) * kept * (torch.rand(n, k) > 0.2)
    return dense.to(dtype)
