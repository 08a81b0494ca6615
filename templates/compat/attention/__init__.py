"""Engines' own layouts of the KV cache, and their lists for sparse attention."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch, bad_index, sole_kernels, team_for
from kernmill.templates.kv_cache import bad_slot, by_tokens, scales
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import ceil_div, most

_SPLIT_TOKENS = 16
_SEGMENT = 4096  # The elements of a block that a unit converts or copies.


def _write_split(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, kv_heads, head_size), page = call["k"].shape, call["k_cache"].shape[2]
    sizes = {"kv_heads": kv_heads, "head_size": head_size, "block_size": page // head_size}
    yield call.launch(
        "compat/attention/write_split.cc.j2",
        ceil_div(tokens, _SPLIT_TOKENS) * kv_heads,
        args={**scales(call, kv_heads), "chunk": None},
        constants={**sizes, "tokens": _SPLIT_TOKENS},
        faults=bad_slot(call),
        work=2 * _SPLIT_TOKENS * head_size,
        team=team_for(_SPLIT_TOKENS * head_size),
        scratch=_SPLIT_TOKENS * (2 * (DTYPES[call["k_cache"].dtype].size * head_size + 16) + 8),
    )


def _write_scaled_latent(call: Call, target: Target) -> Iterator[Launch]:
    tokens, width = call["latent"].shape
    grid, constants = by_tokens(tokens, width // 8, target)
    constants["block_size"] = call["cache"].shape[1]
    template = "compat/attention/write_scaled_latent.cc.j2"
    yield call.launch(template, constants=constants, faults=bad_slot(call), work=2 * width, **grid)


def _convert_cache(call: Call, target: Target) -> Iterator[Launch]:
    blocks, width = call["source"].shape
    yield call.launch(
        "compat/attention/convert.cc.j2",
        blocks * ceil_div(width, _SEGMENT),
        args={"e5m2": None},
        constants={"segment": _SEGMENT, "code": "e5m2" if call["e5m2"] else "fp8"},
        work=_SEGMENT,
        team=256,
    )


def _copy_blocks(call: Call, target: Target) -> Iterator[Launch]:
    copies = call["pairs"].shape[0]
    segments = ceil_div(most(call["k_cache"].shape[1], call["v_cache"].shape[1]), _SEGMENT)
    found = {"pairs": call["pairs"], "chained": temporary("i32", copies)}
    yield Launch(
        "compat/attention/find_chains.cc.j2", copies, found, ("chained",), work=256, team=128
    )
    yield call.launch(
        "compat/attention/copy_blocks.cc.j2",
        (copies + 1) * segments,
        args={**found, "segments": segments},
        constants={"segment": _SEGMENT},
        faults={"BAD_BLOCK": bad_index(call.op, "pairs", "-1 or a block of the cache")},
        work=2 * _SEGMENT,
        team=128,
    )


def _vertical_slash(call: Call, target: Target) -> Iterator[Launch]:
    yield call.launch(
        "compat/attention/vertical_slash.cc.j2",
        ceil_div(call["block_count"].size, 1 if target.is_cpu else 64),
        args={"causal": None},
        constants={"causal": call["causal"]},
        faults={
            "BAD_COUNT": bad_index(call.op, "counts", "0 to the length of a head's list"),
            "NO_ROOM": f"{call.op}: block_offset: expected room for all of a row's blocks",
        },
        work=1024,
        team=64,
    )


KERNELS = sole_kernels("rows", _write_split, _write_scaled_latent, _convert_cache)
KERNELS += sole_kernels("rows", _copy_blocks, _vertical_slash)
