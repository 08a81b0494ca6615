"""Quantized weights."""

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime import forks, resident
from kernmill.runtime.call import arrays
from kernmill.runtime.call.arrays import Family
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import DTYPES, TensorType, WeightType
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.decoding import values_of
from kernmill.runtime.weights.groups import Grouping, places_of
from kernmill.runtime.workers import thread_map
from kernmill.targets.host import usable_cores

_SLAB_ELEMENTS = 1 << 18
_MOST_THREADS = 12
_SLABS_A_THREAD = 16  # Each holds a few copies of one, and all those must be less than the weight.
GPU_ALIGNMENT = 16  # What a GPU loads at once. CPU kernels read from any address.
_PACKING = forks.lock()

# Gives the arrays of some of an expert's rows, as `layouts.encode` takes them.
RowSource = Callable[[int, slice], dict[str, Any]]
# Where there is a compiler: what may give a weight a layout on a device faster than NumPy.
PACKERS: list[Callable[["Weight", str, str], "Weight | None"]] = []


class _State(NamedTuple):
    layout: str
    buffers: tuple[Any, ...]
    descriptor: str  # Made once: torch.compile could not trace its making.


class Weight:
    """A quantized matrix [N, K], or a stack of them [E, N, K].

    `kernmill.quantize` and `kernmill.formats` make one. Its first use packs it, in place, in the
    layout of the target that runs it.
    """

    def __init__(self, type: WeightType, layout: str, buffers: Sequence[Any]) -> None:
        self._type = type
        self._state = _State(layout, tuple(buffers), describe(type, layout))
        self._family, facts = arrays.describe("weight", buffers[0])
        self._device = facts.device
        self._flaw = self._find_flaw()  # Not raised here: traces have fake weights.
        family = self._family.__class__.__name__
        kind = describe(type, layouts.PLAIN)
        self._key = f"{kind} {facts.device} {family} {self._flaw}"  # Hashed per call.

    @property
    def format(self) -> str:
        return self._type.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    @property
    def group(self) -> int | None:
        return self._type.group

    @property
    def symmetric(self) -> bool:
        return self._type.symmetric

    @property
    def device(self) -> str:
        return self._device

    @property
    def layout(self) -> str:
        """The versioned name of the order in which the buffers hold the weight."""
        return self._state.layout

    @property
    def buffers(self) -> tuple[Any, ...]:
        """Codes, scales, zero points if there are any, and whatever else the format has."""
        return self._state.buffers

    @property
    def descriptor(self) -> str:
        """The type and layout as the string that `torch.ops.kernmill` takes beside the buffers."""
        return self._state.descriptor

    @property
    def nbytes(self) -> int:
        types = layouts.buffer_types(self._type, self.layout).values()
        return sum(math.prod(_shape(t)) * DTYPES[t.dtype].size for t in types)

    def __repr__(self) -> str:
        return f"Weight({self._type}, layout={self.layout!r}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.descriptor, self.buffers)

    def __getitem__(self, index: Any) -> "Weight":
        """A copy of some experts, rows or columns, each picked by a slice, a list or a tensor.

        One number picks an expert as a matrix. Columns are a range, of whole blocks if the format
        fixes its groups.
        """
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > len(self.shape):
            raise ArgumentError(f"index: expected one for each axis of {self}, got {index!r}")
        indices = (*indices, slice(None), slice(None), slice(None))
        *stack, rows, columns = map(self._picks, range(len(self.shape)), indices)
        experts = stack[0].reshape(-1) if stack else [0]
        shape = *(stack[0].shape if stack else ()), len(rows), self.shape[-1]
        kind, read = replace(self._type, shape=shape), self._rows()
        extras = {name: array[experts] for name, array in self._extras().items()}

        def source(expert: int, slab: slice) -> dict[str, Any]:
            return read(experts[expert], rows[slab])

        parts: tuple[WeightType, RowSource, dict[str, Any]] = kind, source, extras
        if not np.array_equal(columns, np.arange(self.shape[-1])):
            parts = _cut(*parts, columns)
        return assemble(parts[0], self.layout, parts[1], self._family, self.device, parts[2])

    def _picks(self, axis: int, index: Any) -> Any:
        wanted = f"index: expected one for axis {axis} of {self}"
        try:
            picks = np.arange(self.shape[axis])[
                index.tolist() if hasattr(index, "tolist") else index
            ]
        except (IndexError, TypeError, ValueError) as why:
            raise ArgumentError(f"{wanted}: {why}") from None
        may_vanish = axis < len(self.shape) - 2
        if index is ... or not picks.size or picks.ndim not in (1, 1 - may_vanish):
            raise ArgumentError(f"{wanted}, which leaves a matrix or a stack, got {index!r}")
        return picks

    __iter__ = None  # Python would otherwise iterate with `__getitem__`.

    def to(self, device: object) -> "Weight":
        """The weight on `device`, packed for it. If it is there already, it is packed in place."""
        if name := resident.canonical(device):
            layout, family = layouts.PLAIN, resident.FAMILY
        elif (name := devices.canonical(device)) == "meta":
            layout, family = self.layout, arrays.torch_family()
        else:
            layout = devices.target_of(name).weight_layout
            family = arrays.NUMPY if self._family is resident.FAMILY else self._family
        if name == self.device:
            return pack(self, layout)
        if self.device == "meta":
            raise ArgumentError("a weight on the meta device has no values to move")
        return _repacked(self, layout, family, name)

    def dequantize(self) -> Any:
        """The exact values that the codes stand for, in f32, on the weight's device."""
        if self.device == "meta":
            return self._family.allocator(self.shape, "f32", "meta")()
        values, source, extras = np.empty(self.shape, np.float32), self._rows(), self._extras()
        matrices = values.reshape(-1, *self.shape[-2:])
        for expert, rows in _slabs(self._type):
            stored = values_of(self._type, source(expert, rows))
            if self._type.permuted:
                stored = stored[:, places_of(extras["permutation"][expert], self.shape[-1])]
            matrices[expert, rows] = stored
        return self._family.from_numpy(values, self.device)

    def _find_flaw(self) -> str | None:
        """Why kernels must not read the buffers."""
        if mismatch := _mismatch(self._type, self.layout, self.buffers):
            return mismatch
        try:
            for buffer in self.buffers:
                self._family.check_memory(buffer)
        except ArgumentError as why:
            return str(why)
        if self.layout != layouts.PLAIN and self.device.startswith("cuda"):
            addresses = map(self._family.address, self.buffers[: len(self._type.parts)])
            if any(address % GPU_ALIGNMENT for address in addresses):
                return f"expected buffers at multiples of {GPU_ALIGNMENT} bytes"
        return None

    def _on_host(self, names: Iterable[str]) -> dict[str, Any]:
        if self._flaw:
            raise ArgumentError(f"{self._type}: {self._flaw}")
        named = dict(zip(layouts.buffer_types(self._type, self.layout), self.buffers, strict=True))
        return {} if self.device == "meta" else {n: self._family.to_numpy(named[n]) for n in names}

    def _extras(self) -> dict[str, Any]:
        return self._on_host(self._type.extras)

    def _rows(self) -> RowSource:
        with _PACKING:
            layout, host = self.layout, self._on_host(self._type.parts)
        height = layouts.height(layout)

        def source(expert: int, rows: Any) -> dict[str, Any]:
            """`rows` is a slice or an array of indices."""
            panels, within = np.divmod(np.arange(self.shape[-2])[rows], height)
            panels, order = np.unique(panels, return_inverse=True)
            stored = {name: buffer[expert, panels] for name, buffer in host.items()}
            found = layouts.decode(self._type, layout, stored)
            return {name: a[order * height + within] for name, a in found.items()}

        return source


