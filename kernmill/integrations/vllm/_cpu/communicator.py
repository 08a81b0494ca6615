"""The ranks' sums, on shared memory and inside a fused layer's one call."""

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from kernmill import distributed


class Communicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        if not input_.is_floating_point():
            return super().all_reduce(input_)
        return distributed.all_reduce(input_, self.device_group)
