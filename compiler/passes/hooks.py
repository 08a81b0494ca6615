"""Compiles attention's `score_mod` and `mask_mod` into the `Hook`s that its kernels take.

What does not depend on the key is computed once for each row, as scalars. The rest is a function
over a float, or over a CPU's vectors.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kernmill.compiler.backend import scalar_body
from kernmill.compiler.frontend.trace import isolated
from kernmill.compiler.graph import Ref, Region
from kernmill.compiler.passes.aten import scalars
from kernmill.compiler.passes.aten.scalars import ELEMENT, EXPECT, PLACEHOLDER
from kernmill.errors import UnsupportedError
from kernmill.runtime.dtypes import FLOATS
from kernmill.templates.attention.variants.base import Hook, RowOperand
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real

_BY_KEY = (*FLOATS, "i32", "i64")
_BY_ROW = (*_BY_KEY, "f64")
_OF_ROW = "(a, seq, head, q_index)"


def compiled(call: Call) -> Call:
    """With a `Hook` for each hook's region, and the tensors and numbers that those read."""
    args: dict[str, Any] = {}
    for name, hook in call.args.items():
        if isinstance(hook, Region):
            try:
                printer = _Printer(call.op, name, isolated(scalars.decompose, hook))
                args |= {name: printer.hook()} | printer.args
            except UnsupportedError as why:
                raise UnsupportedError(f"{call.op}: {name}: {why}{_line(hook, why)}") from None
    return replace(call, args={**call.args, **args}) if args else call


def _line(hook: Region, why: Exception) -> str:
    """That of the op which a refusal names first."""
    lines = {hook.instructions[v.number].name: at for v, at in reversed(hook.origins.items())}
    return next((lines[word] for word in re.findall(r"\w+", str(why)) if word in lines), "")


