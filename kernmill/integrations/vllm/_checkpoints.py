"""Quantized checkpoints. `kernmill.formats` reads them, and vLLM sees a dense model."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from kernmill.formats import _safetensors
from kernmill.formats._checkpoint import blaming
from kernmill.integrations.vllm import _attention, _packing
from kernmill.integrations.vllm._layers import LINEAR
from kernmill.integrations.vllm._options import Options
from kernmill.runtime.weight import Weight


@register_quantization_config("kernmill")
class AnyMethod(QuantizationConfig):
    """It takes the place of each of vLLM's methods, all of which need vLLM's kernels."""

    @classmethod
    def override_quantization_method(cls, *_: Any, **__: Any) -> str:
        return "kernmill"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AnyMethod":
        return cls()

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_name(self) -> str:
        return "kernmill"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return _attention.Backend.supported_dtypes

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, _attention.LAYERS) and layer.kv_cache_dtype in ("fp8", "fp8_e4m3"):
            return BaseKVCacheMethod(self)  # It loads the cache's scales.
        return LINEAR if isinstance(layer, LinearBase) else None


@register_model_loader("kernmill")
class Loader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(copy.copy(load_config))
        self.load_config.load_format = "auto"  # For the files of a dense model.

    def load_weights(self, model: Any, model_config: Any) -> None:
        rounding = Options.of(get_current_vllm_config()).rounding()
        loaded = _packing.load(model, self.get_all_weights(model_config, model), rounding)
        self.track_weights_loading(model, loaded)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if not model_config.quantization:
            yield from super().get_all_weights(model_config, model)
            return
        folder = self._folder(model_config)
        with blaming(folder):
            config, items = _safetensors.contents(folder, ())
            # In order, a layer is whole and packed before the next one is read.
            items.sort(key=lambda item: item.name)
        hidden = not self.load_config.use_tqdm_on_load
        for item in tqdm(items, "Packing", unit="tensor", disable=hidden):
            value, act_quant = item.read()
            if isinstance(value, Weight):
                value = _packing.stand_in(value, act_quant, model_config.dtype)
                if value.ndim == 3 and config.get("model_type") == "gpt_oss":
                    value = value.mT  # As its dense checkpoints have them.
            yield item.name, value

    def _folder(self, model_config: Any) -> Path:
        if Path(source := model_config.model).is_dir():
            return Path(source)
        loading, folder = self.load_config, ""
        for pattern in "*.json", "*.safetensors":
            folder = download_weights_from_hf(
                source,
                loading.download_dir,
                [pattern],
                model_config.revision,
                ignore_patterns=loading.ignore_patterns,
            )
        return Path(folder)
