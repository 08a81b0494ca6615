"""Launches the kernel that lays out an engine's weight for the target."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernmill.runtime.weight import parse_descriptor
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.ggml import BLOCKS
from kernmill.runtime.weights.tiling import PANEL, Tiling
from kernmill.targets import Target
from kernmill.templates.gemm.plain import position
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.symbolic import ceil_div, round_up

_CHUNK_BYTES = 1024  # Of each row of a panel, in the stage.


def gguf_constants(name: str) -> dict[str, Any]:
    """For gguf.h.j2."""
    block = BLOCKS[name]
    kind = block.type(1, block.values)
    return {"type": name, "values": block.values, "size": block.size, "block": kind}


def _steps(tiling: Tiling, pitch: int) -> list[int]:
    """How far each bit of a position in a block moves in the stage."""
    places = tiling.tile(np.arange(PANEL)[:, None] * pitch + np.arange(tiling.depth)).ravel()
    return [int(places[1 << bit]) for bit in range(places.size.bit_length() - 1)]


def launches(call: Call, target: Target) -> Iterator[Launch]:
    kind, layout = parse_descriptor(call["weight"])
    part, source = kind.parts[call["part"]], call["source"]
    tiling, entries = layouts.tiling(kind, layout, part.name), kind.entries(part)
    size, run = max(part.bits // 8, 1), 16 if part.step <= 4 else 1
    chunk = min(_CHUNK_BYTES // size, round_up(entries, max(tiling.depth, run, 4)))
    pitch = chunk + 16 // size  # The rows then start in different banks.
    steps, in_byte = _steps(tiling, pitch), (8 // part.bits).bit_length() - 1
    is_tiled = source in layouts.TILINGS
    constants = {
        **{name: call[name] for name in ("source", "height", "offset")},
        **(gguf_constants(source) if source in BLOCKS else {"values": 0}),
        "part": part,
        "n": kind.shape[-2],
        "entries": entries,
        "bits": kind.field_bits(part),
        "shift": kind.low_bits if part.name == "high" and not is_tiled else 0,
        "is_signed": call["data"].dtype == "i8" and not is_tiled,
        "depth": tiling.depth,
        "chunk": chunk,
        "pitch": pitch,
        "run": run,
        "place": " + ".join(f"(position >> {bit} & 1) * {step}" for bit, step in enumerate(steps)),
        # A word's bytes are those of consecutive entries.
        "by_words": part.bits <= 8 and steps[in_byte : in_byte + 2] == [1, 2],
        "choices": call["ids"].shape[1] if call["ids"] else 0,
    }
    if is_tiled:
        theirs = layouts.tiling(kind, source, part.name)
        constants |= {"source_depth": theirs.depth, "source_position": position(theirs)}
    experts, panels = call["packed"].shape[:2]
    yield Launch(
        "compat/gemm/repack.cc.j2",
        units=experts * panels * ceil_div(entries, chunk),
        args={name: call[name] for name in ("data", "packed", "order", "factors", "ids", "sizes")},
        writes=("packed",),
        constants=constants,
        faults={
            "BAD_COLUMN": bad_index(call.op, "order", "-1 or a column"),
            "BAD_SCALE": bad_index(call.op, "data", "a scale of 0 or more"),
        },
        work=PANEL * chunk,
        team=256 if chunk >= 256 else 64,
        scratch=PANEL * pitch * size,
    )
