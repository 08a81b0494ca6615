"""What an op is: a PyTorch definition, and the types that its arguments must have."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, NamedTuple, get_args

from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import FLOATS, TensorType, WeightType

_DTYPE_CLASSES: dict[str, tuple[str, ...]]
_DTYPE_CLASSES = {"T": FLOATS, "float": FLOATS, "index": ("i32", "i64")}
_SIZE = re.compile(r"(?:(\d+)\*)?(\w+)(?:\+(\d+))?")
_LEADING = "..."
_MARKS = {"written": "writes", "pinned": "pinned", "quantizable": "quantizable"}
_OPTIONS = {bool: "True or False", int: "an integer", str: "a string"}


class Scalar(NamedTuple):
    """A run-time number. `default` gives its value, from the sizes, when the caller passes None."""

    type: str
    positive: bool = False
    default: Callable[[Mapping[str, Any]], float] | None = None


Positive = Annotated[float, Scalar("f32", positive=True)]
Count = Annotated[int, Scalar("i32", positive=True)]  # A plain `int` is fixed when compiling.


class Equality(NamedTuple):
    """Two symbolic sizes that only the runtime can compare."""

    expected: Any
    actual: Any
    message: str


@dataclass
class Inference:
    """The outcome of matching arguments to an op. Sizes are ints or SymPy expressions."""

    args: Mapping[str, Any]  # Tensors as `TensorType`, quantized weights as `WeightType`.
    sizes: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # What "T" and its like stand for.
    results: dict[str, TensorType] = field(default_factory=dict)
    deferred: list[Equality] = field(default_factory=list)

    def equal(self, expected: Any, actual: Any, message: str) -> None:
        if expected == actual:
            return
        if isinstance(expected, int) and isinstance(actual, int):
            raise ArgumentError(message.format(expected, actual))
        self.deferred.append(Equality(expected, actual, message))


@dataclass(frozen=True, eq=False)
class Op:
    """Types read like "T[tokens, 2*inner]".

    "T" is one float dtype for the whole call, "float" is any of them, and "index" is i32 or i64;
    "T|fp8" allows both. "..." stands for any leading axes. Those, and the sizes named in `dynamic`,
    may change from call to call; kernels are specialized to the others. `rules` may name further
    sizes and dtypes for the results. A result named "out" or "..._out" may be passed in. An
    argument may leave out a last axis that ends in "?".

    An op whose name starts with an underscore is private: it serves kernmill's own adapters.
    """

    definition: Callable[..., Any]
    types: Mapping[str, str]
    results: Mapping[str, str] = field(default_factory=dict)
    dynamic: tuple[str, ...] = ()
    scalars: Mapping[str, Scalar] = field(default_factory=dict)
    writes: tuple[str, ...] = ()
    pinned: tuple[str, ...] = ()  # Caches and weights, which are never copied.
    quantizable: tuple[str, ...] = ()  # May be a `Weight`, for the definition too.
    hooks: tuple[str, ...] = ()  # Functions. Their types are those of what a trace of them returns.
    result_flags: Mapping[str, str] = field(default_factory=dict)  # Result -> the option for it.
    out_may_be: str | None = None
    rules: Callable[[Inference], None] | None = None
    heavy: bool = False  # Needs a tuned kernel: anything less is a slow path.
    generated: bool = False  # IREE can compile the definition as it stands.

    @property
    def name(self) -> str:
        return self.definition.__name__

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The results that the caller may pass in."""
        return tuple(name for name in self.results if name == "out" or name.endswith("_out"))

    def results_of(self, args: Mapping[str, Any]) -> list[str]:
        """The results that a call's options ask for."""
        flags = self.result_flags
        return [name for name in self.results if name not in flags or args[flags[name]]]

    @cached_property
    def signature(self) -> inspect.Signature:
        """As users call it."""
        own = inspect.signature(self.definition)
        keyword = inspect.Parameter.KEYWORD_ONLY
        outputs = (inspect.Parameter(name, keyword, default=None) for name in self.outputs)
        return own.replace(parameters=[*own.parameters.values(), *outputs])

    def is_optional(self, name: str) -> bool:
        parameter = self.signature.parameters[name]
        return parameter.default is None or NoneType in get_args(parameter.annotation)

    def infer(self, args: Mapping[str, Any]) -> Inference:
        """Check the arguments, all of which are named in `args`, and find the results' types."""
        found = Inference(args)
        try:
            for name, pattern in self.types.items():
                if args[name] is not None or not self.is_optional(name):
                    self._match(found, name, pattern)
            self._check_options(args)
            if self.rules:
                self.rules(found)
            found.results = {n: instantiate(self.results[n], found) for n in self.results_of(args)}
            for name in (name for name in self.outputs if args.get(name) is not None):
                if name not in found.results:
                    raise ArgumentError(f"{name}: expected None without {self.result_flags[name]}")
                self._match(found, name, self.results[name])
        except ArgumentError as why:
            raise ArgumentError(f"{self.name}: {why}") from None
        return found

    def generalize(self, name: str, tensor: TensorType) -> TensorType:
        """A checked argument's type, with names in place of the sizes that may change."""
        _, sizes = _parse({**self.types, **self.results}[name], len(tensor.shape))
        leading = len(tensor.shape) - len(sizes) + 1 if sizes[:1] == [_LEADING] else 0
        names = [f"rows{axis}" for axis in range(leading)] + [s for s in sizes if s != _LEADING]
        shape = (
            label if axis < leading or _terms(label)[1] in self.dynamic else size
            for axis, (label, size) in enumerate(zip(names, tensor.shape, strict=True))
        )
        return TensorType(tensor.dtype, tuple(shape))

    def dynamic_axes(self, name: str) -> dict[int, str]:
        """Of a tensor without leading axes, as `km.jit` takes them."""
        labels = enumerate(_parse({**self.types, **self.results}[name])[1])
        return {axis: label for axis, label in labels if _terms(label)[1] in self.dynamic}

    def _match(self, found: Inference, name: str, pattern: str) -> None:
        value = found.args[name]
        quantized = isinstance(value, WeightType) and name in self.quantizable
        if not (quantized or isinstance(value, TensorType)):
            kind = "Weight" if isinstance(value, WeightType) else type(value).__name__
            if name in self.hooks:
                raise ArgumentError(
                    f"{name}: expected None: give it in a function that calls the op"
                )
            raise ArgumentError(f"{name}: expected a tensor {pattern}, got {kind}")
        dtype, sizes = _parse(pattern, len(value.shape))
        classes = _DTYPE_CLASSES | {kind: (known,) for kind, known in found.dtypes.items()}
        allowed = [each for kind in dtype.split("|") for each in classes.get(kind, (kind,))]
        if not quantized and value.dtype not in allowed:
            raise ArgumentError(f"{name}: expected dtype {' or '.join(allowed)}, got {value}")
        if dtype == "T" and not quantized:
            found.dtypes["T"] = value.dtype

        shape = value.shape
        if sizes[:1] == [_LEADING] and len(shape) >= len(sizes) - 1:
            count = len(shape) - len(sizes) + 1
            leading = found.sizes.setdefault(_LEADING, shape[:count])
            sizes = [f"{_LEADING}{axis}" for axis in range(len(leading))] + sizes[1:]
            found.sizes.update(zip(sizes, leading, strict=False))
        if len(shape) != len(sizes):
            raise ArgumentError(f"{name}: expected {len(sizes)} axes, as in {pattern}, got {value}")
        for axis, (label, size) in enumerate(zip(sizes, shape, strict=True)):
            message = f"{name}: expected size {{}} on axis {axis} of {pattern}, got {{}}"
            if label.isdecimal():
                found.equal(int(label), size, message)
                continue
            factor, base, extra = _terms(label)
            fixed = base not in self.dynamic and not base.startswith(_LEADING)
            if fixed and (not isinstance(size, int) or size < 1):
                raise ArgumentError(
                    f"{name}: expected a static size above zero for {label}, got {value}"
                )
            if base not in found.sizes and fixed and size % factor:
                raise ArgumentError(
                    f"{name}: expected a multiple of {factor} for {label}, got {value}"
                )
            known = found.sizes.setdefault(
                base, (size - extra) // factor if fixed else size - extra
            )
            found.equal(factor * known + extra, size, message)

    def _check_options(self, args: Mapping[str, Any]) -> None:
        for name, parameter in self.signature.parameters.items():
            kinds = get_args(parameter.annotation) or (parameter.annotation,)
            if name in self.scalars or kinds[0] not in _OPTIONS:
                continue
            if not isinstance(value := args[name], kinds) and value is not parameter.default:
                wanted = _OPTIONS[kinds[0]] + " or None" * (NoneType in kinds)
                raise ArgumentError(f"{name}: expected {wanted}, got {value!r}")


