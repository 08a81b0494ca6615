"""Memory-bound ops on 2048 tokens in bf16, or on logits, as kernmill's call and as plain torch.

Both allocate their results, and return them with whatever they changed in place. The first is
checked, fp8 codes as their bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernmill import ops
from kernmill.compat import vllm

TOKENS, HIDDEN, HEADS, KV_HEADS, HEAD = 2048, 4096, 32, 8, 128
EXPERTS, FP8 = 16, torch.float8_e4m3fn
LOGITS, BEST = (256, 32768), 2048


class Work(NamedTuple):
    inputs: str  # Names in `_INPUTS`.
    ours: Callable[..., Any]
    plain: Callable[..., Any]

    def make(self, device: str) -> list[Tensor]:
        with torch.device(device):
            return [_INPUTS[name]() for name in self.inputs.split()]

    def nbytes(self) -> int:
        """Of the inputs and the results, each once."""
        inputs = self.make("meta")
        return sum(t.nbytes for t in (*inputs, *_as_tuple(self.ours(*inputs))))


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def checked(results: Any) -> Tensor:
    first = _as_tuple(results)[0]
    return first.view(torch.uint8) if first.dtype == FP8 else first


def _randn(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randn, shape, dtype=torch.bfloat16)


def _rotations() -> Tensor:
    angles = 6 * torch.rand(TOKENS, HEAD // 2)
    return torch.cat((angles.cos(), angles.sin()), 1).bfloat16()


_INPUTS: dict[str, Callable[[], Tensor]] = {
    "x": _randn(TOKENS, HIDDEN),
    "gate_up": _randn(TOKENS, 2 * HIDDEN),
    "weight": _randn(HIDDEN),
    "q": _randn(TOKENS, HEADS, HEAD),
    "k": _randn(TOKENS, KV_HEADS, HEAD),
    "head_weight": _randn(HEAD),
    "positions": partial(torch.arange, TOKENS),
    "cache": _rotations,
    "scale": partial(torch.full, (1,), 0.0123),
    "global_scale": partial(torch.full, (1,), 497.3),
    "order": partial(torch.randperm, HIDDEN, dtype=torch.int32),
    "global_scales": partial(torch.full, (EXPERTS,), 97.3),
    "logits": partial(torch.randn, LOGITS),
    "marks": lambda: torch.rand(LOGITS) < 0.02,
    "penalties": partial(torch.full, LOGITS[:1], 1.1),
    "lengths": partial(torch.full, LOGITS[:1], LOGITS[1], dtype=torch.int32),
    "starts": lambda: torch.arange(0, TOKENS + 1, TOKENS // EXPERTS, dtype=torch.int32),
}


def _norm(x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
    y = x.float()
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6) * weight
    return (y if gate is None else y * functional.silu(gate.float())).to(weight.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x.float() + residual
    return _norm(total, weight), residual.copy_(total)


def _gated(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x[:, :HIDDEN]) * x[:, HIDDEN:]


def _swigluoai(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _rotary(neox: bool, positions: Tensor, q: Tensor, k: Tensor, cache: Tensor, *w: Tensor) -> Any:
    cos, sin = cache[positions, None].chunk(2, -1)
    for heads in (q, k):
        normed = _norm(heads, *w) if w else heads
        x, y = normed.chunk(2, -1) if neox else (normed[..., ::2], normed[..., 1::2])
        turned = x * cos - y * sin, y * cos + x * sin
        heads.copy_(torch.cat(turned, -1) if neox else torch.stack(turned, -1).flatten(-2))
    return q, k


def _our_rotary(
    neox: bool, positions: Tensor, q: Tensor, k: Tensor, cache: Tensor, *w: Tensor
) -> Any:
    weight = w[0] if w else None
    ops.rotary_embedding(positions, q, k, cache, neox=neox, q_weight=weight, k_weight=weight)
    return q, k


def _fp8(x: Tensor, group: int = HIDDEN, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    y = x.float().view(-1, group)
    scales = y.abs().amax(-1, keepdim=True) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return (y / scales).clamp(-448, 448).to(FP8), scales


def _int8(x: Tensor) -> tuple[Tensor, ...]:
    y = x.float()
    scales = y.abs().amax(-1, keepdim=True) / 127
    return (y / scales).round().to(torch.int8), scales


def _int8_with_zeros(x: Tensor) -> tuple[Tensor, ...]:
    y = x.float()
    low = y.amin(-1, keepdim=True)
    scales = (y.amax(-1, keepdim=True) - low) / 255
    zeros = (-128 - low / scales).round()
    return ((y / scales).round() + zeros).clamp(-128, 127).to(torch.int8), scales, zeros.int()


def _nvfp4(x: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    y = x.float().view(-1, 16)
    scales = (factor * y.abs().amax(-1, keepdim=True) / 6).clamp(max=448).to(FP8)
    size = (y * (factor / scales.float())).abs()
    codes = torch.minimum(2 * size, torch.minimum(size + 2, size / 2 + 4)).round().clamp(max=7)
    codes = (codes + 8 * (y < 0)).to(torch.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], scales


def _hadamard(x: Tensor) -> Tensor:
    """As two products with the matrix of 64, which is faster in torch than butterflies are."""
    y = x.float() if x.is_cpu else x  # Not every CPU multiplies bf16 quickly.
    matrix = y.new_ones(1, 1) / 8
    for _ in range(6):
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    return (matrix @ (y.view(-1, 64, 64) @ matrix)).to(x.dtype)


def _into(adapter: Callable[..., None], x: Tensor, *more: Any) -> Tensor:
    adapter(out := x.new_empty(TOKENS, HIDDEN), x, *more)
    return out


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    results = x.new_empty(x.shape, dtype=FP8), x.new_empty(1, dtype=torch.float32)
    vllm.dynamic_scaled_fp8_quant(results[0], x, results[1])
    return results


def _swizzled(x: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = (x.new_empty(TOKENS, HIDDEN // n, dtype=torch.uint8) for n in (2, 16))
    vllm.scaled_fp4_quant(codes, x, scales, factor, True)
    return codes, scales


def _experts(x: Tensor, factors: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = (x.new_empty(TOKENS, HIDDEN // n, dtype=torch.uint8) for n in (2, 16))
    vllm.silu_and_mul_scaled_fp4_experts_quant(codes, scales, x, factors, starts, starts)
    return codes, scales


def _packed(x: Tensor) -> tuple[Tensor, Tensor]:
    results = x.new_empty(x.shape, dtype=FP8), x.new_empty(8, TOKENS, dtype=torch.int32).T
    vllm.per_token_group_quant_8bit_packed(x, *results, 128, 1e-10, -448.0, 448.0)
    return results


def _penalized(logits: Tensor, prompt: Tensor, output: Tensor, penalties: Tensor) -> Tensor:
    factors = torch.where(prompt | output, penalties[:, None], 1)
    return logits.copy_(torch.where(logits > 0, logits / factors, logits * factors))


def _our_penalized(logits: Tensor, *more: Tensor) -> Tensor:
    vllm.apply_repetition_penalties_(logits, *more)
    return logits


def _our_top_k(logits: Tensor, lengths: Tensor) -> Tensor:
    indices = lengths.new_empty(len(logits), BEST)
    vllm.top_k_per_row_decode(logits, 1, lengths, indices, len(logits), *logits.stride(), BEST)
    return indices


_silu_and_mul = partial(_gated, functional.silu)
_gelu_tanh = partial(functional.gelu, approximate="tanh")
_to_fp8, _to_int8 = (partial(ops.quantize_rows, format=name) for name in ("fp8", "int8"))
_ROTATED = "positions q k cache"

WORK = {
    "rms_norm": Work("x weight", ops.rms_norm, _norm),
    "rms_norm-heads": Work("q head_weight", ops.rms_norm, _norm),
    "rms_norm-add": Work(
        "x x weight", lambda x, r, w: (ops.rms_norm(x, w, residual=r), r), _add_norm
    ),
    "rms_norm-gate": Work("x weight x", lambda x, w, g: ops.rms_norm(x, w, gate=g), _norm),
    "layer_norm": Work(
        "x weight weight", ops.layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b)
    ),
    "silu_and_mul": Work("gate_up", ops.silu_and_mul, _silu_and_mul),
    "gelu_and_mul": Work(
        "gate_up",
        partial(ops.gated_activation, activation="gelu"),
        partial(_gated, functional.gelu),
    ),
    "swigluoai": Work(
        "gate_up", partial(ops.gated_activation, activation="swigluoai", gate="even"), _swigluoai
    ),
    "rotary": Work(_ROTATED, partial(_our_rotary, True), partial(_rotary, True)),
    "rotary-interleaved": Work(_ROTATED, partial(_our_rotary, False), partial(_rotary, False)),
    "rotary-norm": Work(
        f"{_ROTATED} head_weight", partial(_our_rotary, True), partial(_rotary, True)
    ),
    "fp8-static": Work(
        "x scale", lambda x, s: _to_fp8(x, scale=s), lambda x, s: (x / s).clamp(-448, 448).to(FP8)
    ),
    "fp8-token": Work("x", _to_fp8, _fp8),
    "fp8-group": Work("x", partial(_to_fp8, group=128), partial(_fp8, group=128)),
    "int8-token": Work("x", _to_int8, _int8),
    "int8-zero-point": Work("x", partial(_to_int8, zero_point=True), _int8_with_zeros),
    "rms_norm-fp8": Work(
        "x weight", lambda x, w: _to_fp8(x, norm_weight=w), lambda x, w: _fp8(_norm(x, w))
    ),
    "rms_norm-add-fp8-group": Work(
        "x x weight",
        lambda x, r, w: (*_to_fp8(x, group=128, norm_weight=w, residual=r), r),
        lambda x, r, w: _fp8(_add_norm(x, r, w)[0], 128),
    ),
    "silu-fp8-group": Work(
        "gate_up",
        partial(_to_fp8, group=128, activation="silu"),
        lambda x: _fp8(_silu_and_mul(x), 128),
    ),
    "hadamard": Work("x", ops.hadamard_transform, _hadamard),
    "vllm-silu_and_mul": Work("gate_up", partial(_into, vllm.silu_and_mul), _silu_and_mul),
    "vllm-gelu_and_mul": Work(
        "gate_up", partial(_into, vllm.gelu_and_mul), partial(_gated, functional.gelu)
    ),
    "vllm-gelu_new": Work("x", partial(_into, vllm.gelu_new), _gelu_tanh),
    "vllm-fp8-tensor": Work("x", _per_tensor, partial(_fp8, group=TOKENS * HIDDEN)),
    "vllm-nvfp4": Work("x global_scale", _swizzled, _nvfp4),
    "vllm-silu-nvfp4-experts": Work(
        "gate_up global_scales starts", _experts, lambda x, g, _: _nvfp4(_silu_and_mul(x), g[0])
    ),
    "vllm-fp8-packed": Work("x", _packed, partial(_fp8, group=128, power_of_two=True)),
    "vllm-permute_cols": Work("x order", vllm.permute_cols, lambda x, order: x[:, order]),
    "vllm-penalties": Work("logits marks marks penalties", _our_penalized, _penalized),
    "vllm-top-k": Work(
        "logits lengths", _our_top_k, lambda x, _: x.topk(BEST, sorted=False).indices.sort().values
    ),
}
