"""torch's gathers and scatters as calls of the copy kernel, which checks every index.

IREE's own would read and write out of bounds, and would copy a cache to update a slice of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernmill.errors import UnsupportedError
from kernmill.templates.kernel import Call
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size

GATHERS = ("embedding", "index", "index_select", "gather")
SCATTERS = ("index_put_", "index_copy_", "scatter_")


def copy(source: View, destination: View) -> Call:
    args = {"source": source.broadcast_to(destination.shape), "destination": destination}
    return Call("copy", args, ("destination",))


def gather(name: str, args: dict[str, Any], out: View) -> Call:
    table, lookups = _address(name, args, args.get("self") or args["weight"])
    return Call("copy", {"source": table, "destination": out, **lookups}, ("destination",))


def scatter(name: str, args: dict[str, Any]) -> Call:
    values = args.get("values") or args.get("source") or args.get("src")
    if args.get("accumulate") or args.get("reduce") or values is None:
        raise UnsupportedError(f"{name} is supported only as a plain store of a tensor")
    table, lookups = _address(name, args, args["self"])
    if name == "scatter_":
        values = replace(values, shape=table.shape)
    operands = {"source": values.broadcast_to(table.shape), "destination": table, "scatter": True}
    return Call("copy", {**operands, **lookups}, ("destination",))


def _address(name: str, args: dict[str, Any], table: View) -> tuple[View, dict[str, Any]]:
    """The table, in the shape of the data that moves, and what each index adds to its address."""
    axis = args.get("dim", 0) % len(table.shape)
    if name in ("gather", "scatter_"):
        indices = [args["index"]]
        strides = tuple(0 if a == axis else s for a, s in enumerate(table.strides))
        moved = replace(table, shape=indices[0].shape, strides=strides)
    else:
        given = args["indices"] if "indices" in args else args["index"]
        if isinstance(given, list):
            axis = next(a for a, index in enumerate(given) if index is not None)
        indices = given[axis:] if isinstance(given, list) else [given]
        if any(index is None or index.dtype not in ("i32", "i64") for index in indices):
            raise UnsupportedError(f"{name} takes only integer index tensors, on adjacent axes")
        common = _broadcast([index.shape for index in indices]) or (1,) * ("dim" in args)
        rest = table.shape[axis + len(indices) :]
        moved = table.drop_axes(axis, axis + len(indices)).insert_axes(axis, common)
        indices = [index.broadcast_to(common).insert_axes(len(common), rest) for index in indices]
    lookups: dict[str, Any] = {"indices": len(indices)}
    for number, index in enumerate(indices):
        lookups[f"index{number}"] = index.broadcast_to(moved.shape)
        lookups[f"limit{number}"] = table.shape[axis + number]
        lookups[f"step{number}"] = table.strides[axis + number]
    return moved, lookups


def _broadcast(shapes: Sequence[tuple[Size, ...]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
