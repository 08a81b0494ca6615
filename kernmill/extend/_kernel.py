"""A plug-in's microkernel: a function from a call to launches of the plug-in's templates."""

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from kernmill import _cache, _plugins
from kernmill.compiler.specs import Op, public_ops
from kernmill.errors import SpecError, UnsupportedError, _unknown
from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates import KERNELS, operands, render, symbolic
from kernmill.templates import kernel as internal
from kernmill.templates.operands import Packed, Real, View


@dataclass(frozen=True)
class Launch:
    """Has a template's `run(args, unit, scratch)` called once for each unit, in any order."""

    template: str
    _: KW_ONLY
    units: Any
    args: Mapping[str, Any] | None = None  # None: the kernel's tensors and floats.
    writes: Sequence[str] | None = None  # None: those of `args` that the op writes.
    constants: Mapping[str, Any] = field(default_factory=dict)
    faults: Mapping[str, str] = field(default_factory=dict)
    work: int = 1 << 15
    team: int = 128
    scratch: int = 0


_Launcher = TypeVar("_Launcher", bound=Callable[..., Iterable[Launch]])
_ADDED: dict[tuple[str, str], str] = {}  # The digest of each op's kernel of each name.


def temporary(dtype: str, *shape: Any) -> Any:
    """A dense tensor that one launch of a call writes, and later ones read."""
    if dtype not in DTYPES:
        raise SpecError(f"temporary: {_unknown('dtype', dtype, DTYPES)}")
    return operands.temporary(dtype, *shape)


def ceil_div(a: Any, b: Any) -> Any:
    """a / b rounded up, for sizes that may be known only at run time."""
    return symbolic.ceil_div(a, b)


def kernel(
    op: Callable[..., Any], *, device: str | None = None
) -> Callable[[_Launcher], _Launcher]:
    """Offer a kernel for an op, the plug-in's or kernmill's. It comes before kernmill's own.

    The function names the op's arguments and results that it handles, and `target` if it wants
    that. It yields launches, or declines a call by raising `UnsupportedError`.
    """
    name = getattr(op, "__name__", "")
    if getattr(op, "__module__", "") != "kernmill.ops" or name not in public_ops():
        raise SpecError(f"op: expected a function of kernmill.ops or of extend.op, got {op!r}")
    if device not in (None, "cpu", "cuda", "hip"):
        raise SpecError(_unknown("device", device, ("cpu", "cuda", "hip")))

    def register(function: _Launcher) -> _Launcher:
        origin = _plugins.origin_of(function)
        spec, wanted = public_ops()[name], inspect.signature(function).parameters
        offered = dict.fromkeys([*spec.signature.parameters, *spec.results, "target"])
        if unknown := [key for key in wanted if key not in offered]:
            raise SpecError(f"{origin.name}: {_unknown('parameter', unknown[0], offered)}")
        identity = f"{origin.module} {origin.name} {device} {origin.digest}"
        if (known := _ADDED.get((name, origin.name))) == identity:
            return function
        if known:
            raise SpecError(f"{name} has a kernel {origin.name} already: to change it, restart")

        def launches(call: internal.Call, target: Target) -> list[internal.Launch]:
            if reason := next(_unhandled(spec, call, wanted), None):
                raise UnsupportedError(reason)
            given = {key: target if key == "target" else call[key] for key in wanted}
            return [_checked(launch, given, call, origin) for launch in function(**given)]

        def unmet(call: internal.Call, target: Target) -> Iterator[str]:
            try:
                launches(call, target)
            except UnsupportedError as why:
                yield str(why)

        for file, text in origin.templates.items():
            render.PLUGIN_TEMPLATES[f"{origin.module}:{file}"] = text
        added = internal.Kernel(name, origin.name, "tuned", launches, device, unmet)
        KERNELS.insert(len(_ADDED), added)
        _ADDED[name, origin.name] = identity
        _cache.PLUGINS.setdefault(name, []).append(identity)
        return function

    return register


def _unhandled(spec: Op, call: internal.Call, wanted: Container[str]) -> Iterator[str]:
    """So an option that a later release adds is never ignored by a kernel that predates it."""
    formals = spec.signature.parameters
    for name, value in call.args.items():
        if isinstance(value, Packed):
            yield f"takes no quantized {name}"
        elif name not in wanted and (name not in formals or value != formals[name].default):
            yield f"does not take {name}"


def _checked(
    launch: Launch, given: Mapping[str, Any], call: internal.Call, origin: _plugins.Origin
) -> internal.Launch:
    if not isinstance(launch, Launch):
        raise SpecError(f"{origin.name}: expected it to yield extend.Launch, got {launch!r}")
    usual = {name: value for name, value in given.items() if isinstance(value, View | Real)}
    args = usual if launch.args is None else launch.args
    writes = [n for n in call.writes if n in args] if launch.writes is None else launch.writes
    if problem := next(_problems(launch, args, writes, call, origin), None):
        raise SpecError(f"{origin.name}: {problem}")
    restated: dict[str, Any] = {
        "template": f"{origin.module}:{launch.template}",
        "args": {name: Real.of(v) if isinstance(v, float) else v for name, v in args.items()},
        "writes": tuple(writes),
        "faults": {code: f"{call.op}: {message}" for code, message in launch.faults.items()},
    }
    return internal.Launch(**vars(launch) | restated)


def _problems(
    launch: Launch,
    args: Mapping[str, Any],
    writes: Sequence[str],
    call: internal.Call,
    origin: _plugins.Origin,
) -> Iterator[str]:
    if launch.template not in origin.templates:
        yield _unknown("template", launch.template, origin.templates)
    if type(launch.units) is not int and getattr(launch.units, "is_integer", None) is not True:
        yield f"units: expected a whole number, as from ceil_div, got {launch.units!r}"
    for name in ("work", "team", "scratch"):
        if type(value := getattr(launch, name)) is not int or value < (name != "scratch"):
            yield f"{name}: expected a count that is fixed when compiling, got {value!r}"
    if launch.team % 32 or launch.team > 1024:
        yield f"team: expected a multiple of 32 up to 1024, got {launch.team}"
    for name, value in launch.constants.items():
        if not isinstance(value, int | float | str | tuple | None) or isinstance(value, Real):
            yield f"constants: {name}: expected a fixed number, string or tuple, got {value!r}"
    written = {call[name].storage for name in call.writes if call[name] is not None}
    only_read = {view.storage for view in call.views()} - written
    for name in writes:
        if not isinstance(view := args.get(name), View) or view.storage in only_read:
            yield f"writes: expected temporaries, and tensors that the op writes, got {name!r}"
