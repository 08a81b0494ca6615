"""The ops of other engines, under their names: `kernmill.compat.vllm` and `.sglang`."""

from kernmill.compat._weights import weights_changed

__all__ = ["weights_changed"]
