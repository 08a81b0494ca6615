"""Launches the GEMVs that read an engine's weight where it lies."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.compat.gemm.repack import gguf_constants
from kernmill.templates.kernel import Call, Launch, bad_index, sole_kernels
from kernmill.templates.symbolic import ceil_div

_SCALE_BLOCK = 128


def _launch(call: Call, unit_rows: int, team: int, **constants: Any) -> Launch:
    n, k = call["out"].shape[-1], call["x"].shape[-1]
    return Launch(
        f"compat/gemm/{call.op.removeprefix('_')}.cc.j2",
        units=call["out"].rows * ceil_div(n, unit_rows),
        args=call.tensors(),
        writes=("out",),
        constants={"n": n, "k": k, "unit_rows": unit_rows, **constants},
        work=unit_rows * k,
        team=team,
    )


def _byte_gemv(call: Call, target: Target) -> Iterator[Launch]:
    (row_blocks, groups, _), n = call["scales"].shape, call["weight"].shape[0]
    height = n if row_blocks == 1 else 1 if row_blocks == n else _SCALE_BLOCK
    scaling = {"height": height, "groups": groups, "x_groups": call["x_scale"].shape[1]}
    yield _launch(call, 4, 128, block=_SCALE_BLOCK, **scaling)


def _gguf_gemv(call: Call, target: Target) -> Iterator[Launch]:
    launch = _launch(call, 4, 64, choices=call["out"].shape[1], **gguf_constants(call["type"]))
    yield replace(launch, faults={"BAD_ID": bad_index(call.op, "ids", "-1 or the id of an expert")})


def _int4_gemv(call: Call, target: Target) -> Iterator[Launch]:
    group = call["x"].shape[1] // call["scales"].shape[0]
    run = math.gcd(group, 128 if target.device == "cpu" else 16)
    yield _launch(call, 32, 256, source=call["source"], group=group, run=run)


KERNELS = sole_kernels("rows", _byte_gemv, _gguf_gemv) + sole_kernels("columns", _int4_gemv)
