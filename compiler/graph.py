"""The program between tracing and code generation: calls and regions, in order, over views."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernmill.runtime.artifact.manifest import (
    Check,
    Choice,
    Parameter,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.dtypes import TensorType
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Real, Storage, View
from kernmill.templates.symbolic import Size

GENERATED = "generated"


class Ref(NamedTuple):
    """A value inside a region: ("in", n) or ("value", n)."""

    kind: str
    number: int

    def __repr__(self) -> str:
        return f"{self.kind}{self.number}"


class Instruction(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "_opname", None) or self.function.__name__

    def arguments(self, value_of: Callable[[Ref], Any]) -> tuple[list[Any], dict[str, Any]]:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return value_of(argument)
            return list(map(resolve, argument)) if isinstance(argument, list | tuple) else argument

        return resolve(self.args), {key: resolve(value) for key, value in self.kwargs.items()}

    def __repr__(self) -> str:
        name = getattr(self.function, "__qualname__", None) or str(self.function)
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in sorted(self.kwargs.items()))]
        overload = getattr(self.function, "_overloadname", "")
        return f"{name}{'.' * bool(overload)}{overload}({', '.join(shown)})"


class Output(NamedTuple):
    value: Ref
    order: tuple[int, ...]  # The value's axes, from the slowest in memory to the fastest.
    storage: Storage


@dataclass(eq=False)
class Region:
    """Pure PyTorch to generate code from. An input is a view, a `Real` or a size."""

    inputs: list[Any] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    types: dict[Ref, TensorType] = field(default_factory=dict)  # Of values, once decomposed.
    origins: dict[Ref, str] = field(default_factory=dict)  # The torch ops that they are parts of.
    source: "Region | None" = None  # The region that this one was decomposed from.
    # How it is reported, if it is a source. Without a `call`, by the ops that are left of it.
    choice: Choice = field(default=Choice("", GENERATED, GENERATED))

    def passes_over(self, kernel: str, reason: str, slow: bool = False) -> None:
        reasons = tuple(dict.fromkeys([*self.choice.passed_over, (kernel, reason)]))
        self.choice = dataclasses.replace(
            self.choice, passed_over=reasons, slow=slow or self.choice.slow
        )

    def input(self, operand: Any) -> Ref:
        if operand not in self.inputs:
            self.inputs.append(operand)
        return Ref("in", self.inputs.index(operand))

    def add(self, function: Any, *args: Any, **kwargs: Any) -> Ref:
        self.instructions.append(Instruction(function, args, kwargs))
        return Ref("value", len(self.instructions) - 1)

    def views(self) -> list[View]:
        return [operand for operand in self.inputs if isinstance(operand, View)]

    def dtype_of(self, value: Ref) -> str:
        """In a decomposed region."""
        if value.kind == "value":
            return self.types[value].dtype
        given = self.inputs[value.number]
        return (
            given.dtype if isinstance(given, View) else "f32" if isinstance(given, Real) else "i64"
        )

    def shape_of(self, value: Ref) -> tuple[Size, ...]:
        """In a decomposed region."""
        if value.kind == "value":
            return self.types[value].shape
        return getattr(self.inputs[value.number], "shape", ())

    def tensor_sizes(self) -> list[Size]:
        """The counts of elements of what it reads and writes."""
        return [
            view.size for view in (*self.views(), *(View.whole(o.storage) for o in self.outputs))
        ]

    def operands(self, value: Ref) -> list[Ref]:
        found: list[Ref] = []
        if value.kind == "value":
            self.instructions[value.number].arguments(found.append)
        return found

    def ancestors(self, values: Iterable[Ref], known: Container[Ref] = ()) -> list[Ref]:
        """These and all that they are computed from, in order. The search ends at `known` ones."""
        found, pending = set[Ref](), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += () if value in known else self.operands(value)
        return sorted(found)

    def part(self, outputs: list[Output], given: Mapping[Ref, View]) -> "Region":
        """A decomposed region for some of the outputs, with `given` values as inputs."""
        part, refs = Region(source=self.source), dict[Ref, Ref]()
        for value in self.ancestors((output.value for output in outputs), given):
            if value in given or value.kind == "in":
                refs[value] = part.input(given.get(value) or self.inputs[value.number])
                continue
            instruction = self.instructions[value.number]
            args, kwargs = instruction.arguments(refs.__getitem__)
            refs[value] = ref = part.add(instruction.function, *args, **kwargs)
            part.types[ref], part.origins[ref] = self.types[value], self.origins[value]
        part.outputs = [output._replace(value=refs[output.value]) for output in outputs]
        return part

    def summary(self) -> str:
        names = dict.fromkeys(getattr(i.function, "_opname", "") for i in self.instructions)
        return f"torch({', '.join(filter(None, names))})"

    def body(self) -> str:
        """Equal for regions that compute the same function of inputs of the same types."""
        kinds = (
            str(i.type) if isinstance(i, View) else "f32" if isinstance(i, Real) else str(i)
            for i in self.inputs
        )
        lines = [f"value{n} = {instruction!r}" for n, instruction in enumerate(self.instructions)]
        returned = ", ".join(f"{o.value!r}{list(o.order)}" for o in self.outputs)
        return "\n    ".join([f"region({', '.join(kinds)})", *lines, f"return {returned}"])


@dataclass
class Graph:
    name: str
    parameters: list[Parameter]
    positional: int
    steps: list[Call | Region] = field(default_factory=list)
    returned: list[View] = field(default_factory=list)
    returns: Any = None  # As `Signature.returns`, but the indices are into `returned`.
    arguments: dict[str, View] = field(default_factory=dict)  # Each buffer as a whole.
    pinned: set[View] = field(default_factory=set)  # Arguments that are ops' caches or weights.
    checks: list[Check] = field(default_factory=list)
    captured: list[Any] = field(default_factory=list)  # The values of the last parameters.
    contiguous: set[str] = field(default_factory=set)  # Arguments that it is wrong for otherwise.
    ordered: set[str] = field(default_factory=set)  # Or if their axes are permuted in memory.
    autocast: str | None = None  # One of its torch ops that autocast might change.
    kernel: str | None = None
    nonempty: list[Size] = field(default_factory=list)  # Counts that its loops take to be above 0.

    def ops(self) -> set[str]:
        return {step.op for step in self.steps if isinstance(step, Call)}

    def uses(self) -> Counter[Storage]:
        """By each argument of a call, each input of a region, and each result."""
        views = (*(view for step in self.steps for view in step.views()), *self.returned)
        return Counter(view.storage for view in views)

    def last_writes(self) -> dict[Storage, int]:
        """The number of the last call that writes each storage."""
        calls = ((n, step) for n, step in enumerate(self.steps) if isinstance(step, Call))
        return {call[name].storage: number for number, call in calls for name in call.writes}

    def flag(self, storage: Storage, **flags: bool) -> None:
        """Note a fact about a storage, if it is a tensor parameter."""
        for index, parameter in enumerate(self.parameters):
            if isinstance(parameter, TensorParameter) and parameter.name == storage.name:
                self.parameters[index] = dataclasses.replace(parameter, **flags)  # type: ignore[arg-type]

    def __str__(self) -> str:
        """Canonical: equal for equal programs, whatever torch called their sizes and nodes."""
        return self._text(self.parameters, with_layouts=True)

    def meaning(self) -> str:
        """The same, but equal on every target too."""
        named = [(p.name, p.type) if isinstance(p, WeightParameter) else p for p in self.parameters]
        return self._text(named, with_layouts=False)

    def _text(self, parameters: list[Any], with_layouts: bool) -> str:
        names: dict[Storage, str] = {}

        def show(value: Any) -> str:
            if isinstance(value, Packed):
                first = value.buffers[0]
                return f"{value.type} in {show(first) if with_layouts else first.storage.name}"
            if isinstance(value, Region):
                return f"{value.body()} of {', '.join(map(show, value.inputs))}"
            if not isinstance(value, View):
                return repr(value)
            name = value.storage.name or names.setdefault(value.storage, f"%{len(names)}")
            return f"{name}: {value.type} strides {list(value.strides)} offset {value.offset}"

        lines = [f"{self.name}:", *(f"  {item}" for item in (*parameters, *self.checks))]
        for step in self.steps:
            if isinstance(step, Call):
                lines.append(f"  {step.op}")
                lines += (f"    {k} = {show(v)}" for k, v in step.args.items() if v is not None)
            else:
                lines.append(f"  {step.body()}")
                lines += (f"    in{n} = {show(operand)}" for n, operand in enumerate(step.inputs))
                lines += (f"    -> {show(View.whole(o.storage))}" for o in step.outputs)
        return "\n".join([*lines, f"  return {self.returns}", *map(show, self.returned), ""])
