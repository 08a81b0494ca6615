"""A rendered kernel as people read it: what it serves, then its own code, formatted.

The primitives that it includes become headers beside it. The compiler is given none of this, so
equal kernels share one object whatever they serve, and a build does not wait for the formatter.
"""

import hashlib
import json
import re
import struct
import subprocess
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import jinja2

from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Real, View
from kernmill.templates.render import Site, environment, text_of

_PRIMITIVES = re.compile(r"(isa|common)/.*\.h\.j2")
_MARKED = re.compile(r"(?ms)^ *//<(\S+)\.h\.j2>\n(.*?)^ *//</\1\.h\.j2>\n")
_STYLE = {
    "BasedOnStyle": "Google",
    "ColumnLimit": 100,
    "SortIncludes": "Never",
    "DerivePointerAlignment": False,
    "AttributeMacros": ["INLINE", "INLINED", "OUTLINED", "SHARED"],
    "ForEachMacros": ["FOR_HEAD_VECS", "FOR_OWN", "FOR_ROW_VECS", "FOR_STEPS", "FOR_VECTORS"],
    "SpaceBeforeParens": "ControlStatementsExceptControlMacros",
}


def head(site: Site, calls: Iterable[Call]) -> str:
    """A comment with the calls that a kernel serves, how it is launched, and its configs."""
    launch = site.launch
    lines = [*dict.fromkeys(f"Op: {call.op}({_assignments(call.args)})" for call in calls)]
    team = f"{launch.team} threads and {launch.scratch} bytes of shared memory"
    team = f"one thread and {launch.scratch} bytes of scratch" if site.device == "cpu" else team
    cluster = f", in clusters of {launch.cluster}" if launch.cluster > 1 else ""
    lines += [f"Runs: {launch.form}"] * bool(launch.form)
    lines.append(f"Unit: {team}{cluster}")
    configs = {name: value for name, value in launch.constants.items() if _members(value)}
    lines += (f"{name}: {_shown(config)}" for name, config in configs.items())
    if others := _assignments({n: v for n, v in launch.constants.items() if n not in configs}):
        lines.append(f"Constants: {others}")
    wrap = textwrap.TextWrapper(100, "// ", "//     ", break_on_hyphens=False).fill
    return "".join(f"{wrap(line)}\n" for line in lines) + "\n"


def files(site: Site, calls: Iterable[Call], target: Target) -> Iterator[tuple[str, str]]:
    """The names and texts of a kernel's file and its headers, which compile to the same code."""
    headers: dict[str, str] = {}

    def moved(marked: re.Match[str]) -> str:
        text = re.sub(r"(?m)^ *//</?\S+\.h\.j2>\n", "", marked[2])
        headers[name := f"{marked[1]}_{hashlib.sha256(text.encode()).hexdigest()[:6]}.h"] = text
        return f'#include "{name}"\n'

    own = _MARKED.sub(moved, text_of(_marking(), site.variables, target, site.name))
    suffix = "cu" if target.device == "cuda" else "cc"
    yield f"{site.name}.{suffix}", head(site, calls) + _formatted(own)
    yield from ((name, _formatted(text)) for name, text in headers.items())


def _members(value: Any) -> Mapping[str, Any]:
    """Those of a config, which is a dataclass or a named tuple."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else {}


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_shown(v)}" for name, v in values.items() if v is not None)


def _shown(value: Any) -> str:
    """Unlike `repr`, it is short, and the same in every process."""
    if isinstance(value, View | Packed):
        return str(value.type)
    if isinstance(value, Real):
        is_fixed = isinstance(value.bits, int)
        return f"{struct.unpack('f', struct.pack('I', value.bits))[0]:g}" if is_fixed else "f32"
    if isinstance(value, Target):
        return value.name
    if members := _members(value):
        return f"{type(value).__name__}({_assignments(members)})"
    if isinstance(value, tuple | list | frozenset):
        order: Callable[..., list[str]] = sorted if isinstance(value, frozenset) else list
        return f"({', '.join(order(map(_shown, value)))})"
    return re.sub(r" at 0x\w+", "", str(value))


@cache
def _marking() -> jinja2.Environment:
    """It renders as the usual one does, but with a comment on either side of the primitives."""

    def load(name: str) -> str:
        assert usual.loader is not None
        text = usual.loader.get_source(usual, name)[0]
        return f"//<{name}>\n{text}//</{name}>\n" if _PRIMITIVES.fullmatch(name) else text

    usual = environment()
    return usual.overlay(loader=jinja2.FunctionLoader(load))


@cache
def _formatted(source: str) -> str:
    import clang_format

    command = clang_format.get_executable("clang-format"), f"--style={json.dumps(_STYLE)}"
    source = source.replace("UNROLL for ", "for /*UN*/ ")  # Or it would not see a loop.
    formatted = subprocess.check_output(command, input=source, encoding="utf-8")
    return formatted.replace("for /*UN*/ ", "UNROLL for ")
