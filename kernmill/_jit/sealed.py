"""`km.jit` for kernmill's own functions, whose artifacts are found without a trace.

A sealed function uses nothing but its arguments and kernmill's source, which every key covers. So
its signature finds its artifact, as an op's does.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from kernmill import _cache, ops
from kernmill._jit import compiled, eager
from kernmill._jit.arguments import LEAF, join, split
from kernmill.compiler.frontend.function import parameter
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import ScalarParameter
from kernmill.runtime.call import memo
from kernmill.runtime.drivers import devices
from kernmill.runtime.program import Program
from kernmill.targets import Target


class Sealed(compiled.Compiled):
    def __init__(self, name: str, function: Callable[..., Any], dynamic: compiled.Dynamic) -> None:
        super().__init__(function, dynamic)
        self._name = name
        self._bound: dict[Hashable, memo.Caller] = {}
        self._programs: dict[Hashable, Program] = {}

    def bind(self, first: Any) -> Callable[..., Any]:
        """The function with its first argument given. The others may not be containers.

        That argument is taken apart only now, and not at every call.
        """
        caller, leaves = self.caller_for(first)
        return lambda *rest: caller((*leaves, *rest))

    def caller_for(self, first: Any) -> tuple[memo.Caller, list[Any]]:
        """What takes the leaves of such a first argument and then the others, and those leaves.

        The caller holds none of them.
        """
        leaves: list[Any] = []
        structure = split(first, leaves)
        if structure not in self._bound:
            check = partial(self._check_bound, structure, len(leaves))
            self._bound[structure] = memo.memoized(check)
        return self._bound[structure], leaves

    def _check_bound(self, structure: Any, count: int, values: Sequence[Any]) -> memo.Caller:
        leaves: list[Any] = []
        args = join(structure, iter(values)), *values[count:]
        caller = self._check(split((args, {}), leaves), leaves)
        moving = itemgetter(*(n for n, v in enumerate(values) if split(v, []) is LEAF))
        return lambda values: caller(moving(values))

    def _check(self, structure: Any, leaves: Sequence[Any]) -> memo.Caller:
        values = dict(zip(self._names(structure), leaves, strict=True))
        device, types = eager.common_device(self._name, values), self._types(values)
        if device == "meta":
            build = partial(self._artifact, structure, types, device="cpu")
            return lambda leaves: _cache.on_meta(build, partial(self._body, structure, *leaves))
        key = structure, tuple(types.values()), device
        if key not in self._programs:
            artifact = self._artifact(structure, types, devices.target_of(device), device)
            self._programs[key] = Program(artifact, device)
        return self._programs[key].check(self._name, leaves)

    def _body(self, structure: Any, *leaves: Any) -> Any:
        args, kwargs = join(structure, iter(leaves))
        return self._function(*args, **kwargs)

    def _artifact(
        self, structure: Any, types: dict[str, Any], target: Target, device: str
    ) -> Artifact:
        def build() -> Artifact:
            body = partial(self._body, structure)
            return compiled.build(self._graph_of(body, types, target, device), target)

        tensors = [f"{k}: {v}" for k, v in types.items() if not isinstance(v, ScalarParameter)]
        constants = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(structure))
        description = f"({', '.join(tensors)}) with {constants}"
        parameters = (parameter(name, kind, target) for name, kind in types.items())
        return _cache.fetch(self._name, description, target, build, ops.__all__, parameters)
