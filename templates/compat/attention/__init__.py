"""Engines' own layouts of the KV cache, and their lists for sparse attention."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.kv_cache import bad_slot, by_tokens, scales
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import ceil_div, most

_SPLIT_TOKENS = 16
_CONVERTED_SEGMENT, _COPIED_SEGMENT = 4096, 4096


def _write_split(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, kv_heads, head_size), page = call["k"].shape, call["k_cache"].shape[2]
    sizes = {"kv_heads": kv_heads, "head_size": head_size, "block_size": page // head_size}
    yield Launch(
        "compat/attention/write_split.cc.j2",
        units=ceil_div(tokens, _SPLIT_TOKENS) * kv_heads,
        args={**call.args, **scales(call, kv_heads), "chunk": None},
        writes=call.writes,
        constants={**sizes, "tokens": _SPLIT_TOKENS},
        faults=bad_slot(call),
        work=2 * _SPLIT_TOKENS * head_size,
        team=team_for(_SPLIT_TOKENS * head_size),
        scratch=_SPLIT_TOKENS * (2 * (DTYPES[call["k_cache"].dtype].size * head_size + 16) + 8),
    )


def _write_scaled_latent(call: Call, target: Target) -> Iterator[Launch]:
    tokens, width = call["latent"].shape
    grid, constants = by_tokens(tokens, width // 8, target)
    yield Launch(
        "compat/attention/write_scaled_latent.cc.j2",
        args=call.args,
        writes=call.writes,
        constants={**constants, "block_size": call["cache"].shape[1]},
        faults=bad_slot(call),
        work=2 * width,
        **grid,
    )


def _convert(call: Call, target: Target) -> Iterator[Launch]:
    blocks, width = call["source"].shape
    yield Launch(
        "compat/attention/convert.cc.j2",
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
    yield Launch(
        "compat/attention/find_chains.cc.j2", copies, found, ("chained",), work=256, team=128
    )
    yield Launch(
        "compat/attention/copy_blocks.cc.j2",
        units=(copies + 1) * segments,
        args={**call.args, **found, "segments": segments},
        writes=call.writes,
        constants={"segment": _COPIED_SEGMENT},
        faults={"BAD_BLOCK": bad_index(call.op, "pairs", "-1 or a block of the cache")},
        work=2 * _COPIED_SEGMENT,
        team=128,
    )


def _vertical_slash(call: Call, target: Target) -> Iterator[Launch]:
    yield Launch(
        "compat/attention/vertical_slash.cc.j2",
        units=ceil_div(call["block_count"].size, 1 if target.device == "cpu" else 64),
        args={name: value for name, value in call.args.items() if name != "causal"},
        writes=call.writes,
        constants={"causal": call["causal"]},
        faults={
            "BAD_COUNT": bad_index(call.op, "counts", "0 to the length of a head's list"),
            "NO_ROOM": f"{call.op}: block_offset: expected room for all of a row's blocks",
        },
        work=1024,
        team=64,
    )


KERNELS = (
    Kernel("_write_split", "rows", "tuned", _write_split),
    Kernel("_write_scaled_latent", "rows", "tuned", _write_scaled_latent),
    Kernel("_convert_cache", "rows", "tuned", _convert),
    Kernel("_copy_blocks", "rows", "tuned", _copy_blocks),
    Kernel("_vertical_slash", "rows", "tuned", _vertical_slash),
)
