"""What `km.jit` spends on guards in a decode step: `python -m benchmarks.cpu.guards`.

In CPU time, on one thread. "Guard" is the walk over the function's state. "All checks" also has the
taking apart of the arguments and the test of every tensor's type: it is a call that runs nothing.
"""

import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import kernmill as km
from examples import llama
from kernmill import ops
from kernmill._jit.guarded import Guarded
from kernmill._jit.views import ResultViews

Step = Callable[[], object]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.eps = nn.Parameter(torch.ones(width)), 1e-5
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.silu_and_mul(self.up(ops.rms_norm(x, self.norm, eps=self.eps))))


def _modules(width: int) -> Step:
    return partial(km.jit(nn.Sequential(*(Block(width) for _ in range(32)))), torch.ones(1, width))


def _example() -> Step:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=49152, tie_word_embeddings=True)
    model = llama.Model(transformers.LlamaForCausalLM(config), "cpu", "int4")
    return llama.Sequence(model, 64)._decode_step


def _microseconds(step: Step) -> float:
    return min(timeit.repeat(step, timer=time.process_time, number=20, repeat=10)) / 20 * 1e6


def _measure(make: Callable[[], Step]) -> tuple[float, float, float]:
    step, calls = make(), list[Any]()
    with mock.patch.object(Guarded, "__call__", lambda *call: calls.append(call)):
        step()
    [(compiled, args, kwargs)] = calls
    whole = _microseconds(partial(compiled, args, kwargs))
    [variant] = compiled._latest.values()
    guard = _microseconds(partial(variant.guard.state, [compiled._function]))
    idle = Guarded(compiled._function, compiled._dynamic)
    with mock.patch.object(ResultViews, "check", lambda *_: len):
        return whole, guard, _microseconds(partial(idle, args, kwargs))


@torch.no_grad()
def main() -> None:
    km.set_num_threads(1)
    print("| Model | Step, µs | Guard | All checks |\n|---|---|---|---|")
    for name, make in {
        "`examples/llama.py`, SmolLM2-135M's shape in int4": _example,
        "97 modules: 32 MLPs of width 576 in f32": partial(_modules, 576),
        "The same at width 128": partial(_modules, 128),
    }.items():
        whole, *parts = _measure(make)
        shares = " | ".join(f"{part:.0f} µs, {part / whole:.1%}" for part in parts)
        print(f"| {name} | {whole:.0f} | {shares} |")


if __name__ == "__main__":
    main()
