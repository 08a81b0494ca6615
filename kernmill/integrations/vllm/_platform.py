"""What the CPU's platform and the GPU's have in common."""

import os
from typing import TYPE_CHECKING, Any

from kernmill.errors import UnsupportedError
from kernmill.integrations.vllm import _refusals
from kernmill.integrations.vllm._options import Options

if TYPE_CHECKING:
    import argparse

PACKAGE = "kernmill.integrations.vllm"


def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms import current_platform

    from kernmill.integrations.vllm import _checkpoints, _experts  # noqa: F401  (they register)

    if not isinstance(current_platform, Shared):
        raise UnsupportedError(
            "KERNMILL_VLLM is set, but vLLM passed over kernmill's platform: unset"
            " VLLM_TARGET_DEVICE, and name kernmill in VLLM_PLUGINS if that is set"
        )
    # vLLM leaves Llama to `transformers`, whose rotary embedding is a dozen plain torch ops.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


class _NoPrefill:
    """vLLM wants a back end for MLA's prefill. Here one kernel serves that and decode."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "kernmill"


class Shared:
    """It comes before vLLM's own class among a platform's bases."""

    @classmethod
    def pre_register_and_update(cls, parser: "argparse.ArgumentParser | None" = None) -> None:
        if parser and any(action.dest == "host" for action in parser._actions):
            parser.set_defaults(host="127.0.0.1")

    @classmethod
    def apply_config_platform_defaults(cls, config: Any) -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default
        from vllm.logger import init_logger

        compilation = config.compilation_config
        if not is_runtime_default(compilation.mode) and compilation.mode != CompilationMode.NONE:
            init_logger("vllm.kernmill").warning("kernmill fuses layers in torch.compile's place")
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]  # What kernmill leaves then runs as plain torch.

    @classmethod
    def configure(cls, config: Any, worker: str, *refused: str) -> None:
        """The shared part of `check_and_update_config`."""
        parallel, loading = config.parallel_config, config.load_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{PACKAGE}.{worker}"
        if parallel.nnodes == 1 and parallel.distributed_executor_backend in ("uni", "mp"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # Or the ranks listen to the network.
        if config.model_config is None:
            return
        _refusals.check(config, *refused)
        packs = Options.of(config).rounding() or config.model_config.quantization
        if packs and loading.load_format in _refusals.SAFETENSORS:
            loading.load_format = "kernmill"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        from kernmill.integrations.vllm import _attention

        needs = attn_selector_config
        backend = _attention.LatentBackend if needs.use_mla else _attention.Backend
        reasons = backend.validate_configuration(device_capability=None, **needs._asdict())
        if selected_backend and selected_backend.name != backend.get_name():
            reasons.append(f"--attention-backend asks for {selected_backend.name}")
        if reasons:
            raise UnsupportedError(f"kernmill's attention cannot serve this: {', '.join(reasons)}")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        return _NoPrefill

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{PACKAGE}._lora.Adapters"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True  # Layers with a window then keep only that.
