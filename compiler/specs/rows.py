"""Ops that treat each row by itself: norms, activations, rotary embedding and Hadamard."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, _unknown

_ROW = "T[..., hidden]"
_LONGEST_TRANSFORM = 32768


def check_choice(call: Inference, name: str, choices: Iterable[str]) -> None:
    if not isinstance(value := call.args[name], str) or value not in choices:
        raise ArgumentError(_unknown(name, value, choices))


def _rounding(dtype: torch.dtype, stepwise: bool) -> Callable[[Tensor], Tensor]:
    """What happens to an intermediate result."""
    return (lambda x: x.to(dtype).float()) if stepwise else (lambda x: x)


def _added(x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return x.float()
    total = x.float() + residual.float()
    residual.copy_(total)
    return total


def _rms_rules(call: Inference) -> None:
    if call.args["unit_offset"] and call.args["weight"] is None:
        raise ArgumentError("unit_offset: expected False without a weight, got True")


@op(results={"out": _ROW}, out_may_be="x", rules=_rms_rules, generated=True)
def rms_norm(
    x: Annotated[Tensor, _ROW],
    weight: Annotated[Tensor | None, "float[hidden]"] = None,
    *,
    eps: float = 1e-6,
    residual: Annotated[Tensor | None, _ROW, "written"] = None,
    gate: Annotated[Tensor | None, _ROW] = None,
    unit_offset: bool = False,
    stepwise: bool = False,
) -> Tensor:
    """Divide each row by its root mean square, then multiply it by `weight` and SiLU of `gate`.

    With `residual`, x is first added to that in place, and the sum is normalized. `unit_offset`
    multiplies by 1 + `weight`. `stepwise` rounds intermediate results to x's dtype.
    """
    step = _rounding(x.dtype, stepwise)
    y = step(_added(x, residual))
    y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = step(y) * (weight.float() + 1 if unit_offset else weight)
    if gate is not None:
        y = step(y) * functional.silu(gate.float())
    return y.to(x.dtype)


@op(results={"out": _ROW}, out_may_be="x")
def layer_norm(
    x: Annotated[Tensor, _ROW],
    weight: Annotated[Tensor | None, "float[hidden]"] = None,
    bias: Annotated[Tensor | None, "float[hidden]"] = None,
    *,
    eps: float = 1e-5,
    residual: Annotated[Tensor | None, _ROW, "written"] = None,
) -> Tensor:
    """Give each row a mean of 0 and a variance of 1, then multiply by `weight` and add `bias`.

    With `residual`, x is first added to that in place, and the sum is normalized.
    """
    y = _added(x, residual)
    y = rms_norm.definition(y - y.mean(-1, keepdim=True), weight, eps=eps)
    return (y if bias is None else y + bias).to(x.dtype)


def _gelu_new(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * (x * x * x))))


def _gelu_fast(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: functional.silu(x.float()),
    "gelu": lambda x: functional.gelu(x.float()),
    "gelu_tanh": lambda x: functional.gelu(x.float(), approximate="tanh"),
    "gelu_quick": lambda x: x.float() * torch.sigmoid(1.702 * x.float()),
    "gelu_new": _gelu_new,  # These two are gelu_tanh, computed in x's own dtype.
    "gelu_fast": _gelu_fast,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x.float()).square(),
}


@op(
    results={"out": _ROW},
    out_may_be="x",
    rules=partial(check_choice, name="activation", choices=ACTIVATIONS),
)
def activation(x: Annotated[Tensor, _ROW], activation: str) -> Tensor:
    """Apply silu, gelu, gelu_tanh, gelu_quick, gelu_new, gelu_fast, relu or relu2 elementwise."""
    return ACTIVATIONS[activation](x).to(x.dtype)


def _gated_rules(call: Inference) -> None:
    check_choice(call, "activation", [*ACTIVATIONS, "swigluoai", "silu_clamped", "situ"])
    check_choice(call, "gate", ["first", "second", "even"])


@op(results={"out": "T[..., inner]"}, rules=_gated_rules)
def gated_activation(
    x: Annotated[Tensor, "T[..., 2*inner]"],
    activation: str = "silu",
    *,
    gate: str = "first",
    alpha: float = 1.702,
    limit: float = 7.0,
    threshold: float = 0.0,
    stepwise: bool = False,
) -> Tensor:
    """An activation of each row's gates, times its other half.

    The gates are the "first" or "second" half, or the "even" columns. "relu" is zero up to
    `threshold`. "swigluoai" gives g * sigmoid(alpha * g) * (u + 1), where the gate g is at most
    `limit` and u is within it, and "silu_clamped" gives silu(g) * u with the same bounds. "situ"
    gives 4 tanh(g / 4) * sigmoid(g) * 25 tanh(u / 25). `stepwise` rounds the activation to x's
    dtype before the product.
    """
    halves = x.unflatten(-1, (-1, 2)).unbind(-1) if gate == "even" else x.chunk(2, -1)
    gates, up = halves[::-1] if gate == "second" else halves
    if activation == "swigluoai":
        gates, up = gates.float().clamp(max=limit), up.float().clamp(-limit, limit) + 1
        gates = gates * torch.sigmoid(alpha * gates)
    elif activation == "silu_clamped":
        gates, up = functional.silu(gates.float().clamp(max=limit)), up.float().clamp(-limit, limit)
    elif activation == "situ":
        gates = 4 * torch.tanh(gates.float() / 4) * torch.sigmoid(gates.float())
        up = 25 * torch.tanh(up.float() / 25)
    elif activation == "relu":
        gates = gates.float().masked_fill(gates.float() <= threshold, 0)
    else:
        gates = ACTIVATIONS[activation](gates).float()
    return (_rounding(x.dtype, stepwise)(gates) * up).to(x.dtype)


@op(results={"out": "T[..., inner]"}, generated=True)
def silu_and_mul(x: Annotated[Tensor, "T[..., 2*inner]"]) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    gate, up = x.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(x.dtype)


def _rotary_rules(call: Inference) -> None:
    rotated, head_size = 2 * call.sizes["pairs"], call.sizes["head_size"]
    if rotated > head_size:
        raise ArgumentError(
            f"cos_sin_cache: expected at most {head_size} columns, the head size, got {rotated}"
        )
    q_weight, k_weight = call.args["q_weight"], call.args["k_weight"]
    if k_weight != (due := q_weight if call.args["k"] else None):
        raise ArgumentError(f"k_weight: expected {due}, to match q_weight and k, got {k_weight}")


@op(dynamic=("tokens", "max_positions"), rules=_rotary_rules)
def rotary_embedding(
    positions: Annotated[Tensor, "index[tokens]"],
    q: Annotated[Tensor, "T[tokens, heads, head_size]", "written"],
    k: Annotated[Tensor | None, "T[tokens, kv_heads, head_size]", "written"],
    cos_sin_cache: Annotated[Tensor, "float[max_positions, 2*pairs]", "pinned"],
    *,
    neox: bool = True,
    q_weight: Annotated[Tensor | None, "float[head_size]"] = None,
    k_weight: Annotated[Tensor | None, "float[head_size]"] = None,
    eps: float = 1e-6,
    stepwise: bool = False,
) -> None:
    """Rotate pairs of each head's leading columns, in place.

    A row of the cache holds a position's cosines, then its sines. Pair i is (i, i + pairs) if
    `neox`, else (2i, 2i + 1). With `q_weight` and `k_weight`, each head goes through `rms_norm`
    first. `stepwise` rounds each product to q's dtype. A token at position -1 is left as it is.
    """
    positions = checked(positions, cos_sin_cache.shape[0], "positions", "a row of cos_sin_cache")
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    pairs, real = cos.shape[-1], (positions >= 0)[:, None, None]
    first = slice(0, pairs) if neox else slice(0, 2 * pairs, 2)
    second = slice(pairs, 2 * pairs) if neox else slice(1, 2 * pairs, 2)
    step = _rounding(q.dtype, stepwise)
    for heads, weight in ((q, q_weight), (k, k_weight)):
        if heads is None:
            continue
        new = heads.to(torch.float32, copy=True)
        if weight is not None:
            new = step(step(rms_norm.definition(new, eps=eps)) * weight)
        x, y = new[..., first].clone(), new[..., second].clone()
        new[..., first] = step(x * cos) - step(y * sin)
        new[..., second] = step(y * cos) + step(x * sin)
        heads.copy_(torch.where(real, new, heads))


def _hadamard_rules(call: Inference) -> None:
    if (n := call.sizes["n"]).bit_count() != 1 or n > _LONGEST_TRANSFORM:
        raise ArgumentError(
            f"x: expected a last size that is a power of two up to {_LONGEST_TRANSFORM}, got {n}"
        )


@op(results={"out": "T[..., n]"}, out_may_be="x", rules=_hadamard_rules)
def hadamard_transform(x: Annotated[Tensor, "T[..., n]"]) -> Tensor:
    """Multiply each row by Sylvester's Hadamard matrix, scaled to be orthogonal."""
    y, n = x.float(), x.shape[-1]
    for _ in range(n.bit_length() - 1):
        even, odd = y[..., ::2], y[..., 1::2]
        y = torch.cat((even + odd, even - odd), -1)
    return (y * n**-0.5).to(x.dtype)
