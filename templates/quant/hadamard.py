"""The Hadamard transform, which spreads a row's outliers before it is quantized."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.symbolic import ceil_div

_TILE = 4096  # Elements of a unit, unless a row is longer.


def _passes(row_vecs: int) -> tuple[tuple[int, int], ...]:
    """The stride and radix of each pass. The first and last, which touch memory, stride far."""
    bits, found = row_vecs.bit_length() - 1, []
    for left in range(max(1, ceil_div(bits, 3)), 0, -1):
        taken = ceil_div(bits, left)
        bits -= taken
        found.append((1 << bits, 1 << taken))
    return (*found[:-2], found[-1], found[-2]) if len(found) > 2 else tuple(found)


def _hadamard_transform(call: Call, target: Target) -> Iterator[Launch]:
    n, vec_size = call["x"].shape[-1], target.lanes or 8
    row_vecs, rows = ceil_div(n, vec_size), max(1, _TILE // max(n, vec_size))
    passes = _passes(row_vecs)
    yield Launch(
        "quant/hadamard.cc.j2",
        units=ceil_div(call["x"].rows, rows),
        args={**call.args, "rows": call["x"].rows},
        writes=("out",),
        constants={"n": n, "rows": rows, "passes": passes},
        work=4 * rows * n,
        team=min(512, rows * row_vecs // max(radix for _, radix in passes)),
        scratch=4 * vec_size * rows * row_vecs * 9 // 8 if len(passes) > 1 else 0,
    )


KERNELS = (Kernel("hadamard_transform", "rows", "tuned", _hadamard_transform),)
