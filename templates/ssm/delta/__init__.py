"""Launches the delta rule and its kin."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, hopper
from kernmill.templates.ssm import sequences
from kernmill.templates.ssm.delta import mma
from kernmill.templates.ssm.delta.config import SHORT_KEY, config_of, launch, seqs_of
from kernmill.templates.symbolic import at_most, round_up

_FEW_TOKENS = 4  # A sequence, on average. For no more than these, chunks are mostly padding.


def _on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    delta = config_of(call)
    scratch = 4 * delta.key_size * round_up(delta.value_size, 2 * target.lanes)
    yield launch("cpu", call, delta, team=1, scratch=scratch, uneven=True)


def _steps(call: Call, columns: int, tile: int, resident: int) -> Launch:
    delta = replace(config_of(call), columns=columns)
    token = (2 + delta.by_channel) * round_up(delta.key_size, 32) + 2 * columns + 4
    return launch(
        "steps", call, delta, team=128, scratch=4 * tile * token, tile=tile, resident=resident
    )


def _on_gpu(
    call: Call, target: Target, chunks: bool = True, wgmma: bool = False
) -> Iterator[Launch]:
    """A decode step does little but move the states, so it has a launch of its own."""
    (batch, tokens, *_), delta = call["k"].shape, config_of(call)
    limit = max(_FEW_TOKENS, sequences.drafts(call))
    few = at_most(batch * tokens, limit * seqs_of(call))
    columns = 64 if delta.key_size <= SHORT_KEY and delta.value_size > 32 else 32
    decode = _steps(call, columns, tile=4, resident=3)
    yield replace(decode, when=few, form=f"steps for up to {limit} tokens a sequence")
    if chunks:
        yield from (
            replace(each, when=each.when * (1 - few)) for each in mma.launches(call, target, wgmma)
        )
    else:
        yield replace(
            _steps(call, columns=32, tile=16, resident=1), when=1 - few, form="steps for more"
        )


def _unmet_for_wgmma(call: Call, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from mma.unmet(call, target)


_OP = "gated_delta_rule"
KERNELS = (
    Kernel(_OP, "vector", "tuned", _on_cpu, "cpu"),
    Kernel(_OP, "wgmma", "tuned", partial(_on_gpu, wgmma=True), "cuda", _unmet_for_wgmma),
    Kernel(_OP, "mma", "tuned", _on_gpu, "gpu", mma.unmet),
    Kernel(_OP, "steps", "tuned", partial(_on_gpu, chunks=False), "gpu"),
)
