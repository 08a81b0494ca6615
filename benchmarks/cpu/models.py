"""A whole model as work. It needs `transformers`, and downloads the model once."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.workloads import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 32  # With 16-bit scales, this makes 4.5 and 8.5 bits a weight, as in Q4_0 and Q8_0.


@cache
def checkpoint() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def pretrained(dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=dtype)


class Generation(Workload):
    """`count` tokens from an empty cache, `step` at a time. The result is the last logits."""

    def __init__(self, bits: int, count: int, step: int) -> None:
        import transformers

        self.bits, self.step, self._exact = bits, step, pretrained(torch.float32)
        text = inspect.getdoc(torch.nn.Module) or ""  # Any English will do.
        ids = transformers.AutoTokenizer.from_pretrained(checkpoint()).encode(text * 4)
        self.tokens, self.vocabulary = torch.tensor(ids[:count]), self._exact.config.vocab_size
        # Rounding so small a model's weights moves its logits far. Unrelated ones give 1.4.
        self.tolerance = 0.7 if bits == 4 else 0.15
        matrices = sum(p.numel() for p in self._exact.parameters() if p.dim() == 2)
        self.nbytes = count // step * matrices * (bits * GROUP + 16) // (8 * GROUP)

    @staticmethod
    def centered(logits: Tensor) -> Tensor:
        return logits.float() - logits.float().mean()

    def reference(self) -> Tensor:
        return self.centered(self._exact(self.tokens[None], logits_to_keep=1).logits)
