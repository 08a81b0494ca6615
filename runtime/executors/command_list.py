"""Records the dispatches of a CPU entry once, and replays them with other addresses.

A call through IREE's virtual machine costs more than a small kernel, and far more if its addresses
are new. An entry made of microkernels alone needs it only once for each set of shapes: with a
command list in the status block, each kernel writes down its operands instead of running. See
`Dispatch` in templates/cpu.cc.j2.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernmill.runtime.artifact.manifest import ScalarParameter, Signature

_PLAY = ctypes.CFUNCTYPE(None)


def integer_positions(signature: Signature) -> list[int]:
    """The moving inputs that kernels may compute with. A command list is for one value of each."""
    scalars = (p for p in signature.parameters if isinstance(p, ScalarParameter))
    return [signature.moving.index(f"{p.name}.value") for p in scalars if p.type == "i32"]


def stand_ins(signature: Signature, inputs: Sequence[int]) -> list[int]:
    """The inputs to record with. Each half of an address or a float is its own position."""
    integers = integer_positions(signature)
    return [
        value if n in integers else 2 * n if name.endswith(".value") else 2 * n | (2 * n + 1) << 32
        for n, (name, value) in enumerate(zip(signature.moving, inputs, strict=True))
    ]


class CommandList:
    """`record` is given its address, and writes it. Playing it needs `scratch_bytes`."""

    def __init__(
        self,
        signature: Signature,
        module: object,
        scratch_bytes: int,
        record: Callable[[int], None],
    ) -> None:
        self._module = module  # It holds the code that the list points to.
        memory = (ctypes.c_uint64 * (signature.tape_bytes // 8 + 1))()
        record(ctypes.addressof(memory))
        self.scratch_bytes = scratch_bytes
        self.pack = struct.Struct(f"{len(signature.moving)}q").pack
        # A function of the status block's pointer and the packed inputs.
        self.play: Callable[[Any, bytes], None] = lambda control, inputs: None
        if memory[0]:
            self.play = partial(_PLAY(memory[0]), ctypes.byref(memory))
