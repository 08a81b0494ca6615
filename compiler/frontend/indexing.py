"""torch's gathers and scatters as calls of the copy kernel, which checks every index.

IREE's own would read and write out of bounds, and would copy a cache to update a slice of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any, TypeGuard

from kernmill.templates.kernel import Call
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size

GATHERS = ("embedding", "index", "index_select", "gather")
SCATTERS = ("index_put_", "index_copy_", "scatter_")
_WRAPPING = ("index", "index_put_")  # Only in these does torch count a negative index from the end.


def copy(source: View, destination: View) -> Call:
    args = {"source": source.broadcast_to(destination.shape), "destination": destination}
    return Call("copy", args, ("destination",))


def is_plain_copy(step: object) -> TypeGuard[Call]:
    """One that neither gathers nor scatters."""
    return isinstance(step, Call) and step.op == "copy" and len(step.args) == 2


def serves(name: str, args: dict[str, Any]) -> bool:
    """Whether the copy kernel can stand for this op. The table of ops has the general forms."""
    if name in SCATTERS and (args.get("accumulate") or args.get("reduce") or "value" in args):
        return False
    given: Any = args.get("indices", args.get("index"))
    indices = (
        [*dropwhile(lambda index: index is None, given)] if isinstance(given, list) else [given]
    )
    if not all(index and index.dtype in ("i32", "i64") for index in indices):
        return False
    table, source = args.get("self") or args["weight"], args.get("source") or args.get("src")
    alike = [*filter(None, [source]), *indices[: name in ("gather", "scatter_")]]
    return bool(table.shape) and all(len(view.shape) == len(table.shape) for view in alike)


def gather(name: str, args: dict[str, Any], out: View) -> Call:
    table, lookups = _address(name, args, args.get("self") or args["weight"])
    return Call("copy", {"source": table, "destination": out, **lookups}, ("destination",))


def scatter(name: str, args: dict[str, Any]) -> list[Call]:
    calls: list[Call] = []

    def apart(view: Any) -> Any:
        """What lies in the table's own memory is read before anything is written."""
        if not isinstance(view, View) or view.storage is not args["self"].storage:
            return [*map(apart, view)] if isinstance(view, list) else view
        calls.append(copy(view, saved := temporary(view.dtype, *view.shape)))
        return saved

    args = {key: value if key == "self" else apart(value) for key, value in args.items()}
    values = args.get("values") or args.get("source") or args["src"]
    table, lookups = _address(name, args, args["self"])
    if name == "scatter_":
        values = replace(values, shape=table.shape)
    operands = {"source": values.broadcast_to(table.shape), "destination": table, "scatter": True}
    return [*calls, Call("copy", {**operands, **lookups}, ("destination",))]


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
        common = broadcast([index.shape for index in indices]) or (1,) * ("dim" in args)
        rest = table.shape[axis + len(indices) :]
        moved = table.drop_axes(axis, axis + len(indices)).insert_axes(axis, common)
        indices = [index.broadcast_to(common).insert_axes(len(common), rest) for index in indices]
    lookups: dict[str, Any] = {"indices": len(indices), "wraps": name in _WRAPPING}
    for number, index in enumerate(indices):
        lookups[f"index{number}"] = index.broadcast_to(moved.shape)
        lookups[f"limit{number}"] = table.shape[axis + number]
        lookups[f"step{number}"] = table.strides[axis + number]
    return moved, lookups


def broadcast(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    """The common shape of shapes that are known to have one."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    # Comparing one of torch's dynamic sizes would leave a guard.
    return tuple(next((n for n in column if str(n) != "1"), 1) for column in columns)
