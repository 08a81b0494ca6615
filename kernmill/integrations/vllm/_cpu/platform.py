"""vLLM's CPU platform, with each way into its extension and into Triton turned aside."""

import os
from importlib.util import find_spec
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from kernmill.integrations.vllm._platform import PACKAGE, Shared
from kernmill.targets.host import usable_cores


class KernmillPlatform(Shared, CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """On one that it does not know, vLLM samples and communicates in plain torch."""
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """kernmill's runner derives from that one, but vLLM would then refuse speculation."""
        return False

    @classmethod
    def import_kernels(cls) -> None:
        if find_spec("vllm._C"):  # An official wheel's. It must define its ops before we do.
            super().import_kernels()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{PACKAGE}._cpu.communicator.Communicator"

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        lacking = config._get_standalone_cpu_model_runner_unsupported_features()
        refused = [f"{what} on a CPU" for what in lacking if what != "speculative decoding"]
        if config.speculative_config and config.model_config.return_sampling_mask:
            refused.append("sampling masks with speculation on a CPU")
        if config.watermark_config:
            refused.append("watermarks on a CPU")
        cls.configure(config, "_cpu.worker.Worker", *refused)
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = []
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # OpenMP does not survive a fork.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if (ranks := config.parallel_config.local_world_size) > 1:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
