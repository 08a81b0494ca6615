"""Changes one argument of an adapter's good call, in guarded memory.

The outcome must be the right result, or a km.Error that names the adapter. Nothing is compiled: a
call that needs a new artifact ends in a CompileError. `--seed` and `--draws` choose the changes.
"""

import copy
import inspect
import math
import os
import random
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
from guards import Guards, no_hang
from torch.utils._pytree import tree_leaves, tree_map

import kernmill as km


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _within(tensor, room, part):
    return part(torch.ones(room, dtype=torch.int8).to(tensor.dtype)).copy_(tensor)


def _wild(tensor, rng):
    limits, wild = torch.iinfo(tensor.dtype), tensor.contiguous().clone()
    choices = [n for n in (limits.min, -2, 70_000, limits.max) if limits.min <= n <= limits.max]
    wild.view(-1)[rng.randrange(wild.numel())] = rng.choice(choices)
    return wild


ALIKE = {  # The same values.
    "gaps between elements": lambda t: _within(t, (*t.shape, 2), lambda room: room[..., 1]),
    "gaps between rows": lambda t: _within(
        t, (*t.shape[:-1], 3 + t.shape[-1]), lambda r: r[..., 3:]
    ),
    "gaps between blocks": lambda t: _within(t, (len(t), 2, *t.shape[1:]), lambda r: r[:, 1]),
    "axes reversed": lambda t: _within(
        t, t.shape[::-1], lambda r: r.permute(*range(t.dim())[::-1])
    ),
}
SPOILT = {
    "None": lambda t: None,
    "text": lambda t: "text",
    "a number": lambda t: t[(0,) * t.dim()],
    "an axis less": lambda t: t[0],
    "an axis more": lambda t: t[None],
    "bools": lambda t: t.float() > 0,
    "doubles": lambda t: t.double(),
    "meta": lambda t: t.to("meta"),
}
SMALLER = {  # These may put an index out of range.
    "a row less": lambda t: t[1:].clone(),
    "a column less": lambda t: t[..., 1:].clone(),
    "no rows": lambda t: t[:0],
    "no columns": lambda t: t[..., :0],
    "one row repeated": lambda t: t[:1].expand(t.shape),
}
_OPTIONS = [None, "text", 0, -1, -3, 1, 3, 1.5, 2**40, math.nan, [], [0, 0], [3, 5, 7]]
# Arguments whose strides say which axis is which, and those that are written before a refusal.
_BY_STRIDES = {("rms_norm_per_block_quant", "scales")}
_WRITTEN_FIRST = {"decode_attention_cpu": ("k_cache", "v_cache")}


class _Call:
    def __init__(self, name, function, writes, args):
        self.name, self.function, self.writes = name, function, writes
        self.args = inspect.signature(function).bind(*args).arguments
        self._expected = self._run({})
        assert self._expected is not None

    def _run(self, changes, late=False):
        """Gives all tensors afterwards, or None if the call is refused.

        Only a `late` refusal, of an index that a kernel meets, may follow a write.
        """
        guards = Guards()
        args = tree_map(lambda v: v if getattr(v, "is_meta", 0) else guards(v), self.args | changes)
        try:
            found, written = tensors_in((args, self.function(*args.values()))), self.writes
        except km.Error as why:
            assert str(why).startswith(f"{self.name}: ")
            found, written = None, self.writes if late else _WRITTEN_FIRST.get(self.name, ())
        guards.assert_only_wrote(*tensors_in([args.get(name) for name in written]))
        return found

    def draw(self, rng):
        """A change in words, and the check of it."""
        name, value = rng.choice(list(self.args.items()))
        if not isinstance(value, torch.Tensor) or not value.dim():
            odd = rng.choice(_OPTIONS)
            return f"{name} = {odd!r}", partial(self._run, {name: odd}, late=type(odd) is int)
        if (choice := rng.random()) < 0.3:
            how = rng.choice(list(ALIKE))
            return f"{name}: {how}", partial(self._compare, name, ALIKE[how](value))
        if choice < 0.45 and value.dtype in (torch.int32, torch.int64):
            return f"{name}: a wild index", partial(self._run, {name: _wild(value, rng)}, late=True)
        if choice < 0.55 and name not in self.writes:
            return f"{name}: rewritten after a call", partial(self._rewrite, name)
        how = rng.choice([*SPOILT, *SMALLER])
        changes = {name: (SPOILT | SMALLER)[how](value)}
        return f"{name}: {how}", partial(self._run, changes, late=how in SMALLER)

    def _compare(self, name, value):
        starts = [tensor.data_ptr() for tensor in tensors_in(self.args)]
        is_alone = starts.count(self.args[name].data_ptr()) == 1
        if (
            (found := self._run({name: value}))
            and is_alone
            and (self.name, name) not in _BY_STRIDES
        ):
            _assert_same(found, self._expected)

    def _rewrite(self, name):
        """Its second half, behind torch's back, as an engine loads a shard."""
        used = copy.deepcopy(self.args)
        self.function(*used.values())
        half = used[name].data[len(used[name]) // 2 :]
        half.copy_(used[name][torch.arange(len(half) - 1, -1, -1)])
        outcomes = []
        for args in copy.deepcopy(used), used:
            with suppress(km.Error):
                outcomes.append(tensors_in((self.function(*args.values()), args)))
        if outcomes:
            _assert_same(*outcomes)


def _assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one.double(), other.double(), atol=0, rtol=0, equal_nan=True)


def check_mutations(name, function, writes, args, seeds):
    with mock.patch.dict(os.environ, KERNMILL_JIT="0"), no_hang():
        call = _Call(name, function, writes, args)
        for seed in seeds:
            change, check = call.draw(random.Random(f"{name} {seed}"))
            try:
                check()
            except Exception as why:
                why.add_note(f"{name} with {change} (--seed {seed} --draws 1)")
                raise
