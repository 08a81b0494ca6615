"""Many LoRA adapters in one batch. They are like experts, of which a token chooses one or none.

So a call is the experts' sort and two grouped GEMMs, as SGMV is in Chen et al., "Punica:
Multi-Tenant LoRA Serving" (2023). The second GEMM adds to y in its epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm.config import Hook, Operand
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.moe.grouped_gemm import _sort
from kernmill.templates.operands import temporary


def _add_lora(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x, y, down = call["x"], call["y"], call["down"]
    chosen = replace(call, args={**call.args, "ids": call["ids"].insert_axes(1, [1])})
    sort = _sort(backend, chosen, target, "ids", "down", "up")
    bad_id = {"BAD_ID": bad_index(call.op, "ids", "-1 or the id of an adapter")}
    yield from (replace(launch, faults={**launch.faults, **bad_id}) for launch in sort.launches)

    low, second = temporary(x.dtype, x.rows, down.shape[1]), sort.groups._replace(first=False)
    scaling = Hook(("acc *= row.scale;",), (Operand("scale", "row", call["scale"]),))
    adding = Hook(("acc += element.y;",), (Operand("y", "element", y),))
    shrink = Problem(x, down, None, low, None, sort.groups, fused=scaling)
    expand = Problem(low, call["up"], None, y, None, second, fused=adding)
    yield from backend.launches(shrink, target)
    yield from backend.launches(expand, target)


KERNELS = gemm.kernels("add_lora", _add_lora)
