"""A plug-in's op: a checked, smaller form of the specs in `compiler/specs/`."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernmill import _cache, _plugins, ops  # noqa: F401  (ours are published first)
from kernmill._jit import eager
from kernmill.compiler.specs import OPS, Op
from kernmill.compiler.specs.spec import Inference, Scalar
from kernmill.errors import SpecError, _unknown
from kernmill.runtime.dtypes import DTYPES

Function = Callable[..., Any]
Rules = Callable[[dict[str, Any]], Mapping[str, Any] | None]

_SIZE = r"(\d+\*)?\w+(\+\d+)?"
_TYPE = re.compile(rf"([\w|]+)\[((\.\.\.|{_SIZE})(, {_SIZE})*)?\]", re.ASCII)
_FLOATS, _OPTIONS = (float, float | None), (bool, int, int | None, str, str | None)
# Spec files, an op's function and a kernel's `Args` have their own uses for these.
_RESERVED = {"op", "kernel", "target", "spec", "run", "record"}
_RESERVED |= {"status", "scratch", "report", "admits"}
_PUBLISHED: dict[str, tuple[str, Function]] = {}


def op(
    *,
    types: Mapping[str, str],
    results: Mapping[str, str] | None = None,
    dynamic: Iterable[str] = (),
    writes: Iterable[str] = (),
    rules: Rules | None = None,
    generated: bool = False,
) -> Callable[[Function], Function]:
    """Make a PyTorch definition an op, and give the function that calls it."""

    def register(definition: Function) -> Function:
        origin = _plugins.origin_of(definition)
        if origin.name in OPS:
            digest, function = _PUBLISHED.get(origin.name, ("", definition))
            if digest != f"{origin.module} {origin.digest}":
                raise SpecError(f"{origin.name} is an op already: to change one, restart Python")
            return function
        signature = inspect.signature(definition, eval_str=True)
        formals = signature.parameters.items()
        spec = Op(
            _renamed(definition, origin.name, signature),
            types=_spaced(types),
            results=_spaced(results or {}),
            dynamic=_names(dynamic),
            scalars={n: Scalar("f32") for n, p in formals if p.annotation in _FLOATS},
            writes=_names(writes),
            rules=rules and functools.partial(_apply, rules),
            generated=generated,
        )
        if problem := next(iter(_problems(spec, signature)), None):
            raise SpecError(f"{origin.name}: {problem}")
        function = eager.publish(spec)
        function.definition = definition  # type: ignore[attr-defined]
        OPS[spec.name], _PUBLISHED[spec.name] = spec, (f"{origin.module} {origin.digest}", function)
        _cache.PLUGINS[spec.name] = [origin.digest]
        return function

    return register


def _renamed(definition: Function, name: str, signature: inspect.Signature) -> Function:
    renamed: Any = functools.wraps(definition)(lambda *args, **kwargs: definition(*args, **kwargs))
    renamed.__name__ = renamed.__qualname__ = name
    renamed.__signature__, renamed.__doc__ = signature, definition.__doc__ or "A plug-in's op."
    return renamed


def _spaced(types: Mapping[str, str]) -> dict[str, str]:
    return {name: "".join(str(text).split()).replace(",", ", ") for name, text in types.items()}


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _apply(rules: Rules, call: Inference) -> None:
    options = {n: v for n, v in call.args.items() if isinstance(v, int | str)}
    sizes = {name: size for name, size in call.sizes.items() if name.isidentifier()}
    call.sizes.update(rules(options | sizes) or {})


def _words(types: Mapping[str, str]) -> set[str]:
    """The names of the sizes."""
    sizes = " ".join(text.partition("[")[2] for text in types.values())
    return set(re.findall(r"\.\.\.|[A-Za-z_]\w*", sizes))


def _problems(spec: Op, signature: inspect.Signature) -> Iterable[str]:
    formals = signature.parameters
    for name, formal in formals.items():
        if formal.kind not in (formal.POSITIONAL_OR_KEYWORD, formal.KEYWORD_ONLY):
            yield f"{name}: expected a parameter that can be passed by name"
        if name in _RESERVED or name in spec.results:
            yield f"{name}: expected another name, since this one is reserved or a result's"
        if name not in spec.types and formal.annotation not in (*_FLOATS, *_OPTIONS):
            yield f"{name}: expected an entry in `types`, or an annotation: float, int, bool or str"
    if not spec.types or not (spec.results or spec.writes):
        yield "expected at least one tensor in `types`, and `results` or `writes`"
    for what, names, known in (
        ("parameter", spec.types, formals),
        ("tensor to write", spec.writes, spec.types),
        ("dynamic size", spec.dynamic, _words(spec.types)),
        ("size of a result", () if spec.rules else _words(spec.results), _words(spec.types)),
    ):
        yield from (_unknown(what, name, sorted(known)) for name in names if name not in known)
    has_t = any(text.startswith("T[") for text in spec.types.values())
    for name, text in (*spec.types.items(), *spec.results.items()):
        classes = ("T",) * has_t if name in spec.results else ("T", "float", "index")
        if not (match := _TYPE.fullmatch(text)):
            yield f'{name}: expected a type such as "T[..., hidden]", got {text!r}'
            continue
        for dtype in [match[1]] if name in spec.results else match[1].split("|"):
            if dtype not in (*classes, *DTYPES):
                yield f"{name}: {_unknown('dtype', dtype, (*classes, *DTYPES))}"
    if spec.generated and (list(spec.results) != ["out"] or spec.writes):
        yield "generated: expected an op whose one result is `out`, and that writes nothing else"
