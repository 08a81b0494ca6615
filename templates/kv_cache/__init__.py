"""Writes to the KV cache. Each kernel is one template for CPUs and GPUs alike."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index
from kernmill.templates.rows import rotary_embedding
from kernmill.templates.symbolic import Size, ceil_div, round_up

_TEAM = 256


def scales(call: Call, kv_heads: int) -> dict[str, Any]:
    """A call's scales as arguments. A tensor of one serves every head."""
    tensors = {name: call[name] for name in ("k_scales", "v_scales") if call[name]}
    numbers = {name: call[name] for name in ("k_scale", "v_scale")}
    return numbers | {name: view.broadcast_to([kv_heads]) for name, view in tensors.items()}


def members_along(size: int) -> int:
    """GPU threads that share a head: eight elements each, and a power of two."""
    return 1 << min(int(ceil_div(size, 8) - 1).bit_length(), 6)


def bad_slot(call: Call) -> dict[str, str]:
    return {"BAD_SLOT": bad_index(call.op, "slots", "-1 or a slot of the cache")}


def by_tokens(
    tokens: Size, threads_per_token: int, target: Target
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launch's grid and constants, for tokens.h.j2. A block for each short token is slow."""
    on_gpu = target.device != "cpu"
    in_unit = max(1, _TEAM // threads_per_token) if on_gpu else 1
    grid = {"units": ceil_div(tokens, in_unit), "team": in_unit * threads_per_token, "brief": True}
    return grid, {"tokens": in_unit, "looks_ahead": on_gpu}


def _write(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, kv_heads, head_size), (_, block_size, _, size) = call["k"].shape, call["v_cache"].shape
    sizes = {"kv_heads": kv_heads, "head_size": head_size, "block_size": block_size}
    sizes["value_size"] = size
    along = members_along(max(head_size, size))
    grid, constants = by_tokens(tokens, round_up(min(kv_heads * along, 512), 32), target)
    yield Launch(
        "kv_cache/write.cc.j2",
        args={**call.operands(), **scales(call, kv_heads)},
        writes=call.writes,
        constants={**sizes, **constants, "along": along, "skips_negatives": call.op != "write_kv"},
        faults=bad_slot(call),
        work=kv_heads * (head_size + size),
        **grid,
    )


def _rotate_and_write(call: Call, target: Target) -> Iterator[Launch]:
    """The rotary embedding's launch, whose teams then write their token."""
    rotary = rotary_embedding(replace(call, op="rotary_embedding"))
    (write,) = _write(replace(call, op="write_kv"), target)
    yield replace(
        rotary,
        args=write.args,
        writes=call.writes,
        constants={**write.constants, **rotary.constants, "tokens": 1, "looks_ahead": False},
        faults={**rotary.faults, **write.faults},
        work=rotary.work + write.work,
        team=round_up(rotary.team, write.constants["along"]),
    )


KERNELS = (
    *(Kernel(op, "rows", "tuned", _write) for op in ("write_kv", "_write_rows")),
    Kernel("fused_rotary_embedding", "rows", "tuned", _rotate_and_write),
)
