"""What every contender gives the race."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Unavailable(Exception):
    """The library is missing, or this build of it lacks the feature."""


@dataclass(frozen=True)
class Case:
    """One call with its own copy of the weights or cache, packed and compiled beforehand.

    `run` is what a server pays per step, including any quantization of activations. `result`
    turns what it returns into the reference's order, and is not timed.
    """

    run: Callable[[], Any]
    nbytes: int = 0  # Of the data that must not stay in the CPU's caches. 0: do not rotate.
    result: Callable[[Any], Tensor] = lambda returned: returned
