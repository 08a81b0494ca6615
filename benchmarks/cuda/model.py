"""The example's decode step beside `transformers`, on a model of SmolLM2-135M's shape."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from examples.llama import Model, Sequence

PROMPT, TOKENS = list(range(100, 164)), 64
_SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def random_model() -> Any:
    import transformers

    config = transformers.LlamaConfig(**_SHAPE)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def sequences(source: Any, device: str) -> dict[str, Sequence]:
    found = {}
    for kind in (None, "int4"):
        sequence = Sequence(Model(source, device, kind), len(PROMPT) + TOKENS)
        sequence.prefill(PROMPT)
        found[f"kernmill {kind or 'bf16'}, one CUDA graph"] = sequence
    return found


def tokens_per_second() -> dict[str, float]:
    """Greedy decoding, with each token read by the host, and less the time of the first."""
    source = random_model()
    ours = sequences(source, "cuda")
    source, prompt = source.cuda(), torch.tensor([PROMPT], device="cuda")
    with torch.no_grad():
        expected = source(prompt).logits[0, -1].float()
    logits = next(iter(ours.values())).prefill(PROMPT).flatten()
    if not (error := (logits - expected).norm() / expected.norm()) < 0.05:
        raise AssertionError(f"the logits differ from those of transformers by {error:.2g}")

    def greedy(sequence: Sequence, count: int) -> object:
        return list(sequence.greedy(PROMPT, count))

    def generate(count: int) -> object:
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return source.generate(prompt, do_sample=False, **limits).tolist()

    contenders = {name: partial(greedy, sequence) for name, sequence in ours.items()}
    contenders["transformers bf16, `generate` as it comes"] = partial(generate)
    return {name: _rate(run) for name, run in contenders.items()}


def _rate(run: Callable[[int], object]) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        run(count)
        return time.perf_counter() - start

    return (TOKENS - 1) / statistics.median(seconds(TOKENS) - seconds(1) for _ in range(3))
