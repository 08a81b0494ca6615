"""Sizes the CPU's vector kernel."""

from kernmill.targets import Target
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up


def skeleton(shape: Shape, target: Target) -> Skeleton:
    widths = round_up(shape.head_size, 8) + round_up(shape.value_size, 8)
    if not shape.mixed:  # All heads of a key lie together, so one thread streams through them.
        scratch = 4 * shape.heads * (widths + 16)
        return Skeleton("attention/cpu.cc.j2", shape.group, shape.kv_heads, scratch=scratch)
    rows, keys = 96, 32
    scratch = 4 * ((rows + keys) * widths + rows * (keys + 16))
    return Skeleton("attention/cpu.cc.j2", rows, scratch=scratch, constants=(("keys", keys),))
