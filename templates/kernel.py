"""How templates offer themselves to the compiler: a `Kernel` turns a call into launches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kernmill.runtime.artifact import manifest
from kernmill.targets import Target
from kernmill.templates.operands import Packed, Real, View
from kernmill.templates.symbolic import Size, symbol

SMS = symbol(manifest.SMS)  # Those that a call has, which may be a part of the GPU.
_CLAIM = 1 << 15  # Elements of work that are worth a CPU thread's while.
_DEVICES = {None: ("cpu", "cuda", "hip"), "gpu": ("cuda", "hip")}


@dataclass(frozen=True)
class Call:
    """One use of an op. `args` holds its results too; a tensor's last axis has stride 1."""

    op: str
    args: Mapping[str, Any]
    writes: tuple[str, ...]

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)

    def tensors(self) -> dict[str, View]:
        """The arguments that are plain tensors, by name."""
        return {name: value for name, value in self.args.items() if isinstance(value, View)}

    def operands(self) -> dict[str, View | Real]:
        """The same, and the floats."""
        return {name: value for name, value in self.args.items() if isinstance(value, View | Real)}

    def views(self) -> Iterator[View]:
        for value in self.args.values():
            if isinstance(value, View):
                yield value
            elif isinstance(value, Packed):
                yield from value.buffers

    def launch(self, template: str, units: Size, **fields: Any) -> "Launch":
        """One on the call's own arguments. `args` adds to those, or with None leaves one out."""
        return Launch(
            template, units, {**self.args, **fields.pop("args", {})}, self.writes, **fields
        )


@dataclass(frozen=True)
class Launch:
    """A template's `run(args, unit, scratch)`, called once for each unit, in any order.

    A unit is the work of one team: a CPU thread, or a GPU block of `team` threads.
    """

    template: str
    units: Size
    args: Mapping[str, Any]  # Views, `Real`s and sizes: the fields of `Args`. None is left out.
    writes: tuple[str, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)  # The template's variables.
    faults: Mapping[str, str] = field(default_factory=dict)  # Name of a constant -> its message.
    work: int = _CLAIM  # About how many elements a unit touches. CPUs take small ones in runs.
    team: int = 32
    cluster: int = 1  # GPU blocks that run together, and reach each other's shared memory.
    scratch: int = 0  # Bytes for each team: shared memory on a GPU.
    brief: bool = False  # It is over so soon that PDL launches the next kernel as it begins.
    when: Size = 1  # The launch is skipped when this is 0.
    form: str = ""  # For reports: what it is, and when it runs.

    @property
    def grain(self) -> int:
        return max(1, _CLAIM // self.work)


@dataclass(frozen=True)
class Kernel:
    op: str
    name: str
    tier: Literal["tuned", "portable"]
    launches: Callable[[Call, Target], Iterable[Launch]]
    device: str | None = None  # A target's; "gpu" for both "cuda" and "hip"; None for all three.
    # Yields what the kernel needs and the call lacks. Nothing else may make it fail.
    unmet: Callable[[Call, Target], Iterable[str]] = lambda call, target: ()

    def is_for(self, target: Target) -> bool:
        return target.device in _DEVICES.get(self.device, (self.device,))


def sole_kernels(name: str, *functions: Callable[[Call, Target], Iterable[Launch]]) -> list[Kernel]:
    """For ops whose one kernel serves every call and device. Each function is named as its op."""
    return [Kernel(function.__name__, name, "tuned", function) for function in functions]


def team_for(width: int) -> int:
    """GPU threads for a row of `width` elements: eight each, in up to 16 warps."""
    return min(512, -(-width // 256) * 32)


def bad_index(op: str, name: str, expected: str) -> str:
    return f"{op}: {name}: expected {expected}, got a value out of that range"


def vector_isa(target: Target) -> Iterator[str]:
    """What a tuned CPU kernel needs."""
    if target.isa == "generic":
        wanted = "AVX2" if "x86_64" in target.features else "AVX2 or NEON"
        yield f"needs {wanted}, which {target.name} lacks"


def hopper(target: Target) -> Iterator[str]:
    if "wgmma" not in target.instructions:
        yield f"needs Hopper's wgmma, which {target.name} lacks"


def tensor_core_dtype(view: View) -> Iterator[str]:
    if view.dtype not in ("f16", "bf16"):
        yield f"needs f16 or bf16, not {view.dtype}"
