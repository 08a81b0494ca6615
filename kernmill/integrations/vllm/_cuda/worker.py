"""vLLM's GPU worker, which gives out no token from a step in which a kernel met a bad index."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput

import kernmill as km
from kernmill.integrations.vllm._worker import SharedWorker
from kernmill.runtime.drivers import devices

if not hasattr(torch.accelerator, "empty_host_cache"):  # torch 2.11. vLLM calls it at its end.
    vars(torch.accelerator)["empty_host_cache"] = torch._C._host_emptyCache


class _Checked(AsyncModelRunnerOutput):
    """The status word comes to the host with the tokens, so the GPU is never left waiting."""

    def __init__(self, output: Any, status: torch.Tensor) -> None:
        self._output, self._word = output, status.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event()

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._arrival.synchronize()
        if self._word.item():
            km.check_errors()
            raise km.ArgumentError("a kernel met an index out of range in an earlier step")
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


class Worker(SharedWorker):
    _status: torch.Tensor | None = None

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        """On a platform that it does not know, vLLM wants sleep mode's allocator."""
        return nullcontext()

    def compile_or_warm_up_model(self) -> Any:
        self.warm_up()
        times = super().compile_or_warm_up_model()  # Its Triton kernels, and the CUDA graphs.
        km.check_errors()
        address = devices.GPUS["cuda", self.device.index].status
        word = {"shape": (1,), "typestr": "<i4", "data": (address, False), "version": 2}
        self._status = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=word))
        return times

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if self._status is not None and isinstance(output, AsyncModelRunnerOutput):
            return _Checked(output, self._status)
        km.check_errors()
        return output
