"""Random calls: a conformance case's arguments, resized, spoiled in one way, and laid out anew.

Nothing here changes a static size or an option on purpose, so a case's draws share its artifact.
"""

import itertools
import math
import random

import numpy as np
import torch

from kernmill._conformance import prepare
from kernmill._conformance.cases.common import Named, gap
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.specs import OPS
from kernmill.runtime.dtypes import TensorType

SIZES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129, 257)
FAR = (-2, -(2**31), 2**31 - 1, 2**31 - 17, 2**30, 2**24)
FAR_IN_64_BITS = (2**31, 2**32, 2**32 + 1, 2**32 - 1, -(2**32), 2**60, 2**63 - 1, -(2**63))
ODD_INTEGERS = (0, -1, 1, 2, 2**30, 2**31 - 1, 2**31, 2**64)
ODD_FLOATS = (0.0, -1.0, 1e-50, 1e-38, 3e38, 1e39, math.nan, math.inf)
ODD_VALUES = (None, True, 1, 2.5, "", "silu", [], [1], {}, 1j, b"x", ..., np.ones(2), torch.ones(2))
DTYPES = (torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)
# Integers that are not indices.
_NUMBERS = ("qweight", "qzeros", "zero", "x_zero", "codes", "zeros", "sums", "data")
_ROW_SIZES = ("rows", "tokens", "batch", "seqs", "copies", "width", "key_bytes")


class Draw:
    """`sound` is the call before it was spoiled, and `args` the one to make."""

    def __init__(self, case, seed):
        self.case, self.op, self.seed = case, OPS[case.op], seed
        self.random = random.Random(f"{case} {seed}")
        self.may_fail, self.steps = False, []
        torch.manual_seed(self.random.getrandbits(32))
        self.args = self._start()
        if self.random.random() < 0.6:
            self._resize()
        self.sound = dict(self.args)
        self.spoil, self.spoiled = SPOILERS[seed % len(SPOILERS)], None
        if self.spoil is not alias:
            self.spoil(self)
        for name in self.tensors():
            self.args[name] = self._laid_out(name, self.args[name])
        if self.spoil is alias:
            alias(self)

    def __str__(self):
        shapes = (f"{name}{list(self.args[name].shape)}" for name in self.tensors())
        return f"--seed {self.seed}: {'; '.join([' '.join(shapes), *self.steps])}"

    @property
    def written(self):
        return [name for name in self.tensors() if name in (*self.op.writes, *self.op.outputs)]

    def tensors(self, wanted=lambda tensor: True):
        return [n for n, v in self.args.items() if isinstance(v, torch.Tensor) and wanted(v)]

    def change(self, name, value, how):
        self.args[name], self.spoiled = value, name
        self.steps.append(f"{name} {how}")

    def _start(self):
        case = self.case._replace(strided=False, args=tuple(map(self._batches, self.case.args)))
        args = self.random.choice(list(case.calls()))
        types = prepare.result_types(case.op, args)
        for name in (name for name in self.op.outputs if name in types):
            if self.random.random() < 0.7:
                args[name] = torch.ones(types[name].shape, dtype=torch_dtype(types[name].dtype))
        return args

    def _batches(self, given):
        """Other sequences for attention, in place of a case's."""
        if not isinstance(given, Named):
            return given
        lengths = self.random.choices((*SIZES, 520), k=self.random.randint(1, 5))
        if not isinstance(given[0][0], tuple):
            return [lengths]
        counts = (self.random.choice(SIZES[:-2]) for _ in lengths)
        return [[(count, count + length) for count, length in zip(counts, lengths, strict=True)]]

    def _resize(self):
        """Picks rows anew, the same ones in every tensor that has them."""
        axes = {
            (name, axis): label
            for name in self.tensors()
            for axis, label in enumerate(self._labels(name))
            if str(label).rstrip("0123456789") in _ROW_SIZES
        }
        if not axes or "block_table" in self.args or self.op.name in _RIGID:
            return
        label = self.random.choice(sorted(set(axes.values())))
        labels = {label, "tokens", "seqs"} if self.op.name == "_split_attention" else {label}
        places = [place for place in axes if axes[place] in labels]
        old = self.args[places[0][0]].shape[places[0][1]]
        packed = "query_start" in self.args
        if not old or (packed and label != "tokens"):
            return
        picks = torch.randint(old, (self.random.choice(SIZES),))
        for name, axis in places:
            self.args[name] = self.args[name].index_select(axis, picks)
        if packed:
            cuts = torch.randint(len(picks) + 1, self.args["query_start"].shape).sort().values
            cuts[0], cuts[-1] = 0, len(picks)
            self.args["query_start"] = cuts.int()
        elif "slots" in self.args:  # Two writes to one slot would race.
            slots = self.args["slots"].tolist()
            self.args["slots"][[slots.index(s) < n for n, s in enumerate(slots)]] = -1
        self.may_fail = self.op.name in _SIZED_BY_ROWS or label == "batch" or "counts" in self.args
        self.steps.append(f"{label} resized")

    def _labels(self, name):
        return self.op.generalize(name, TensorType("", self.args[name].shape)).shape

    def _laid_out(self, name, tensor):
        """The same values with other strides and offset. The gaps hold NaN or wild indices."""
        rank, chance = tensor.dim(), self.random.random()
        order, pads = list(range(rank)), [0] * (rank + 1)
        if chance > 0.3:
            order[:-1] = self.random.sample(order[:-1], len(order[:-1]))
            pads = self.random.choices((0, 0, 1, 3, 8, 16), k=rank + 1)
        if chance > 0.9 and name not in (*self.op.pinned, *self.written):
            self.random.shuffle(order)  # So it has to be copied.
        strides, reach = [0] * rank, 1
        for axis in reversed(order):
            strides[axis], reach = reach, reach * (tensor.shape[axis] + pads[axis])
        last = sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
        size = pads[-1] + last + 1 if tensor.numel() else 0
        storage = torch.full((size,), gap(tensor.dtype), dtype=tensor.dtype)
        return storage.as_strided(tensor.shape, strides, min(pads[-1], size)).copy_(tensor)

    def elements(self, tensor):
        """A few of its flat positions, and at times all."""
        count = self.random.choice((1, 1, 1, 2, 5, tensor.numel()))
        return torch.randperm(tensor.numel())[:count]


