"""What the compiler, the templates and the runtime know about a machine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    name: str
    device: Literal["cpu", "cuda", "hip", "vulkan", "metal"]
    arch: str  # The compiler's name for it.
    isa: str  # Its primitives: a file in templates/isa/cpu/, or a GPU's folder in templates/isa/.
    weight_layout: str
    features: tuple[str, ...]  # What a host must have to run its artifacts.
    lanes: int = 0  # CPUs: the floats in the widest vector.
    vector_registers: int = 0  # CPUs: how many such vectors fit in registers.
    dot_products: tuple[str, ...] = ()  # CPUs: the dtypes that a lane can sum products of.
    matrix_products: tuple[str, ...] = ()  # CPUs: the dtypes that a matrix unit multiplies.
    paired_registers: bool = False  # CPUs: a vector is two registers, so fewer are in flight.
    processors: int = 0  # GPUs: the SMs that tiles are chosen for.
    smaller_cards: tuple[int, ...] = ()  # GPUs: lower counts of SMs that get tiles of their own.
    shared_bytes: int = 0  # GPUs: the most shared memory that one block can have.
    warp: int = 32  # GPUs: the lanes that run in step.
    instructions: tuple[str, ...] = ()  # The optional ones that it has, as its `isa` names them.

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"
