"""Memory as a pure function sees it: a view is a gather, and a write is one more result."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from kernmill.compiler.backend.spirv.operands import flat
from kernmill.compiler.backend.spirv.weights import Decoded
from kernmill.compiler.passes.place import covers
from kernmill.compiler.passes.stand_ins import evaluate
from kernmill.templates.kernel import bad_index
from kernmill.templates.operands import Packed, Real, Storage, View
from kernmill.templates.render import fault_code
from kernmill.templates.symbolic import Size, symbol, to_expr

STATUS = Storage("i32", (1,), "status")


class Write(NamedTuple):
    """It takes one result, the whole new value, or else three: values, places and a mask."""

    storage: Storage
    whole: bool


@dataclass
class Memory:
    op: str
    replaceable: Collection[Storage]  # Those that a new tensor may stand for.
    inputs: dict[Any, Any] = field(default_factory=dict)  # The traced value of each operand.
    writes: list[Write] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    _updated: dict[Tensor, View] = field(default_factory=dict)

    def size(self, size: Size) -> Any:
        return evaluate(to_expr(size), lambda name: self.inputs[symbol(name)])

    def value(self, operand: Any) -> Any:
        """An argument of a call, as its definition takes it."""
        if isinstance(operand, Packed):
            return Decoded(operand.type, {k: self.inputs[v] for k, v in operand.parts.items()})
        if isinstance(operand, sympy.Expr):
            return self.size(operand)
        if isinstance(operand, View) and operand not in self.inputs:
            return self.inputs[flat(operand.storage)][self.places(operand).long()]
        return self.inputs[operand] if isinstance(operand, View | Real) else operand

    def places(self, view: View, first_axis: int = 0) -> Tensor:
        """Where each element of a view lies in its storage."""
        axes = list(zip(view.shape, view.strides, strict=True))[first_axis:]
        places = torch.full((), self.size(view.offset), dtype=torch.int32)
        for size, stride in axes:
            steps = torch.arange(self.size(size), dtype=torch.int32) * self.size(stride)
            places = places[..., None] + steps
        return places

    def write(self, view: View, value: Tensor) -> None:
        if covers(view) and view.storage in self.replaceable:
            self.writes.append(Write(view.storage, whole=True))
            self.results.append(value.clone())
        else:
            self.scatter(view.storage, self.places(view), value)

    def scatter(self, storage: Storage, places: Tensor, values: Tensor) -> None:
        """Nothing is stored for a negative place."""
        self.writes.append(Write(storage, whole=False))
        self.results += (t.flatten() for t in (values.clone(), places.int().clone(), places >= 0))

    def draft(self, view: View) -> Tensor:
        """A tensor for a definition to change. `commit` writes it back."""
        self._updated[tensor := self.value(view).clone()] = view
        return tensor

    def commit(self) -> None:
        for tensor, view in self._updated.items():
            self.write(view, tensor)

    def put(self, table: Tensor, slots: Tensor, rows: Tensor) -> None:
        view = self._updated.pop(table)
        slots = slots.int().view(-1, *[1] * (rows.dim() - 1))
        places = slots * self.size(view.strides[1]) + self.places(view, first_axis=2)
        self.scatter(view.storage, places.where(slots >= 0, -1), rows)

    def expect(self, holds: Tensor, name: str, expected: str) -> None:
        self.faults.append(message := bad_index(self.op, name, expected))
        codes = torch.full_like(holds, fault_code(message), dtype=torch.int32)
        self.scatter(STATUS, -holds.int(), codes)
