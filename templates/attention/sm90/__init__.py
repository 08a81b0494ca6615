"""Sizes Hopper's prefill kernel."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.config import Config, Shape
from kernmill.templates.attention.launches import shape_of
from kernmill.templates.kernel import SMS, Call, hopper, tensor_core_dtype
from kernmill.templates.symbolic import round_up


def _shares_columns(shape: Shape) -> bool:
    """MLA's accumulators need two warpgroups, and its values fit only as part of its keys."""
    fits = round_up(shape.value_size, 128) <= round_up(shape.head_size, 64)
    return shape.is_wide and shape.layout == "latent" and fits


def unmet(call: Call, target: Target) -> Iterator[str]:
    shape = shape_of(call)
    yield from hopper(target)
    yield from tensor_core_dtype(call["q"])
    if not (shape.mixed or (_shares_columns(shape) and shape.group > 32)):
        yield "needs query_start: with one query a sequence, memory is the limit"
    if shape.cache_dtype != call["q"].dtype:
        yield "needs a 16-bit cache"
    if shape.is_wide and not _shares_columns(shape):
        yield "needs heads of at most 256, unless values are the start of their keys"


def config(shape: Shape, target: Target) -> Config:
    head, value = round_up(shape.head_size, 64), round_up(shape.value_size, 64)
    if shares_columns := _shares_columns(shape):
        rows, keys, value = 64, 32, 0
    else:
        rule = 128 if head <= 192 and value <= 128 else 64  # As many as registers and stages allow.
        rows, keys = 128, tuning.choose(f"prefill: {shape}", rule, [64], tokens=4096, length=2048)
    rest, stage = 2 * rows * head + 1024, 2 * keys * (head + value)
    stages = min(4, (target.shared_bytes - rest) // stage)
    constants = {"keys": keys, "stages": stages, "resident": 1, "shares_columns": shares_columns}
    return Config(
        "attention/sm90/wgmma.cc.j2",
        rows,
        wanted_units=SMS,
        blocks=SMS,
        team=384,
        scratch=rest + stages * stage,
        constants=tuple(constants.items()),
    )
