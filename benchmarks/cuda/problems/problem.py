"""What every problem has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks.cuda.timing import Run

T = TypeVar("T")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

# Given the number of a copy of the data, a contender makes a call on that copy.
Contenders = dict[str, Callable[[int], Run]]


@dataclass
class Problem(ABC):
    """Its fields are sizes. Its tensors are made at their first use, on `device`."""

    device: str = field(default="meta", kw_only=True)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def family(self) -> str: ...

    @property
    def group(self) -> Hashable:
        """The problems of a group have the same weights."""
        return self.name

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The least that must pass through device memory."""

    @property
    @abstractmethod
    def rotated(self) -> int:
        """The bytes that differ between copies."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def reference(self) -> Tensor:
        """The result for copy 0, in f32."""

    @abstractmethod
    def ours(self) -> Contenders:
        """The one that is ranked is called "kernmill"."""

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, made once for the group."""
        store = _store(self.group, self.device)
        if key not in store:
            store[key] = make()
        return store[key]

    def copy_of(self, key: str, copy: int, make: Callable[[], T]) -> T:
        """The same at addresses of its own for each copy."""
        first = self.kept(key, make)
        return self.kept((key, copy), lambda: deepcopy(first)) if copy else first

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=BF16, device=self.device)

    def ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def empty(self, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


@lru_cache(maxsize=1)
def _store(group: Hashable, device: str) -> dict[Hashable, Any]:
    return {}
