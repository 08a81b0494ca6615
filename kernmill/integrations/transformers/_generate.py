"""`kernmill generate`: streams a model's answer, and then its rates."""

import sys
import time
from typing import Any

import torch
import transformers

from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers._loading import from_pretrained, locate
from kernmill.runtime.call.status import check_errors


class _Streamer(transformers.TextStreamer):
    """Notes when the prompt, and then each token, arrives."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def generate(name: str, prompt: str, tokens: int, dtype: str | None, **options: Any) -> None:
    """It always takes the likeliest token. `options` are `from_pretrained`'s."""
    if tokens < 1:
        raise ArgumentError(f"--tokens: expected at least 1, got {tokens}")
    if str(options["device"]).startswith("cuda") and not torch.cuda.is_available():
        raise ArgumentError("--device cuda needs a GPU, and a build of torch with CUDA")
    model = from_pretrained(name, dtype=dtype and torch_dtype(dtype), **options)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise UnsupportedError(f"expected a model that continues text, got {type(model).__name__}")
    tokenizer = _tokenizer(name)
    ids = _encoded(tokenizer, prompt).to(model.device)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if not 0 < (length := ids.shape[1]) < limit:
        raise ArgumentError(f"--prompt: expected 1 to {limit - 1} tokens, got {length}")
    tokens = min(tokens, limit - length)

    def run(ids: torch.Tensor, count: int, **more: Any) -> None:
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=count, **more)

    with torch.inference_mode():
        run(ids[:, :2], min(tokens, 2))  # Compiles, which is not to be timed.
        run(ids, tokens, streamer=(streamer := _Streamer(tokenizer)))
    check_errors()
    start, first, *rest = streamer.times
    print(f"\nprefill: {length} tokens, {length / (first - start):.0f} tokens/s")
    if rest:
        print(f"decode: {len(rest)} tokens, {len(rest) / (rest[-1] - first):.1f} tokens/s")


def _tokenizer(name: str) -> Any:
    load = transformers.AutoTokenizer.from_pretrained
    try:
        return (
            load(path.parent, gguf_file=path.name)
            if (path := locate(name)).is_file()
            else load(name)
        )
    except (OSError, ValueError, KeyError) as why:
        raise ArgumentError(f"{name}: transformers finds no tokenizer there: {why}") from why


def _encoded(tokenizer: Any, prompt: str) -> torch.Tensor:
    if is_chat := bool(tokenizer.chat_template):
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor(
        [tokenizer.encode(prompt, add_special_tokens=not is_chat)], dtype=torch.long
    )
