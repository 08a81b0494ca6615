"""Activations and rotary embeddings. Each is one template for CPUs and GPUs alike."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index
from kernmill.templates.rows import fused
from kernmill.templates.rows.config import Stages
from kernmill.templates.symbolic import ceil_div, round_up


def _activation(call: Call, target: Target) -> Iterator[Launch]:
    stages = Stages(call["activation"], call["gate"], stepwise=bool(call["stepwise"]))
    yield fused.launch(stages, call.operands())


def _silu_and_mul(call: Call, target: Target) -> Iterator[Launch]:
    yield fused.launch(Stages("silu", "first"), call.operands())


def rotary_embedding(call: Call) -> Launch:
    (tokens, heads, head_size), pairs = call["q"].shape, call["cos_sin_cache"].shape[1] // 2
    kv_heads = call["k"].shape[1] if call["k"] else 0
    threads_per_row = min(32, fused.power_of_two_from(ceil_div(pairs, 8)))
    threads = (heads + kv_heads) * threads_per_row
    team = round_up(ceil_div(threads, ceil_div(threads, 512)), 32)
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "pairs": pairs}
    options = {name: call[name] for name in ("neox", "stepwise")}
    resident = fused.resident_blocks(call["q"], team, 40)
    return Launch(
        "rows/rotary_embedding.cc.j2",
        units=tokens,
        args=call.operands(),
        writes=("q", "k"),
        constants=sizes | options | {"threads_per_row": threads_per_row, "resident": resident},
        faults={"BAD_POSITION": bad_index(call.op, "positions", "-1 or a row of cos_sin_cache")},
        work=2 * (heads + kv_heads) * pairs,
        team=team,
        brief=True,
    )


KERNELS = (
    Kernel("activation", "rows", "tuned", _activation),
    Kernel("gated_activation", "rows", "tuned", _activation),
    Kernel("silu_and_mul", "rows", "tuned", _silu_and_mul),
    Kernel("rotary_embedding", "rows", "tuned", lambda call, target: [rotary_embedding(call)]),
)
