"""Many LoRA adapters in one batch."""

from kernmill._conformance.reference.common import Array


def add_lora(y: Array, x: Array, down: Array, up: Array, ids: Array, scale: float = 1.0) -> None:
    for token, adapter in enumerate(ids):
        if adapter >= 0:
            y[token] += scale * (up[adapter] @ (down[adapter] @ x[token]))
