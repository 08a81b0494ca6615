"""What an accelerated model does differently as a whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, masking_utils

from kernmill.integrations.transformers import _attention, _forward, _mask, _saving, _sharing
from kernmill.integrations.transformers._quantized import Quantized


class Model(_forward.Accelerated):
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        """A quantized model becomes a checkpoint of compressed-tensors."""
        stock = self.stock_class.save_pretrained
        is_quantized = any(isinstance(module, Quantized) for module in self.modules())
        if not is_quantized or getattr(self, "_hf_peft_config_loaded", False):
            return stock(self, *args, **options)
        state, settings = _saving.exported(self, options.get("state_dict"))
        options |= {"state_dict": state, "save_original_format": False}
        with _having(vars(self.config), {"quantization_config": settings} if settings else {}):
            return stock(self, *args, **options)

    def create_masks_for_generate(self: Any, *args: Any, **options: Any) -> Any:
        """`generate` calls it for a static cache, whose steps may be compiled."""
        stock = getattr(
            super(), "create_masks_for_generate", masking_utils.create_masks_for_generate
        )
        return tree_map_only(_mask.Carrier, _mask.as_plain_tensor, stock(*args, **options))

    def init_continuous_batching(self: Any, *args: Any, **options: Any) -> Any:
        """transformers admits only the kinds of attention that it lists, or would swap ours out."""
        stock = self.stock_class.init_continuous_batching
        if self.config._attn_implementation != _attention.NAME:
            return stock(self, *args, **options)
        setattr(self.config, _sharing.CHOICE, "sdpa")
        try:
            with _having(vars(self), {"_supports_flash_attn": False}):
                return stock(self, *args, **options)
        finally:
            setattr(self.config, _sharing.CHOICE, _attention.NAME)


@contextmanager
def _having(attributes: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def adopt(modules: Iterable[Any]) -> None:
    for module in modules:
        if isinstance(module, PreTrainedModel) and not isinstance(module, Model):
            _forward.adopt(module, Model)
