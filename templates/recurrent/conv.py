"""Launches the convolution, which is one template for CPUs and GPUs."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.recurrent import sequences
from kernmill.templates.symbolic import ceil_div

_STRIP = 1024  # Channels of a unit.


def _conv(call: Call, target: Target) -> Iterator[Launch]:
    (batch, tokens, dim), width = call["x"].shape, call["weight"].shape[1]
    strip = min(dim, _STRIP)
    held, chunk = (ceil_div(strip, target.lanes), 64) if target.device == "cpu" else (1, 16)
    yield sequences.launch(
        "recurrent/conv.cc.j2",
        call,
        tokens,
        units=batch * ceil_div(tokens, chunk) * ceil_div(dim, strip),
        constants={
            "dim": dim,
            "width": width,
            "activation": call["activation"],
            "transposed": call.op == "_conv_transposed_states",
            "held": held,
            "chunk": chunk,
        },
        work=8 * strip,
        team=team_for(strip),
    )


KERNELS = tuple(
    Kernel(op, "window", "tuned", sequences.cleared(_conv))
    for op in ("causal_conv1d", "_conv_transposed_states")
)
