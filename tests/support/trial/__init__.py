"""A plug-in that uses all of `kernmill.extend`, and the names that templates are promised."""

from __future__ import annotations

import torch

import kernmill as km
from kernmill import extend, ops


def _rules(sizes):
    if sizes["repeat"] < 1:
        raise km.ArgumentError(f"repeat: expected at least 1, got {sizes['repeat']}")
    return {"copies": sizes["repeat"]}


@extend.op(
    types={"table": "T[rows,width]", "ids": "index[tokens]", "seen": "i32[tokens]"},
    results={"out": "T[tokens, copies, width]", "peak": "f32[tokens]"},
    dynamic=("tokens", "rows"),
    writes="seen",
    rules=_rules,
)
def lookup(table, ids, seen, *, repeat: int = 1, gain: float = 1.0):
    rows = table[ids].float()
    seen += 1
    scaled = gain * torch.tanh(rows) * rows.amax(-1, keepdim=True).exp().sqrt()
    return scaled[:, None].repeat(1, repeat, 1).to(table.dtype), rows.amax(-1)


@extend.kernel(lookup)
def narrow(table, ids, seen, repeat, gain, out, peak, target):
    if table.shape[1] > 8:
        raise km.UnsupportedError(f"needs at most 8 columns on {target.device}")
    yield extend.Launch("missing.cc.j2", units=1)


@extend.kernel(lookup)
def two_passes(table, ids, seen, repeat, gain, out, peak):
    (tokens, _, width), factors = out.shape, extend.temporary("f32", ids.size)
    yield extend.Launch(
        "parts/peak.cc.j2",
        units=tokens,
        args={"table": table, "ids": ids, "peak": peak, "factors": factors, "half": 0.5},
        writes=("peak", "factors"),
        constants={"width": width},
        faults={"BAD_ID": "ids: expected -1 or a row of table"},
        team=64,
        scratch=4,
    )
    named = {"table": table, "ids": ids, "seen": seen, "gain": gain, "out": out}
    yield extend.Launch(
        "parts/spread.cc.j2",
        units=extend.ceil_div(tokens, 2),
        args={**named, "factors": factors, "tokens": tokens},
        constants={"width": width, "repeat": repeat},
    )


@extend.kernel(ops.rms_norm, device="cpu")
def scalar_norm(x, weight, eps, out):
    if x.dtype != "f32" or weight is None:
        raise km.UnsupportedError("needs f32 and a weight")
    yield extend.Launch("parts/norm.cc.j2", units=x.rows, constants={"last": len(x.shape) - 1})
