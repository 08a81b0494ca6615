"""Cases of several ops that the compiler fuses, and of plain torch ops that it raises or prints.

A group's function takes the ops as its first argument: kernmill's, or their float64 references.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernmill import ops
from kernmill._conformance import measure, prepare, reference
from kernmill._conformance.cases.common import BF16, F16, F32, INT4, Args, randn, weight
from kernmill._conformance.reference.common import TOLERANCE
from kernmill._conformance.trial import Trial
from kernmill._jit import compiled
from kernmill.compiler.frontend.function import Function, parameter
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.runtime.dtypes import TensorType, short_name
from kernmill.runtime.weight import Weight
from kernmill.targets import Target

_TOKENS = 5, 1, 70


class Group(NamedTuple):
    function: Callable[..., Tensor]
    make: Callable[[torch.dtype, int], tuple[Args, Args]]  # Those by token, and the others.
    dtype: torch.dtype
    written: tuple[str, ...] = ()

    @property
    def op(self) -> str:
        return self.function.__name__

    def __str__(self) -> str:
        return f"{self.op}-{str(self.dtype).removeprefix('torch.')}"

    def trials(self, target: Target) -> Iterator[Trial]:
        for tokens in _TOKENS:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                by_token, others = self.make(self.dtype, tokens)
            given = by_token | others
            exact = {name: torch.from_numpy(measure.exact(value)) for name, value in given.items()}
            answers = {"out": self.function(_References(), **exact)}
            answers |= {name: exact[name] for name in self.written}
            formals = tuple(parameter(n, _type(v, n in by_token), target) for n, v in given.items())
            function = Function(self.op, formals, len(formals), partial(self.function, ops))
            artifact = compiled.artifact_of(read(function, trace(function, target)), target)
            expected = {name: measure.exact(value) for name, value in answers.items()}
            checked = {"out": short_name(self.dtype)}, [*self.written], expected
            yield prepare.trial_of(artifact, self.op, given, *checked, TOLERANCE[self.dtype])


def _type(value: Any, is_by_token: bool) -> Any:
    if isinstance(value, Weight):
        return value._type
    return TensorType(
        short_name(value.dtype), ("tokens", *value.shape[1:]) if is_by_token else (*value.shape,)
    )


class _References:
    def __getattr__(self, op: str) -> Callable[..., Any]:
        def call(*args: Tensor, **options: Tensor) -> Any:
            named = {name: value.numpy() for name, value in options.items()}
            result = getattr(reference, op)(*(value.numpy() for value in args), **named)
            return None if result is None else torch.from_numpy(result)

        return call


def fused_mlp(ops: Any, x: Tensor, gain: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return x + ops.linear(ops.silu_and_mul(ops.linear(ops.rms_norm(x, gain), gate_up)), down)


def fused_geglu(ops: Any, x: Tensor, gain: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = ops.linear(x, gate_up).chunk(2, -1)
    return x + gain * ops.linear(functional.gelu(gate) * up, down)


def _mlp(dtype: torch.dtype, tokens: int) -> tuple[Args, Args]:
    weights = {"gate_up": weight(dtype, (160, 128), INT4), "down": weight(dtype, (128, 80), None)}
    return {"x": randn(dtype, tokens, 128)}, {"gain": randn(dtype, 128), **weights}


def fused_rotary(
    ops: Any, qkv: Tensor, slots: Tensor, angles: Tensor, gains: Tensor, cache: Tensor
) -> Tensor:
    q, k, v = qkv.clone().split([4, 2, 2], 1)
    ops.rotary_embedding(slots, q, k, angles, q_weight=gains[0], k_weight=gains[1])
    ops.write_kv(k, v, cache[0], cache[1], slots)
    return q


def _rotary(dtype: torch.dtype, tokens: int) -> tuple[Args, Args]:
    by_token = {"qkv": randn(dtype, tokens, 8, 64), "slots": torch.randperm(80)[:tokens]}
    return by_token, {
        "angles": randn(F32, 80, 64),
        "gains": randn(dtype, 2, 64),
        "cache": randn(dtype, 2, 5, 16, 2, 64),
    }


def plain_attention(ops: Any, x: Tensor, gain: Tensor, qkv: Tensor) -> Tensor:
    """As GPT-2 writes it."""
    heads = functional.layer_norm(x, gain.shape, gain) @ qkv
    q, k, v = heads.unflatten(1, (3, 2, 64)).movedim(0, 2)
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def _attention(dtype: torch.dtype, tokens: int) -> tuple[Args, Args]:
    return {"x": randn(dtype, tokens, 96)}, {
        "gain": randn(dtype, 96),
        "qkv": randn(dtype, 96, 384, scale=0.07),
    }


def plain_sampling(ops: Any, logits: Tensor) -> Tensor:
    return logits.softmax(1).topk(40).values.cumsum(1)


def _logits(dtype: torch.dtype, tokens: int) -> tuple[Args, Args]:
    return {"logits": randn(dtype, min(tokens, 3), 2100, scale=3)}, {}


_GROUPS = (
    Group(fused_mlp, _mlp, BF16),
    Group(fused_geglu, _mlp, F16),
    Group(fused_rotary, _rotary, BF16, written=("cache",)),
    Group(plain_attention, _attention, F16),
    Group(plain_sampling, _logits, F32),
)
BY_NAME = {str(group): group for group in _GROUPS}
