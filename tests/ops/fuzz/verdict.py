"""Whether the results of a draw that was not refused are right."""

import itertools

import numpy as np
import torch
from draws import odd_value, poison, wild_indices

from kernmill._conformance import measure, prepare
from kernmill._conformance.runner import Mismatch
from kernmill.errors import ArgumentError

_NEAR = 2**14
# These indices say where to write, so equal ones race. The recurrent ops report that.
_DESTINATIONS = ("slots", "sorted_rows")
# These are only compared or copied. Out of order they have no right result, but must do no harm.
_UNJUDGED = {
    "_vertical_slash": ("verticals", "slashes", "q_lens", "kv_lens"),
    "_ids_of_blocks": ("block_experts",),
    "_quantize_swizzled": ("starts",),
    "_widen_ranges": ("starts",),
}
_OUT_OF_RANGE = IndexError, ValueError, RuntimeError, ArgumentError
_ATTENTION = ("paged_attention", "_attention")


def check(draw, found):
    """`found` has the results and the written arguments, by name."""
    value = draw.args.get(draw.spoiled)
    if draw.spoil is odd_value and isinstance(value, float):
        return  # At the edges of f32's range, float64 is no guide.
    if draw.spoil is wild_indices and draw.spoiled in _UNJUDGED.get(draw.op.name, ()):
        return
    if draw.spoiled in _DESTINATIONS and "states" not in draw.args and _repeats(value):
        return
    if draw.op.name == "_ids_of_blocks" and _padding_became_a_row(draw):
        return
    if draw.op.name in _ATTENTION and not len(draw.args["q"]):  # Whatever `query_start` claims.
        assert not any(result.numel() for result in found.values())
        return
    if "query_start" in draw.args and {"out", "states"} <= set(found) and not found["out"].numel():
        unchanged = found["states"], draw.args["states"]  # Likewise.
        return torch.testing.assert_close(*unchanged, rtol=0, atol=0, equal_nan=True)
    _check(draw, found)


@np.errstate(all="ignore")
def _check(draw, found):
    if not draw.spoiled or draw.spoil not in (poison, wild_indices):
        _compare(draw, found, _answers(draw, draw.args))
    elif draw.args[draw.spoiled].is_floating_point():
        _check_poisoned(draw, found)
    else:
        _check_wild(draw, found)


def _repeats(indices):
    if not isinstance(indices, torch.Tensor):
        return False
    return len(indices[indices >= 0].unique()) < (indices >= 0).sum()


def _padding_became_a_row(draw):
    """Once `ids` has grown, the number that pads the blocks is a row that several of them write."""
    listed = draw.args["sorted_rows"][: draw.args["total"][0]]
    return _repeats(listed[listed < len(draw.args["ids"])])


def _answers(draw, args):
    formals = draw.op.signature.parameters  # None stands for an argument's default.
    given = {n: v for n, v in args.items() if v is not None or n in draw.sound}
    given |= {n: formals[n].default for n in draw.op.scalars if given.get(n, 0) is None}
    if isinstance(given.get(draw.spoiled), int):  # An entry built for True also takes 1, and so on.
        is_flag = isinstance(formals[draw.spoiled].default, bool)
        given[draw.spoiled] = (bool if is_flag else int)(given[draw.spoiled])
    return prepare.answers(draw.case, {n: v for n, v in given.items() if n not in draw.op.outputs})


def _compare(draw, found, expected, among=None):
    for name, result in found.items():
        wanted = expected[name]
        if result.shape != wanted.shape:
            raise Mismatch(f"{name}: expected shape {wanted.shape}, got {result.shape}")
        judged = np.isfinite(wanted) | np.isneginf(wanted) if among is None else among[name]
        if result.dtype == torch.int32:
            judged &= np.abs(wanted) < 2**31
        if draw.op.name in _ATTENTION and draw.args.get("query_start") is not None:
            # A value of NaN reaches all of its sequence's queries, since 0 * NaN is NaN.
            for rows in itertools.starmap(slice, itertools.pairwise(draw.args["query_start"])):
                judged[rows] &= judged[rows].all()
        measure.compare(name, result[torch.as_tensor(judged)], wanted[judged], draw.case.bound)


def _check_poisoned(draw, found):
    """The rows that the poison has no part in are right."""
    sound, expected = _answers(draw, draw.sound), _answers(draw, draw.args)
    same = {name: expected[name] == sound[name] for name in found}
    rows = {name: s & s.all(-1, keepdims=True) for name, s in same.items()}
    is_clean = draw.args[draw.spoiled].float().isfinite().numpy()
    for clean in is_clean[..., None], is_clean.all(-1, keepdims=True):
        for own in (own for own in rows.values() if own.shape[:-1] == clean.shape[:-1]):
            own &= clean
    if draw.args.get("sparse_stride"):  # A hidden value has a share of 0, and 0 * NaN is NaN.
        dense = [_answers(draw, args | {"sparse_stride": 0}) for args in (draw.sound, draw.args)]
        rows["out"] &= (dense[0]["out"] == dense[1]["out"]).all(-1, keepdims=True)
    # Without keys, attention's reference never looks at these.
    if draw.spoiled in ("sinks", "v_scales") and "out" in rows:
        rows["out"] &= expected["out"].any(-1, keepdims=True)
    _compare(draw, found, expected, rows)


def _check_wild(draw, found):
    """An index that is not refused is in range, was not needed, or means padding or nothing."""
    indices, sound = draw.args[draw.spoiled], draw.sound[draw.spoiled]
    is_same, changed = indices == sound, indices[indices != sound]
    readings = [sound.where(is_same, indices.clamp(-1, _NEAR))]
    if not ((changed >= -1) & (changed < _NEAR)).all():
        readings += sound, sound.where(is_same, -1)
    failures = []
    for reading in readings:
        try:
            return _compare(draw, found, _answers(draw, draw.args | {draw.spoiled: reading}))
        except Mismatch as why:
            failures.append(why)
        except _OUT_OF_RANGE as why:  # The reference meets it, but a kernel need not.
            failures.append(why)
            if len(readings) == 1:
                readings += sound, sound.where(is_same, -1)
    raise ExceptionGroup("no reading of the indices gives this result", failures)
