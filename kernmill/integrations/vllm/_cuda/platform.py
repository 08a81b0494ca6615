"""A platform whose tensors are on `cuda`, but which vLLM does not take for its own CUDA platform.

`is_cuda()` is false, so vLLM reaches for neither its extension nor its FlashAttention. Its GPU
worker, model runner and CUDA graphs ask only for the device's type.
"""

from functools import cache
from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.utils.import_utils import import_pynvml

from kernmill.integrations.vllm._platform import Shared


@cache
def _ask(question: str, device: int) -> Any:
    """Asks NVML, since a process that has started CUDA cannot fork the engine."""
    nvml = import_pynvml()
    nvml.nvmlInit()
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(device))
        return getattr(nvml, f"nvmlDeviceGet{question}")(card)
    finally:
        nvml.nvmlShutdown()


class KernmillPlatform(Shared, Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cuda"
    dispatch_key, dist_backend, device_control_env_var = "CUDA", "nccl", "CUDA_VISIBLE_DEVICES"

    set_device = staticmethod(torch.cuda.set_device)
    manual_seed_all = staticmethod(torch.cuda.manual_seed_all)
    is_current_stream_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*_ask("CudaComputeCapability", device_id))

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _ask("Name", device_id)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return _ask("MemoryInfo", device_id).total

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.cuda.get_device_properties(device_id).multi_processor_count

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> int:
        return torch.cuda.memory_allocated(device)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Every GPU that kernmill builds for has all three."""

    @classmethod
    def import_kernels(cls) -> None:
        """There are none of vLLM's to import."""

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        from kernmill.compat import vllm as adapters

        return adapters.get_cuda_view_from_cpu_tensor(cpu_tensor)

    @classmethod
    def apply_config_platform_defaults(cls, config: Any) -> None:
        """Attention plans on the GPU, so one graph of the whole model serves prompts and decode."""
        from vllm.config import CUDAGraphMode
        from vllm.config.utils import is_runtime_default

        super().apply_config_platform_defaults(config)
        mode = config.compilation_config.cudagraph_mode
        if is_runtime_default(mode) or mode.has_piecewise_cudagraphs():
            config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        cls.configure(config, "_cuda.worker.Worker")
