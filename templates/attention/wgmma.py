"""Sizes Hopper's prefill kernel."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.kernel import Call, hopper, tensor_core_dtype
from kernmill.templates.symbolic import round_up

_TILE_ROWS = 128


def unmet(call: Call, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from tensor_core_dtype(call["q"])
    if call["query_start"] is None:
        yield "needs query_start: with one query a sequence, memory is the limit"
    if call["k_cache"].dtype == "fp8":
        yield "needs a 16-bit cache"


def skeleton(shape: Shape, target: Target) -> Skeleton:
    head, value = round_up(shape.head_size, 64), round_up(shape.value_size, 64)
    rule = 128 if head <= 192 and value <= 128 else 64  # As many as registers and stages allow.
    keys = tuning.choose(f"prefill: {shape}", rule, [64], tokens=4096, length=2048)
    rest, stage = 2 * _TILE_ROWS * head + 1024, 2 * keys * (head + value)
    stages = min(4, (target.shared_bytes - rest) // stage)
    return Skeleton(
        "attention/wgmma.cc.j2",
        _TILE_ROWS,
        wanted_units=target.processors,
        blocks=target.processors,
        team=384,
        scratch=rest + stages * stage,
        constants=(("keys", keys), ("stages", stages), ("resident", 1)),
    )
