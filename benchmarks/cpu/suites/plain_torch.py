"""Stock PyTorch code through the backend, against eager torch and Inductor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.case import Case
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import Workload

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
_VOCABULARY = 151_936


class _Code(Workload):
    """Eager torch gives the reference."""

    def __init__(self, function: Callable[..., Tensor], *args: Any) -> None:
        self.function, self.args = function, args

    def reference(self) -> Tensor:
        return self.function(*self.args).float()


def _layer(layer: torch.nn.Module, x: Tensor, **options: Any) -> _Code:
    layer = layer.to(x.dtype).eval()
    return _Code(lambda x: layer(x, **options), x)


def _qwen3(tokens: int, dtype: torch.dtype) -> _Code:
    """Of Qwen3-0.6B."""
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = qwen3.Qwen3Config(**sizes, **heads, attn_implementation="sdpa")
    x = torch.randn(1, tokens, 1024).to(dtype)
    angles = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(tokens)[None])
    return _layer(qwen3.Qwen3DecoderLayer(config, 0), x, position_embeddings=angles)


def _gpt2(tokens: int, dtype: torch.dtype) -> _Code:
    from transformers.models.gpt2 import modeling_gpt2 as gpt2

    block = gpt2.GPT2Block(gpt2.GPT2Config(attn_implementation="sdpa"), 0)
    return _layer(block, torch.randn(1, tokens, 768).to(dtype))


def _of_logits(function: Callable[[Tensor], Tensor], rows: int) -> _Code:
    return _Code(function, 3 * torch.randn(rows, _VOCABULARY))


def _case(backend: str | None, code: _Code) -> Case:
    """torch.compile keeps a function's graphs with its code, so each contender gets a copy."""
    if backend is None:
        return Case(partial(code.function, *code.args))

    def call(*args: Any) -> Tensor:
        return code.function(*args)

    call.__code__ = call.__code__.replace()
    return Case(
        partial(torch.compile(call, backend=backend, fullgraph=True, dynamic=False), *code.args)
    )


_ON_LOGITS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "argmax": lambda x: x.argmax(-1),
    "top-50": lambda x: x.topk(50).values,
    "sort": lambda x: x.sort(descending=True).values,
}
_EAGER = {"torch eager": partial(_case, None)}
_BOTH = _EAGER | {"torch inductor": partial(_case, "inductor")}
_OURS = partial(_case, "kernmill")

ROWS = [
    Row(f"backend {name} {label} T={tokens}", partial(make, tokens, dtype), _OURS, _BOTH, None)
    for name, make in (("Qwen3 layer", _qwen3), ("GPT-2 block", _gpt2))
    for label, dtype in _DTYPES.items()
    for tokens in (1, 16, 128, 1024)
] + [
    Row(
        f"backend {name} {rows}x{_VOCABULARY}",
        partial(_of_logits, function, rows),
        _OURS,
        _EAGER,
        None,
    )
    for name, function in _ON_LOGITS.items()
    for rows in (1, 16)
]