class _Printer:
    def __init__(self, op: str, name: str, region: Region) -> None:
        self._op, self._name, self._region = op, name, region
        self.args: dict[str, Any] = {}
        self._faults: dict[str, str] = {}  # By message.
        self._result = region.outputs[0].value
        self._checks = [v for v in region.types if self._function(v) is EXPECT]
        self._by_key, self._by_score = (
            self._following("score", "kv_index"),
            self._following("score"),
        )

    def hook(self) -> Hook:
        name, region = self._name, self._region
        ends = [self._result, *(check for check in self._checks if check in self._by_key)]
        by_row = {v for v in region.types if v not in self._by_key and not self._is_constant(v)}
        values = region.ancestors(ends, known=by_row)
        hoisted = {v: f"{name}_row{n}" for n, v in enumerate(v for v in values if v in by_row)}
        functions = [self._key_function(values, hoisted), self._key_count_function()]
        functions += (self._row_function(label, value) for value, label in hoisted.items())
        operands = [each for pair in hoisted.items() for each in self._row_operands(*pair)]
        passed = [operand.name for operand in operands]
        operands.append(RowOperand("int", f"{name}_keys", f"{name}_keys_of{_OF_ROW}"))
        key, is_seen = "kv_index", f"(kv_index < {name}_keys) & is_in_range(row, kv_index)"
        checked = self._by_key.intersection(self._checks)
        if name == "score_mod" and checked and not checked & self._by_score:
            key = f"nearest_seen(row, kv_index, {name}_keys)"  # Cheaper than a test of each key.
            is_seen = f"I(row.kv_begin) < min(I({name}_keys), I(row.kv_end))"
        score = "score" if name == "score_mod" else "F(0.0f)"
        used = f"user_{name}({', '.join(['a', 'row', score, key, is_seen, *passed])})"
        faults = tuple((label, message) for message, label in self._faults.items())
        parts: Any = {name: used, "functions": "\n".join(functions), "args": tuple(self.args)}
        return Hook(tuple(operands), faults=faults, by_head=bool(self._following("head")), **parts)

    def _following(self, *placeholders: str) -> set[Ref]:
        """The values that depend on these."""
        found: set[Ref] = set()
        for value in self._region.types:
            is_source = self._options(value).get("name") in placeholders
            if is_source or not found.isdisjoint(self._region.operands(value)):
                found.add(value)
        return found

    def _row_operands(self, value: Ref, label: str) -> list[RowOperand]:
        """A row keeps words, so an i64 takes two."""
        if (kind := self._scalar(value)) != "i64":
            return [RowOperand(kind, label, f"{label}_of{_OF_ROW}")]
        halves = {f"{label}_low": "", f"{label}_high": " >> 32"}
        return [RowOperand("int", n, f"int({label}_of{_OF_ROW}{by})") for n, by in halves.items()]

    def _row_function(self, label: str, value: Ref) -> str:
        """It reports no fault: `_key_count_function` does, for the rows that are not padding."""
        names: dict[Ref, str] = {}
        body = [*self._statements(self._region.ancestors([value]), names, _BY_ROW)]
        return _row_function(self._scalar(value), label, [*body, f"return {names[value]};"])

    def _key_count_function(self) -> str:
        values = self._region.ancestors(c for c in self._checks if c not in self._by_key)
        body = [
            "const int keys = keys_of_query(a, seq, q_index);",
            "const bool is_seen = keys > 0;",
            *self._statements(values, {}, _BY_ROW),
            "return keys;",
        ]
        return _row_function("int", f"{self._name}_keys", body)

    def _key_function(self, values: list[Ref], hoisted: dict[Ref, str]) -> str:
        region, formals, names = self._region, list[str](), {}
        for value, label in hoisted.items():
            formals += (f"{o.type[0].upper()} {o.name}" for o in self._row_operands(value, label))
            forms = {"bool": f"({label} != I(0))", "i64": f"joined({label}_low, {label}_high)"}
            names[value] = forms.get(region.dtype_of(value), label)
        body = [*self._statements([v for v in values if v not in hoisted], names, _BY_KEY)]
        formals[:0] = "const Args& a", "const R& row", "F score", "I kv_index", "Truth is_seen"
        head = "template <class R, class F, class I, class Truth>\n"
        head += f"INLINE auto user_{self._name}({', '.join(formals)})"
        return _function(head, [*body, f"return {names[self._result]};"])

    def _statements(
        self, values: list[Ref], names: dict[Ref, str], dtypes: tuple[str, ...]
    ) -> Iterator[str]:
        region = self._region
        for value in values:
            if value.kind == "in":
                given = region.inputs[value.number]
                field = self._argument(given)
                names[value] = f"F({field})" if isinstance(given, Real) else field
                continue
            function, options = self._function(value), self._options(value)
            operands = [names[operand] for operand in region.operands(value)]
            if function is PLACEHOLDER:
                names[value] = options["name"]
            elif function is EXPECT:
                yield self._check(value, f"{operands[0]} | !is_seen")
            elif function is ELEMENT:
                dtype, table = region.dtype_of(value), self._argument(options["table"])
                found = f"lookup<{scalar_body.scalar_type(dtype)}>({table}, {', '.join(operands)})"
                name = names[value] = f"v{len(names)}"
                yield f"const auto {name} = {found}{' != I(0)' * (dtype == 'bool')};"
            elif why := scalar_body.obstacle(region, value, dtypes):
                raise UnsupportedError(f"cannot use {region.origins[value]}, which {why}")
            elif form := self._quick_form(value):
                name = names[value] = f"v{len(names)}"
                yield f"const F {name} = {form.format(*operands)};"
            else:
                yield from scalar_body.statements(region, [value], names)

    def _check(self, value: Ref, holds: str) -> str:
        fault = self._fault(self._options(value)["message"])
        if value not in self._by_key:
            return f"expect(a, {holds}, {fault});"
        condition = "if (CHECKS_MASK) " if self._name == "mask_mod" else ""
        return f"{condition}note_fault(a, row, {holds}, {fault});"

    def _quick_form(self, value: Ref) -> str | None:
        """That of the built-in options, within a few ulps. Scores are inexact, unlike positions."""
        function, operands = self._function(value), self._region.operands(value)
        if value not in self._by_score:
            return None
        if function is torch.ops.aten.div.Tensor and operands[1] not in self._by_key:
            return "{} * (1.0f / {})"
        return "tanh({})" if function is torch.ops.aten.tanh.default else None

    def _argument(self, operand: Any) -> str:
        known = (name for name, other in self.args.items() if other == operand)
        self.args[name := next(known, f"{self._name}{len(self.args)}")] = operand
        return f"a.{name}"

    def _fault(self, message: str) -> str:
        label = f"BAD_{self._name.upper()}{len(self._faults)}"
        return self._faults.setdefault(f"{self._op}: {self._name}: {message}", label)

    def _scalar(self, value: Ref) -> Any:
        return scalar_body.scalar_type(self._region.dtype_of(value))

    def _is_constant(self, value: Ref) -> bool:
        """And so cheaper to repeat than to keep in a register."""
        return all(
            self._function(v) not in (PLACEHOLDER, ELEMENT) and self._region.dtype_of(v) != "f64"
            for v in self._region.ancestors([value])
            if v.kind == "value"
        )

    def _function(self, value: Ref) -> Any:
        return self._region.instructions[value.number].function

    def _options(self, value: Ref) -> dict[str, Any]:
        return self._region.instructions[value.number].kwargs


def _row_function(result: str, label: str, body: list[str]) -> str:
    head = f"INLINE {result} {label}_of(const Args& a, int seq, int head, int q_index)"
    return _function(head, ["using F = float;", "using I = int;", *body])


def _function(head: str, body: list[str]) -> str:
    return "".join([f"{head} {{\n", *(f"  {line}\n" for line in body), "}\n"])
