"""A module of transformers as its own code, with its weights as arguments, for the compiler.

All layers of a model that have one structure then share one trace and one artifact. That is found
without a trace too, since the structure holds whatever the code can read, and a digest of the code.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn


@dataclass(frozen=True)
class Code:
    """A class, and those attributes of a module and of its config that the code names."""

    text: str  # Says all the rest.
    kind: Any = field(compare=False, repr=False)
    attributes: dict[str, Any] = field(compare=False, repr=False)
    config: dict[str, Any] = field(compare=False, repr=False)


class Own(NamedTuple):
    code: Code
    tensors: dict[str, Tensor]
    children: dict[str, Any]  # Each is another, or a part that runs on an op.

    def module(self) -> Any:
        """A stand-in for it."""
        twin = object.__new__(self.code.kind)
        nn.Module.__init__(twin)
        vars(twin).update(self.code.attributes | self.tensors, training=False)
        vars(twin).update(config=SimpleNamespace(**self.code.config), layer_idx=Opaque("layer_idx"))
        for name, child in self.children.items():
            twin._modules[name] = child.module() if hasattr(child, "module") else child
        return twin


class Opaque:
    """What code may pass on, but not look at: it differs among the calls that share a trace."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"it uses its {self._name}")

    __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __format__ = __str__ = _refuse
