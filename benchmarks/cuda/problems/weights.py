"""Random weights in the forms that checkpoints have."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

import kernmill as km
from benchmarks.cuda.problems.problem import BF16, FP8
from kernmill import formats

GROUP = 128  # Of int4's scales, and the side of FP8's blocks.
_MX_GROUP = 32
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class Sample(NamedTuple):
    values: Tensor  # Exactly what the codes and scales stand for.
    codes: Tensor
    scales: Tensor | None


def _scales(noise: Tensor, rows: int, group: int) -> Tensor:
    """Near those that give x's product a variance of 1."""
    *experts, _, k = noise.shape
    return (0.5 + torch.rand(*experts, rows, k // group, device=noise.device)) * k**-0.5


def _nibbles(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _bf16(noise: Tensor) -> Sample:
    values = (noise * noise.shape[-1] ** -0.5).to(BF16)
    return Sample(values.float(), values, None)


def _int4(noise: Tensor) -> Sample:
    codes = (noise * 2.5).round().clamp(-8, 7)
    scales = (_scales(noise, noise.shape[-2], GROUP) / 2.5).to(BF16)
    values = codes * scales.float().repeat_interleave(GROUP, -1)
    return Sample(values, _nibbles(codes + 8).view(torch.int32), scales)


def _fp8(noise: Tensor) -> Sample:
    codes = (noise * 100).clamp(-448, 448).to(FP8)
    scales = _scales(noise, noise.shape[-2] // GROUP, GROUP) / 100
    values = codes.float() * scales.repeat_interleave(GROUP, -1).repeat_interleave(GROUP, -2)
    return Sample(values, codes, scales)


def _mxfp4(noise: Tensor) -> Sample:
    codes = ((noise * 3).abs().round().clamp(max=7) + 8 * (noise < 0)).int()
    exponents = (_scales(noise, noise.shape[-2], _MX_GROUP) / 2).log2().round()
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=noise.device)
    values = table[codes] * exponents.exp2().repeat_interleave(_MX_GROUP, -1)
    return Sample(values, _nibbles(codes), (exponents + 127).to(torch.uint8))


_SAMPLERS = {"bf16": _bf16, "int4": _int4, "fp8": _fp8, "mxfp4": _mxfp4}
_BITS = {"bf16": 16, "int4": 4 + 16 / GROUP, "fp8": 8 + 32 / GROUP**2, "mxfp4": 4 + 8 / _MX_GROUP}


def nbytes(format: str, *shape: int) -> int:
    return int(math.prod(shape) * _BITS[format] / 8)


class Matrix:
    """A weight [N, K] or [experts, N, K] that repeats a sample along its first axis.

    Only the sample has to be packed, which kernmill does on the CPU. The repeats lie at their own
    addresses, so caches gain nothing.
    """

    def __init__(self, format: str, shape: tuple[int, ...], device: str) -> None:
        self.format, self.shape, self.device = format, shape, device
        experts, rows = (1, GROUP) if device == "meta" else (3, math.gcd(shape[0], 512))
        self.period = experts if len(shape) == 3 else rows
        place = "cpu" if device == "meta" else device
        self.sample = _SAMPLERS[format](torch.randn(self.period, *shape[1:], device=place))

    def repeated(self, part: Tensor) -> Tensor:
        """A part of the whole weight, from that part of the sample."""
        count = len(part) * self.shape[0] // self.period
        times = -(-count // len(part)), *[1] * (part.ndim - 1)
        return part.to(self.device).view(torch.uint8).repeat(times)[:count].view(part.dtype)

    @cached_property
    def codes(self) -> Tensor:
        return self.repeated(self.sample.codes)

    @cached_property
    def scales(self) -> Tensor:
        assert self.sample.scales is not None
        return self.repeated(self.sample.scales)

    @cached_property
    def ours(self) -> Tensor | km.Weight:
        values, codes, scales = self.sample
        if scales is None:
            return self.codes
        parts = codes.cpu(), scales.cpu()
        if self.format == "int4":
            sample = formats.from_compressed_tensors(*parts, values.shape[-2:], group=GROUP)
        elif self.format == "fp8":
            sample = formats.from_fp8(*parts, block=(GROUP, GROUP))
        else:
            sample = formats.from_mxfp4(*parts)
        packed, is_stack = sample.to(self.device), len(self.shape) == 3
        buffers = [
            self.repeated(buffer) if is_stack else self.repeated(buffer[0])[None]
            for buffer in packed.buffers
        ]
        return km.Weight(replace(packed._type, shape=self.shape), packed.layout, buffers)
