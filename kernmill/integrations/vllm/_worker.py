"""What the CPU's worker and the GPU's have in common: moving a model onto kernmill."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.v1.worker import gpu_worker

from kernmill.errors import UnsupportedError
from kernmill.integrations.vllm import _attention, _experts, _fusion, _layers, _matrices, _packing
from kernmill.integrations.vllm._options import Options
from kernmill.runtime.weight import Weight

logger = init_logger("vllm.kernmill")


class SharedWorker(gpu_worker.Worker):
    """vLLM's CPU worker derives from its GPU worker too."""

    def load_model(self, **options: Any) -> None:
        # vLLM's sampler has functions that torch.compile would trace at some request's first use.
        torch.compiler.set_stance("force_eager")
        if self.model_config.quantization:  # gpt-oss would look for its checkpoint's raw tensors.
            vars(self.model_config.hf_config).pop("quantization_config", None)
        claim = partial(_matrices.claim, self.load_config.load_format == "kernmill")
        with register_module_parameter_registration_hook(claim):
            super().load_model(**options)
        model, settings = self.get_model(), Options.of(self.vllm_config)
        _matrices.settle(model, settings.rounding())
        self._served, self._left = _take_over(model)
        layers = list(_fusion.decoder_layers(model))
        self._unfused = self._why_unfused(settings) or (None if layers else "none were found")
        axis = int(self.model_config.using_transformers_backend())
        fuse = partial(_fusion.Fusion, call=_fusion.compiled(axis), token_axis=axis)
        self._fusions = [] if self._unfused else [fuse(*pair) for pair in layers]
        logger.info("kernmill is building the model's kernels, or finding them in its cache")

    def _packs(self) -> bool:
        return bool(self.model_config.quantization or Options.of(self.vllm_config).quantize)

    def _why_unfused(self, settings: Options) -> str | None:
        if self.lora_config:
            return "LoRA chooses adapters inside them"
        if self.parallel_config.tensor_parallel_size > 1 and self.device.type != "cpu":
            return "NCCL adds the ranks' results inside them"
        return None if settings.fuse else "`fuse` is off"

    def warm_up(self) -> None:
        """Build every kernel. A fused layer may be refused for one token, and not for several."""
        runner = self.model_runner
        with set_current_vllm_config(self.vllm_config):
            for tokens in min(2, self.scheduler_config.max_num_batched_tokens), 1:
                runner._dummy_sampler_run(hidden := runner._dummy_run(tokens)[1])
        if self._packs() and hidden.isnan().any():
            raise UnsupportedError(
                "the model gives NaN: its weights hold some, or its code reads a packed one itself"
            )
        for fusion in self._fusions:
            fusion.settle()
        for line in self.kernmill_report():
            logger.info("%s", line)

    def kernmill_report(self) -> list[str]:
        """Which layers run on kernmill, and which do not and why."""
        lines = [f"On kernmill: {_listed(self._served)}"]
        if self._left:
            lines.append(
                f"In plain torch, since kernmill has no op for them: {_listed(self._left)}"
            )
        if self._unfused:
            lines.append(f"Decoder layers run op by op: {self._unfused}")
        for obstacle, count in Counter(fusion.obstacle for fusion in self._fusions).items():
            how = f"run op by op: {obstacle}" if obstacle else "are one call each"
            lines.append(f"{count} of {len(self._fusions)} decoder layers {how}")
        return lines

    def reload_weights(
        self,
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        model, rounding = self.get_model(), Options.of(self.vllm_config).rounding()
        if not self._packs():
            return super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)
        if not is_checkpoint_format:
            raise UnsupportedError("packed weights can be reloaded only in a checkpoint's format")
        if weights_path:
            self.model_config.model, self.model_config.revision = weights_path, None
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            if weights_iterator is None:
                loader = get_model_loader(self.load_config)
                weights_iterator = loader.get_all_weights(self.model_config, model)
            _packing.load(model, weights_iterator, rounding)
            finalize_model_weights(model)


def _take_over(model: Any) -> tuple[Counter[str], Counter[str]]:
    """Gives the kinds of module that now run on kernmill, and those that are left."""
    served, left, parts = Counter[str](), Counter[str](), set[Any]()
    for module in model.modules():
        kind, is_leaf = type(module).__name__, not any(module.children())
        if module in parts:
            continue
        if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead):
            left[kind] += 1
        elif hasattr(module, "matrices"):
            first = [*module.matrices.values(), *module.parameters()][0]
            held = first.format if isinstance(first, Weight) else str(first.dtype).split(".")[1]
            served[f"{kind} in {held}"] += 1
            parts.update(module.modules())
        elif isinstance(module, MoERunner):
            (served if _experts.take_over(module) else left)[type(module.router).__name__] += 1
            parts.add(module.router)
        elif isinstance(module, _attention.LAYERS):
            _attention.take_over(module)
            served[kind] += 1
            parts.update(part for part in module.modules() if not hasattr(part, "matrices"))
        elif _layers.take_over(module):
            served[kind] += 1
            parts.update(module.modules())
        elif is_leaf or hasattr(module, "_forward_method"):
            left[kind] += 1
    return served, left


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
