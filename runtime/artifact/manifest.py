"""What an artifact says about itself. These classes, as JSON, are format version 1."""

import dataclasses
import json
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernmill.errors import ArtifactError
from kernmill.runtime.dtypes import TensorType, WeightType
from kernmill.runtime.expr import Expr

FORMAT = 1
SMS = "gpu.sms"  # In a launch plan: the count of SMs that the call's stream may use.


@dataclass(frozen=True)
class TensorParameter:
    name: str
    type: TensorType
    written: bool = False
    pinned: bool = False  # A cache, a weight or an output: the runtime never copies it.
    dense: bool = False  # Otherwise only the last axis has to be contiguous.
    optional: bool = False  # An output, which the runtime allocates unless the caller gives it.
    may_be: str | None = None  # The input that this output may coincide with.


@dataclass(frozen=True)
class WeightParameter:
    name: str
    type: WeightType
    layout: str


@dataclass(frozen=True)
class ScalarParameter:
    name: str
    type: str  # "f32" or "i32"
    default: float | None = None
    positive: bool = False
    finite: bool = True


@dataclass(frozen=True)
class ConstantParameter:
    """An option that was fixed, or a tensor that was left out, when the entry was built."""

    name: str
    value: bool | int | float | str | None


Parameter = TensorParameter | WeightParameter | ScalarParameter | ConstantParameter


def parameter_text(parameter: Parameter) -> str:
    if isinstance(parameter, ConstantParameter):
        return f"= {parameter.value!r}"
    default = getattr(parameter, "default", None)
    return f"{parameter.type}{'' if default is None else f' = {default:g}'}"


def call_text(name: str, parameters: Iterable[Parameter], width: int = sys.maxsize) -> str:
    """One line, in which the parameters take at most `width` characters."""
    texts = {p.name: parameter_text(p) for p in parameters}
    shown = ", ".join(f"{key}: {text}" for key, text in texts.items() if text != "= None")
    return f"{name}({textwrap.shorten(shown.replace(': = ', '='), width, placeholder=' ...')})"


@dataclass(frozen=True)
class Check:
    """Two sizes that must be equal. The message has a {} for each."""

    expected: Expr
    actual: Expr
    message: str


@dataclass(frozen=True)
class Choice:
    """The kernel that serves one kind of call, and why the better ones do not."""

    call: str
    kernel: str
    tier: str  # "tuned", "portable" or "generated"
    forms: tuple[str, ...] = ()  # Its launches, and the sizes at which each runs.
    passed_over: tuple[tuple[str, str], ...] = ()  # (kernel, reason)
    slow: bool = False  # Attention, GEMM or MoE below the tuned tier.


@dataclass(frozen=True)
class KernelLaunch:
    image: str  # The artifact's member that holds the machine code.
    kernel: str
    grid: tuple[Expr, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Expr, ...]  # Addresses, then 32-bit words.
    overlaps: bool = False  # It waits for the step before it by itself, so PDL may launch it.


@dataclass(frozen=True)
class Copy:
    source: Expr
    destination: Expr
    size: Expr


@dataclass(frozen=True)
class Fill:
    destination: Expr
    size: Expr
    pattern: Expr
    pattern_size: int


@dataclass(frozen=True)
class Plan:
    """A GPU entry as launches on one stream, over the inputs, `SMS`, "status" and "scratch"."""

    values: tuple[tuple[str, Expr], ...]  # Named subexpressions, in order.
    scratch_bytes: Expr
    steps: tuple[KernelLaunch | Copy | Fill, ...]


@dataclass(frozen=True)
class Signature:
    """One entry point.

    Its IREE function takes a status block, scratch memory, one buffer for each of `spans`, and
    then integers: `moving`, `fixed` and, on a CPU, the counts of threads and of workgroups.
    """

    parameters: tuple[Parameter, ...]
    positional: int  # The parameters after these are keyword-only.
    results: tuple[TensorType, ...]  # Allocated by the runtime, and named "result.0" and so on.
    returns: Any  # Nested ("tuple" | "list" | "dict", ...) of indices into parameters + results.
    moving: tuple[str, ...]  # "<buffer>.address" and "<scalar>.value": new at every call.
    fixed: tuple[str, ...]  # Dynamic sizes and "<buffer>.stride<axis>": given by the shapes.
    spans: tuple[str, ...]  # Buffers that generated code uses. They are dense and 64-byte aligned.
    checks: tuple[Check, ...]
    idle_if_zero: tuple[str, ...]  # If one of these sizes is zero there is nothing to do.
    never_zero: tuple[str, ...]  # Sizes that generated code cannot take as zero.
    choices: tuple[Choice, ...]
    plan: Plan | None = None
    tape_bytes: int = 0  # On a CPU, the size of its command list. 0: it cannot be recorded.
    takes_sms: bool = False  # On a GPU, its last integer is the count of SMs.

    @property
    def buffers(self) -> list[str]:
        """Those whose addresses it takes."""
        return [name.removesuffix(".address") for name in self.moving if name.endswith(".address")]

    export: str = ""  # The declaration of the function that stock IREE calls, if there is one.


@dataclass(frozen=True)
class Manifest:
    target: str
    device: str
    features: tuple[str, ...]
    tools: dict[str, str]
    faults: dict[str, str]  # For each value of the status word, in decimal, its message.
    entries: dict[str, Signature]
    program: str = ""  # A digest of what the entries compute, equal on every target.


_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(TensorType, WeightType, TensorParameter, WeightParameter, ScalarParameter),
        *(ConstantParameter, Check, Choice, KernelLaunch, Copy, Fill, Plan, Signature, Manifest),
    )
}


def dumps(manifest: Manifest) -> str:
    def encode(value: Any) -> dict[str, Any]:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$": type(value).__name__, **fields}

    return json.dumps({"format": FORMAT, "manifest": manifest}, default=encode)


def loads(text: bytes) -> Manifest:
    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if not isinstance(value, dict):
            return value
        fields = {key: decode(item) for key, item in value.items()}
        return _CLASSES[fields.pop("$")](**fields) if "$" in fields else fields

    document = json.loads(text)
    if document["format"] != FORMAT:
        raise ArtifactError(
            f"it has format version {document['format']}, and this release reads version {FORMAT}"
        )
    return decode(document["manifest"])
