"""Whether the results of a draw that was not refused are right."""

import numpy as np
import torch
from draws import odd_value, poison, wild_indices

from kernmill._conformance import measure, prepare
from kernmill._conformance.runner import Mismatch

_NEAR = 2**20
# These indices say where to write, so equal ones race.
_DESTINATIONS = ("slots", "slot_table", "sorted_rows")


def check(draw, found):
    """`found` has the results and the written arguments, by name."""
    with np.errstate(all="ignore"):
        if draw.spoil is odd_value and isinstance(draw.args[draw.spoiled], float):
            return  # At the edges of f32's range, float64 is no guide.
        if any(_repeats(draw.args.get(name)) for name in _DESTINATIONS if name == draw.spoiled):
            return
        if draw.spoiled and draw.args[draw.spoiled] is not draw.sound.get(draw.spoiled):
            if draw.spoil is poison or (draw.spoil is wild_indices and _is_float(draw)):
                return _check_poisoned(draw, found)
            if draw.spoil is wild_indices:
                return _check_wild(draw, found)
        _compare(draw, found, _answers(draw, draw.args))


def _is_float(draw):
    return draw.args[draw.spoiled].is_floating_point()


def _repeats(indices):
    if not isinstance(indices, torch.Tensor):
        return False
    return len(indices[indices >= 0].unique()) < (indices >= 0).sum()


def _answers(draw, args):
    return prepare.answers(draw.case, {n: v for n, v in args.items() if n not in draw.op.outputs})


def _compare(draw, found, expected, among=None):
    for name, result in found.items():
        wanted = expected[name]
        judged = np.isfinite(wanted) | np.isneginf(wanted) if among is None else among[name]
        if result.shape != wanted.shape:
            raise Mismatch(f"{name}: expected shape {wanted.shape}, got {result.shape}")
        measure.compare(name, result[torch.as_tensor(judged)], wanted[judged], draw.case.bound)


def _check_poisoned(draw, found):
    """The rows that the poison has no part in are right."""
    sound, expected = _answers(draw, draw.sound), _answers(draw, draw.args)
    same = {name: expected[name] == sound[name] for name in found}
    rows = {name: s & s.all(-1, keepdims=True) for name, s in same.items()}
    _compare(draw, found, expected, rows)


def _check_wild(draw, found):
    """An index out of range that is not refused was not needed, or is padding to this op."""
    indices, sound = draw.args[draw.spoiled], draw.sound[draw.spoiled]
    changed = indices[indices != sound]
    if ((changed >= -1) & (changed < _NEAR)).all():
        try:
            expected = _answers(draw, draw.args)
        except IndexError:
            pass
        else:
            return _compare(draw, found, expected)
    try:
        _compare(draw, found, _answers(draw, draw.sound))
    except Mismatch:
        padded = sound.where(indices == sound, -1)
        _compare(draw, found, _answers(draw, draw.args | {draw.spoiled: padded}))
