"""RMSNorm and LayerNorm, as a stage of rows/fused.cc.j2."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.rows import fused
from kernmill.templates.rows.config import Stages


def _norm(kind: str, call: Call, target: Target) -> Iterator[Launch]:
    offset, stepwise = bool(call["unit_offset"]), bool(call["stepwise"])
    stages = Stages(norm=kind, unit_offset=offset, stepwise=stepwise, round_sum=stepwise)
    yield fused.launch(stages, call.operands(), target)


KERNELS = (
    Kernel("rms_norm", "rows", "tuned", partial(_norm, "rms")),
    Kernel("layer_norm", "rows", "tuned", partial(_norm, "layer")),
)
