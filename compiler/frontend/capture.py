"""Stand-ins for the tensors that a traced function finds by itself: in a module, or a closure.

Given a real tensor, torch's tracer would run some ops on it, writes too, and bake in its values.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kernmill.compiler.frontend.aliasing import RELABELS
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.errors import UnsupportedError
from kernmill.runtime.call import arrays

_LIBRARY = torch.library.Library("kernmill_trace", "DEF")
_LIBRARY.define("captured(int n, int[] shape, int[] strides, ScalarType t, Device d) -> Tensor")


def _captured(n: int, shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


torch.library.register_fake("kernmill_trace::captured", _captured, lib=_LIBRARY)
_CAPTURED = torch.ops.kernmill_trace.captured.default


class Capture(TorchFunctionMode):
    """Each stand-in is one node of the trace. A meta tensor's claims to be on `device`."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._arrays: list[Any] = []
        self._stand_ins: dict[int, Tensor] = {}  # By the array's id.
        self._tensors: dict[int, Tensor] = {}  # By the stand-in's.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        elif func in (Tensor.data.__set__, Tensor.set_):  # type: ignore[attr-defined]
            raise UnsupportedError("a compiled function cannot give a tensor other memory")
        elif func in RELABELS and not isinstance(args[0], FakeTensor):
            raise UnsupportedError("a compiled function cannot reshape its state in place")
        args, kwargs = tree_map(self._traced, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return self._tensors.get(id(result), result)  # So that `self.n += 1` rebinds nothing.

    def _traced(self, value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(self._traced, (value.start, value.stop, value.step)))
        return self.stand_in(value) if isinstance(value, Tensor) else value

    def stand_in(self, array: Any) -> Tensor:
        if isinstance(array, FakeTensor):
            return array
        if id(array) not in self._stand_ins:
            facts = arrays.describe("a captured tensor", array)[1]
            dtype = array.dtype if isinstance(array, Tensor) else torch_dtype(facts.dtype)
            is_placed = isinstance(array, Tensor) and facts.device != "meta"
            device = torch.device(facts.device if is_placed else self._device)
            layout = facts.shape, facts.strides, dtype, device
            made = _CAPTURED(len(self._arrays), *layout)
            self._arrays.append(array)
            self._stand_ins[id(array)] = made
            if isinstance(array, Tensor):
                self._tensors[id(made)] = array
        return self._stand_ins[id(array)]

    def take(self, graph: Graph) -> dict[Node, Any]:
        """The array of each stand-in that the trace uses. The others leave the graph."""
        found = {}
        for node in graph.find_nodes(op="call_function", target=_CAPTURED):
            if node.users:
                found[node] = self._arrays[node.args[0]]
            else:
                graph.erase_node(node)
        self._arrays, self._tensors = [], {}  # torch's tracer leaves cycles that lead here.
        return found
