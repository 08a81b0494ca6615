"""Writes to the KV cache. Each kernel is one template for CPUs and GPUs alike."""

from collections.abc import Iterator
from typing import Any

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import Size, ceil_div, most, round_up

_TEAM, _SPLIT_TOKENS = 256, 16
_CONVERTED_SEGMENT, _COPIED_SEGMENT = 4096, 4096


def scales(call: Call, kv_heads: int) -> dict[str, Any]:
    """A call's scales as arguments. A tensor of one serves every head."""
    tensors = {name: call[name] for name in ("k_scales", "v_scales") if call[name]}
    numbers = {name: call[name] for name in ("k_scale", "v_scale")}
    return numbers | {name: view.broadcast_to([kv_heads]) for name, view in tensors.items()}


def members_along(size: int) -> int:
    """GPU threads that share a head: eight elements each, and a power of two."""
    return 1 << min(int(ceil_div(size, 8) - 1).bit_length(), 6)


def _bad_slot(call: Call) -> dict[str, str]:
    return {"BAD_SLOT": bad_index(call.op, "slots", "-1 or a slot of the cache")}


def _by_tokens(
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
    grid, by_tokens = _by_tokens(tokens, round_up(min(kv_heads * along, 512), 32), target)
    yield Launch(
        "kv_cache/write.cc.j2",
        args={**call.args, **scales(call, kv_heads)},
        writes=call.writes,
        constants={**sizes, **by_tokens, "along": along, "skips_negatives": call.op != "write_kv"},
        faults=_bad_slot(call),
        work=kv_heads * (head_size + size),
        **grid,
    )


def _write_split(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, kv_heads, head_size), page = call["k"].shape, call["k_cache"].shape[2]
    sizes = {"kv_heads": kv_heads, "head_size": head_size, "block_size": page // head_size}
    yield Launch(
        "kv_cache/write_split.cc.j2",
        units=ceil_div(tokens, _SPLIT_TOKENS) * kv_heads,
        args={**call.args, **scales(call, kv_heads), "piece": None},
        writes=call.writes,
        constants={**sizes, "tokens": _SPLIT_TOKENS},
        faults=_bad_slot(call),
        work=2 * _SPLIT_TOKENS * head_size,
        team=team_for(_SPLIT_TOKENS * head_size),
        scratch=_SPLIT_TOKENS * (2 * (DTYPES[call["k_cache"].dtype].size * head_size + 16) + 8),
    )


def _write_scaled_latent(call: Call, target: Target) -> Iterator[Launch]:
    tokens, width = call["latent"].shape
    grid, by_tokens = _by_tokens(tokens, width // 8, target)
    yield Launch(
        "kv_cache/write_scaled_latent.cc.j2",
        args=call.args,
        writes=call.writes,
        constants={**by_tokens, "block_size": call["cache"].shape[1]},
        faults=_bad_slot(call),
        work=2 * width,
        **grid,
    )


def _convert(call: Call, target: Target) -> Iterator[Launch]:
    blocks, width = call["source"].shape
    yield Launch(
        "kv_cache/convert.cc.j2",
        units=blocks * ceil_div(width, _CONVERTED_SEGMENT),
        args={name: call[name] for name in ("source", "destination", "scale")},
        writes=call.writes,
        constants={"segment": _CONVERTED_SEGMENT, "code": "e5m2" if call["e5m2"] else "fp8"},
        work=_CONVERTED_SEGMENT,
        team=256,
    )


def _copy_blocks(call: Call, target: Target) -> Iterator[Launch]:
    copies = call["pairs"].shape[0]
    segments = ceil_div(most(call["k_cache"].shape[1], call["v_cache"].shape[1]), _COPIED_SEGMENT)
    found = {"pairs": call["pairs"], "chained": temporary("i32", copies)}
    yield Launch("kv_cache/find_chains.cc.j2", copies, found, ("chained",), work=256, team=128)
    yield Launch(
        "kv_cache/copy_blocks.cc.j2",
        units=(copies + 1) * segments,
        args={**call.args, **found, "segments": segments},
        writes=call.writes,
        constants={"segment": _COPIED_SEGMENT},
        faults={"BAD_BLOCK": bad_index(call.op, "pairs", "-1 or a block of the cache")},
        work=2 * _COPIED_SEGMENT,
        team=128,
    )


KERNELS = (
    Kernel("write_kv", "rows", "tuned", _write),
    Kernel("_write_rows", "rows", "tuned", _write),
    Kernel("_write_split", "rows", "tuned", _write_split),
    Kernel("_write_scaled_latent", "rows", "tuned", _write_scaled_latent),
    Kernel("_convert_cache", "rows", "tuned", _convert),
    Kernel("_copy_blocks", "rows", "tuned", _copy_blocks),
)
