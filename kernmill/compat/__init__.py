"""The ops of other engines, under their names: `kernmill.compat.vllm` and `.sglang`."""