def _cut(
    kind: WeightType, read: RowSource, extras: dict[str, Any], columns: Any
) -> tuple[WeightType, RowSource, dict[str, Any]]:
    """A range of columns. Where groups are the weight's own choice, they are made anew."""
    k, start, count = kind.shape[-1], int(columns[0]), len(columns)
    is_free = not kind.spec.group and not kind.sparse
    block = 1 if is_free else max(part.step for part in kind.parts.values() if part.per != "row")
    block = 4 if kind.sparse else block
    if start % block or (np.diff(columns) != 1).any() or (kind.permuted and not is_free):
        raise ArgumentError(f"index: expected a range of columns from a multiple of {block} on")
    cut = replace(kind, shape=(*kind.shape[:-1], count), padded_k=None)
    if is_free:
        in_order = np.tile(np.arange(k), (math.prod(kind.shape[:-2]), 1))
        places = places_of(extras.pop("permutation", in_order), k)[:, columns]
        grouping = Grouping(places // kind.group_size)
        cut = replace(cut, **grouping.fields)
        extras |= {"permutation": grouping.permutation} if cut.permuted else {}

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = read(expert, rows)
        found.pop("row_sums", None)
        if is_free:
            return grouping.arranged(expert, found | {"codes": found["codes"][:, places[expert]]})
        parts = ((kind.parts[name], array) for name, array in found.items())
        return {
            p.name: a[:, start // p.step :][:, : cut.entries(cut.parts[p.name])] for p, a in parts
        }

    return cut, source, extras


@lru_cache(maxsize=1024)
def _buffer_types(weight: WeightType, layout: str) -> list[TensorType]:
    return list(layouts.buffer_types(weight, layout).values())


def _mismatch(weight: WeightType, layout: str, buffers: Sequence[Any]) -> str | None:
    """How some buffers differ from those that a weight has."""
    expected = _buffer_types(weight, layout)
    families, facts = zip(*(arrays.describe("weight", buffer) for buffer in buffers), strict=True)
    if (actual := [TensorType(f.dtype, f.shape) for f in facts]) != expected:
        shown = [", ".join(map(str, types)) for types in (expected, actual)]
        return f"expected buffers {shown[0]}, got {shown[1]}"
    if any(f.device != facts[0].device or f.negated or not arrays.is_dense(f) for f in facts):
        return "expected contiguous buffers on one device"
    return "expected buffers of one kind of array" if len(set(families)) > 1 else None


def _shape(tensor: TensorType) -> tuple[int, ...]:
    return cast(tuple[int, ...], tensor.shape)


def _slabs(weight: WeightType) -> Iterator[tuple[int, slice]]:
    """A few whole panels at a time, so that converting a weight needs little spare memory."""
    n, k = weight.shape[-2:]
    step = layouts.PANEL * max(1, _SLAB_ELEMENTS // (layouts.PANEL * k))
    for expert in range(math.prod(weight.shape[:-2])):
        for start in range(0, n, step):
            yield expert, slice(start, min(start + step, n))


def assemble(
    weight: WeightType,
    layout: str,
    source: RowSource,
    family: Family,
    device: str,
    extras: dict[str, Any] | None = None,
) -> Weight:
    """Build a weight in any layout, on any device, from its rows."""
    place = "meta" if device == "meta" else "cpu"
    types = layouts.buffer_types(weight, layout)
    buffers = [family.allocator(_shape(t), t.dtype, place)() for t in types.values()]
    if device != "meta":
        host = dict(zip(types, map(family.to_numpy, buffers), strict=True))
        for name, values in (extras or {}).items():
            host[name][...] = values

        def fill(slab: tuple[int, slice]) -> None:
            found = source(*slab)
            if weight.asymmetric_inputs and "row_sums" not in found:
                found["row_sums"] = values_of(weight, found).sum(-1, np.float64, keepdims=True)
            for name, part in layouts.encode(weight, layout, found).items():
                layouts.rows_of(host[name], layout, *slab)[...] = part

        slabs = list(_slabs(weight))
        threads = min(usable_cores(), _MOST_THREADS, 1 + len(slabs) // _SLABS_A_THREAD)
        thread_map(fill, slabs, threads)
        if device != "cpu":
            buffers = [family.from_numpy(buffer, device) for buffer in host.values()]
    return Weight(weight, layout, buffers)


def pack(weight: Weight, layout: str) -> Weight:
    """Give a weight another layout, in place."""
    with _PACKING:
        if weight.layout != layout:
            if devices.is_capturing(weight.device):
                raise ArgumentError(
                    "a Weight cannot be packed while a CUDA graph is being captured:"
                    " call its .to(device) beforehand"
                )
            weight._state = _repacked(weight, layout, weight._family, weight.device)._state
    return weight


def _repacked(weight: Weight, layout: str, family: Family, device: str) -> Weight:
    for packer in PACKERS:
        if packed := packer(weight, layout, device):
            return packed
    return assemble(weight._type, layout, weight._rows(), family, device, weight._extras())


@lru_cache(maxsize=1024)
def describe(kind: WeightType, layout: str) -> str:
    """A weight's `descriptor`."""
    options = [kind.options] if kind.options else []
    return repr((kind.format, kind.shape, kind.group, kind.symmetric, layout, *options))


@lru_cache(maxsize=1024)
def parse_descriptor(descriptor: str) -> tuple[WeightType, str]:
    try:
        format, shape, group, symmetric, layout, *options = ast.literal_eval(descriptor)
        return WeightType(format, shape, group, symmetric, **dict(*options)), layout
    except (SyntaxError, TypeError, ValueError):
        raise ArgumentError(f"expected a Weight's descriptor, got {descriptor!r}") from None


def restore(descriptor: str, buffers: Sequence[Any]) -> Weight:
    """The weight that a `descriptor` and its `buffers` stand for."""
    kind, layout = parse_descriptor(descriptor)
    weight = Weight(kind, layout, buffers)
    if weight._flaw and (mismatch := _mismatch(kind, layout, buffers)):
        raise ArgumentError(f"{kind}: {mismatch}")
    return weight
