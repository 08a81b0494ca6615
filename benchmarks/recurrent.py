"""The recurrent ops and the sum of experts, for both devices' benchmarks. All are in bf16."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernmill import ops

Function = Callable[..., Tensor]


class Work(NamedTuple):
    """Each contender is a function of the inputs."""

    inputs: tuple[Tensor, ...]
    ours: Function
    peers: dict[str, Function]  # The first is the reference, given f32 inputs.
    result_bytes: int  # Or of a state that is written.
    operations: int = 0

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.inputs) + self.result_bytes

    def reference(self) -> Tensor:
        return next(iter(self.peers.values()))(
            *(t.to(torch.float32, copy=True) for t in self.inputs)
        )

    def bound(self, function: Function) -> Callable[[], Tensor]:
        return partial(function, *(t.clone() for t in self.inputs))


def _randn(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _from_transformers(model: str, name: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def scan(batch: int, tokens: int, dim: int, device: str) -> Work:
    """A layer of Mamba, with 16 states a channel."""
    u, delta, z = _randn(device, 3, batch, dim, tokens)
    b, c = _randn(device, 2, batch, 1, 16, tokens)
    rates = -torch.arange(1.0, 17, device=device).repeat(dim, 1)
    d, bias = torch.ones(dim, device=device), torch.full((dim,), -4.0, device=device)

    def ours(u: Tensor, delta: Tensor, b: Tensor, c: Tensor, z: Tensor) -> Tensor:
        return ops.selective_scan(u, delta, rates, b, c, D=d, z=z, delta_bias=bias, softplus=True)

    def theirs(u: Tensor, delta: Tensor, b: Tensor, c: Tensor, z: Tensor) -> Any:
        function = _from_transformers("mamba", "mamba_selective_scan")
        return function(u, delta, rates, b[:, 0], c[:, 0], d, z, bias, delta_softplus=True)

    return Work((u, delta, b, c, z), ours, {"transformers": theirs}, u.nbytes, 6 * 16 * u.numel())


def delta_rule(batch: int, tokens: int, device: str) -> Work:
    """A layer of Qwen3-Next: 16 key heads and 32 value heads of 128."""
    (q, k), v = _randn(device, 2, batch, tokens, 16, 128), _randn(device, batch, tokens, 32, 128)
    g, beta = -torch.rand(v.shape[:3], device=device) / 4, _randn(device, *v.shape[:3]).sigmoid()
    states = torch.randn(batch, 32, 128, 128, device=device)
    name = f"torch_{'chunk' if tokens > 1 else 'recurrent'}_gated_delta_rule"

    def theirs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Any:
        q, k = (t.repeat_interleave(2, 2) for t in (q, k))
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        path = _from_transformers("qwen3_next", name)
        return path(q, k, v, g, beta, initial_state=states, **options)[0]

    ours = partial(ops.gated_delta_rule, normalize=True)
    inputs, written = (q, k, v, g, beta, states), v.nbytes + states.nbytes
    return Work(inputs, ours, {"transformers": theirs}, written, 6 * 128 * v.numel())


def kimi_delta_rule(batch: int, tokens: int, device: str) -> Work:
    """A layer of Kimi Linear: 32 heads of 128, with a decay for each channel."""
    q, k, v = _randn(device, 3, batch, tokens, 32, 128)
    g, beta = -torch.rand(v.shape, device=device) / 4, _randn(device, *v.shape[:3]).sigmoid()
    states = torch.randn(batch, 32, 128, 128, device=device)
    name = f"{'chunk' if tokens > 1 else 'recurrent'}_kimi_delta_attention"

    def theirs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Any:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        path = _from_transformers("kimi_linear", name)
        return path(q, k, v, g, beta, initial_state=states, **options)[0]

    ours = partial(ops.gated_delta_rule, normalize=True)
    inputs, written = (q, k, v, g, beta, states), v.nbytes + states.nbytes
    return Work(inputs, ours, {"transformers": theirs}, written, 6 * 128 * v.numel())


def mamba2(tokens: int, device: str) -> Work:
    """A layer of Nemotron-H 8B: 128 heads of 64, with 8 groups of 128 states."""
    x, (b, c) = _randn(device, 1, tokens, 128, 64), _randn(device, 2, 1, tokens, 8, 128)
    steps = torch.rand(1, tokens, 128, device=device) / 10
    rates, d = -torch.arange(1.0, 129, device=device) / 8, torch.ones(128, device=device)

    def ours(x: Tensor, steps: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return ops.gated_delta_rule(c, b, x, steps * rates, steps, scale=1.0, erase=False, D=d)

    def theirs(x: Tensor, steps: Tensor, b: Tensor, c: Tensor) -> Any:
        return _from_transformers("nemotron_h", "mamba2_chunk_scan")(x, steps, rates, b, c, 128, d)

    return Work((x, steps, b, c), ours, {"transformers": theirs}, x.nbytes, 4 * 128 * x.numel())


def conv(tokens: int, device: str) -> Work:
    """Qwen3-Next's 8,192 channels, with a width of 4 and SiLU."""
    x, weight = _randn(device, 1, tokens, 8192), _randn(device, 8192, 4)

    def shifted(x: Tensor, weight: Tensor) -> Tensor:
        padded, taps = functional.pad(x, (0, 0, 3, 0)).float(), weight.T.contiguous()
        y: Any = sum(padded[:, i : i + tokens] * taps[i] for i in range(4))
        return functional.silu(y).to(x.dtype)

    def conv1d(x: Tensor, weight: Tensor) -> Tensor:
        y = functional.conv1d(x.mT, weight[:, None], padding=3, groups=len(weight))
        return functional.silu(y[..., :tokens]).mT

    ours, peers = partial(ops.causal_conv1d, activation="silu"), {"sum": shifted, "conv1d": conv1d}
    return Work((x, weight), ours, peers, x.nbytes)


def moe_sum(tokens: int, device: str) -> Work:
    x, peers = _randn(device, tokens, 8, 4096), {"sum": lambda x: x.sum(1)}
    return Work((x,), ops.sum_experts, peers, x.nbytes // 8)


WORKS: dict[str, Callable[[str], Work]] = {
    "scan-2048": partial(scan, 1, 2048, 5120),
    "scan-2048-small": partial(scan, 1, 2048, 1536),
    "delta-rule-2048": partial(delta_rule, 1, 2048),
    "delta-rule-step32": partial(delta_rule, 32, 1),
    "kimi-delta-rule-512": partial(kimi_delta_rule, 1, 512),
    "kimi-delta-rule-step32": partial(kimi_delta_rule, 32, 1),
    "mamba2-512": partial(mamba2, 512),
    "conv1d-2048": partial(conv, 2048),
    "moe_sum-2048": partial(moe_sum, 2048),
}