def _parse(pattern: str, rank: int | None = None) -> tuple[str, list[str]]:
    dtype, _, sizes = pattern.rstrip("?]").partition("[")
    labels = sizes.split(", ") if sizes else []
    return dtype, labels[:-1] if pattern.endswith("?]") and rank == len(labels) - 1 else labels


def _terms(label: str) -> tuple[int, str, int]:
    """The factor, the name and the addend of a size such as "2*inner" or "seqs+1"."""
    if not (match := _SIZE.fullmatch(label)):
        return 1, label, 0
    return int(match[1] or 1), match[2], int(match[3] or 0)


def instantiate(pattern: str, found: Inference) -> TensorType:
    dtype, labels = _parse(pattern)
    shape: list[Any] = []
    for label in labels:
        factor, base, extra = _terms(label)
        size: Any = int(base) if base.isdecimal() else found.sizes[base]
        shape += size if label == _LEADING else [factor * size + extra]
    return TensorType(found.dtypes.get(dtype, dtype), tuple(shape))


OPS: dict[str, Op] = {}


def public_ops() -> dict[str, Op]:
    return {name: op for name, op in OPS.items() if op.is_public}


def op(**facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Make a definition an op. The keywords are the fields of `Op` that its signature leaves open.

    There, a tensor is `Annotated` with its type, and then with "written", "pinned" or "quantizable"
    where those apply. A float is a run-time number, as is whatever is annotated with a `Scalar`.
    """

    def register(definition: Callable[..., Any]) -> Op:
        declared, signature, plain = dict(facts), inspect.signature(definition), []
        types, scalars = dict(declared.pop("types", {})), dict(declared.pop("scalars", {}))
        for name, formal in signature.parameters.items():
            kind, *marks = getattr(formal.annotation, "__metadata__", [None])
            plain.append(
                formal.replace(annotation=get_args(formal.annotation)[0]) if kind else formal
            )
            if isinstance(kind, str):
                types[name] = kind
            elif kind or formal.annotation in (float, float | None):
                scalars.setdefault(name, kind or Scalar("f32"))
            for role in (_MARKS[mark] for mark in marks):
                declared[role] = *declared.get(role, ()), name
        vars(definition)["__signature__"] = signature.replace(parameters=plain)
        definition.__annotations__ = {formal.name: formal.annotation for formal in plain}
        definition.__annotations__["return"] = signature.return_annotation
        OPS[definition.__name__] = Op(definition, types, scalars=scalars, **declared)
        return OPS[definition.__name__]

    return register
