"""vLLM's CPU worker, with kernmill's runner."""

from typing import Any

import torch
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

import kernmill as km
from kernmill.integrations.vllm._cpu import bookkeeping  # noqa: F401  (it defines ops)
from kernmill.integrations.vllm._cpu.runner import Runner
from kernmill.integrations.vllm._worker import SharedWorker


class Worker(SharedWorker, CPUWorker):
    def _validate_triton(self) -> None:
        """The runner needs none."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        ranks = self.rank, self.distributed_init_method, self.local_rank
        init_worker_distributed_environment(self.vllm_config, *ranks, "gloo")
        set_random_seed(self.model_config.seed)
        self.model_runner = Runner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        threads = km.get_num_threads()
        super().load_model(**options)  # It ends by leaving torch one thread, as for a GPU.
        torch.set_num_threads(threads)

    def determine_available_memory(self) -> int:
        """Unless told, half of the free memory, but no more than the longest requests could use."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes or cache.gpu_memory_utilization:
            return super().determine_available_memory()
        free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
        specs = [layer.spec for layer in self.get_kv_cache_layer_configs().values()]
        blocks = -(-self.model_config.max_model_len // cache.block_size) + 2
        most = self.scheduler_config.max_num_seqs * blocks * sum(s.page_size_bytes for s in specs)
        return min(most, free // (2 * self.parallel_config.local_world_size))

    def _should_warm_up_model(self) -> bool:
        """Not with the largest batch, which a CPU takes long over."""
        return False

    def compile_or_warm_up_model(self) -> Any:
        self.warm_up()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)