# Ops with sizes or offsets that follow from the count of rows. They may refuse another.
_SIZED_BY_ROWS = (
    *("_align_blocks", "_expert_problems", "_fp4_linear", "_ids_of_blocks"),
    *("_ranged_linear", "_scan_in_place", "_select_rows", "_top_k_indices", "_widen_ranges"),
)
_RIGID = ("_quantize_static", "_quantize_swizzled")


def nothing(draw):
    pass


def poison(draw):
    """NaN or infinity in a tensor of floats."""
    names = draw.tensors(lambda tensor: tensor.is_floating_point() and tensor.numel())
    if names := [name for name in names if name not in draw.op.outputs]:
        name, value = draw.random.choice(names), draw.random.choice((math.nan, math.inf, -math.inf))
        values = draw.args[name].float().flatten().clone()
        values[draw.elements(values)] = value
        draw.change(name, values.view(draw.args[name].shape).to(draw.args[name].dtype), value)


def wild_indices(draw):
    """Indices far out of range, or close to the limits that the call's sizes set."""
    names = draw.tensors(lambda t: t.dtype in (torch.int32, torch.int64) and t.numel())
    numbers = (*_NUMBERS, "seeds", "offsets", "top_k") if "seeds" in names else _NUMBERS
    if not (names := [name for name in names if name not in (*draw.written, *numbers)]):
        return poison(draw)
    name, shapes = draw.random.choice(names), [draw.args[n].shape for n in draw.tensors()]
    indices = draw.args[name].flatten().clone()
    limits = [*itertools.chain(*shapes), *(math.prod(shape[:2]) for shape in shapes)]
    near = [-1, 0, draw.random.choice(limits), draw.random.choice(limits) - 1]
    near += [int(indices[draw.elements(indices)[0]]) + step for step in (-1, 1)]
    far = FAR + FAR_IN_64_BITS * (indices.dtype == torch.int64)
    indices[draw.elements(indices)] = value = draw.random.choice(draw.random.choice((near, far)))
    draw.change(name, indices.view(draw.args[name].shape), f"has {value}")
    draw.may_fail = True


def mismatch(draw):
    """A tensor of another size, rank or dtype."""
    name = draw.random.choice(draw.tensors(torch.Tensor.dim))
    tensor = draw.args[name]
    axis = draw.random.randrange(tensor.dim())
    size = draw.random.choice((0, 1, tensor.shape[axis] // 2, max(tensor.shape[axis] - 1, 0)))
    changed = [tensor.narrow(axis, 0, min(size, tensor.shape[axis]))] * 4
    changed += torch.cat([tensor, tensor], axis), tensor[None], tensor.flatten()
    changed.append(tensor.float().to(draw.random.choice(DTYPES)))
    tensor = draw.random.choice(changed)
    draw.change(name, tensor, f"mismatched, {tensor.dtype}")
    draw.may_fail = True


def odd_value(draw):
    """A Python value of the wrong type, or a scalar at the edge of its range."""
    scalars = [name for name in draw.op.scalars if name in draw.args]
    if scalars and draw.random.random() < 0.6:
        name = draw.random.choice(scalars)
        choices = ODD_INTEGERS if draw.op.scalars[name].type == "i32" else ODD_FLOATS
    else:
        name, choices = draw.random.choice(list(draw.op.signature.parameters)), ODD_VALUES
    value = draw.random.choice(choices)
    draw.change(name, value.clone() if isinstance(value, torch.Tensor) else value, f"= {value!r}")
    draw.may_fail = True


def alias(draw):
    """A written tensor in the memory of another one, or of itself."""
    if not draw.written:
        return
    name, other = draw.random.choice(draw.written), draw.random.choice(draw.tensors())
    if name == "out" and draw.op.out_may_be and draw.random.random() < 0.5:
        twin = draw.args[draw.op.out_may_be]
        draw.may_fail |= twin.stride(-1) != 1
        return draw.change(name, twin, f"is {draw.op.out_may_be}")
    a, b = draw.args[name], draw.args[other]
    draw.may_fail = True
    if name == other:
        strides = [stride * draw.random.randrange(2) for stride in a.stride()]
        return draw.change(name, a.as_strided(a.shape, strides), f"has strides {strides}")
    sizes = [t.untyped_storage().nbytes() for t in (a, b)]
    memory = torch.zeros(sum(sizes) // 8 + 2, dtype=torch.int64)
    start = draw.random.choice((0, draw.random.randint(0, sizes[1]), sizes[1] - 1, sizes[1] + 7))
    offset = max(start, 0) // a.element_size()
    moved = memory.view(a.dtype).as_strided(a.shape, a.stride(), offset).copy_(a)
    draw.args[other] = memory.view(b.dtype).as_strided(b.shape, b.stride(), b.storage_offset())
    draw.args[other].copy_(b)
    draw.change(name, moved, f"lies {start} bytes into {other}")


SPOILERS = (nothing, wild_indices, poison, wild_indices, mismatch, alias, wild_indices, odd_value)
