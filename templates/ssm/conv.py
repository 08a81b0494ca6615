"""Launches the convolution, which is one template for CPUs and GPUs."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.ssm import sequences
from kernmill.templates.symbolic import ceil_div

_CHANNEL_BLOCK = 1024  # Channels of a unit.


def _conv(call: Call, target: Target) -> Iterator[Launch]:
    (batch, tokens, dim), width = call["x"].shape, call["weight"].shape[1]
    channel_block = min(dim, _CHANNEL_BLOCK)
    held, chunk = (ceil_div(channel_block, target.lanes), 64) if target.device == "cpu" else (1, 16)
    yield sequences.launch(
        "ssm/conv.cc.j2",
        call,
        tokens,
        units=batch * ceil_div(tokens, chunk) * ceil_div(dim, channel_block),
        constants={
            "dim": dim,
            "width": width,
            "activation": call["activation"],
            "transposed": call.op == "_conv_transposed_states",
            "held": held,
            "chunk": chunk,
        },
        work=8 * channel_block,
        team=team_for(channel_block),
    )


KERNELS = tuple(
    Kernel(op, "window", "tuned", _conv) for op in ("causal_conv1d", "_conv_transposed_states")
)
