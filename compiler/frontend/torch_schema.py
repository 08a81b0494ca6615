"""The schemas of `torch.ops.kernmill.*`, as they derive from the specs.

A quantized `weight` is passed as its codes, with the rest in `weight_buffers` and its
`Weight.descriptor` in `weight_descriptor`. Passing a keyword-only tensor that is written, such as
`out`, or an option that asks for one more result, selects an overload. An output that is passed is
not among the results.
"""

from collections.abc import Iterator

from kernmill.compiler.specs import Op

_OPTION_TYPES = {bool: "bool", int: "int", int | None: "int?", str: "str", str | None: "str?"}


def switches(op: Op) -> list[str]:
    """The arguments that select an overload."""
    formals = op.signature.parameters
    written = [name for name in op.writes if formals[name].kind is formals[name].KEYWORD_ONLY]
    return [*dict.fromkeys(op.result_flags.values()), *written, *op.outputs]


def _written(op: Op) -> dict[str, str]:
    """The types of the tensors that the op changes."""
    labels = *zip(op.writes, "abcdefgh", strict=False), *zip(op.outputs, "zyxw", strict=False)
    return {name: f"Tensor({label}!)" for name, label in labels}


def overload(op: Op, chosen: tuple[str, ...]) -> tuple[list[str], str]:
    """An overload's positional names, and its schema."""
    formals = dict(_formals(op))
    keywords = [f"{_written(op).get(name, 'bool')} {name}" for name in chosen]
    returned = [
        "Tensor"
        for name in op.results
        if name not in chosen and op.result_flags.get(name, "") in ("", *chosen)
    ]
    listed = ", ".join([*formals.values(), *["*"] * bool(keywords), *keywords])
    return list(formals), f"({listed}) -> ({', '.join(returned)})"


def _formals(op: Op) -> Iterator[tuple[str, str]]:
    for name, parameter in op.signature.parameters.items():
        if name in switches(op):
            continue
        if name in op.writes:
            kind = _written(op)[name] + "?" * op.is_optional(name)
        elif name in op.types:
            kind = "Tensor" + "?" * op.is_optional(name)
        elif name in op.scalars:  # These types let a symbolic number through.
            kind = "Scalar" if op.scalars[name].type == "f32" else "SymInt"
            kind += "?" * op.is_optional(name)
        else:
            kind = _OPTION_TYPES[parameter.annotation]
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield name, f"{kind} {name}{default}"
    for name in op.quantizable:
        yield f"{name}_buffers", f"Tensor[]? {name}_buffers=None"
        yield f"{name}_descriptor", f"str? {name}_descriptor=None"
