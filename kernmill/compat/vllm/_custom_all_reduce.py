"""vLLM's all-reduce among GPUs.

Our kernel takes its input from anywhere, and stages it in the signal buffer. So no other buffer
has to be registered, and a captured graph needs nothing done afterwards.
"""

import itertools

import torch
from torch import Tensor

from kernmill.compat._arguments import Out, torch_op
from kernmill.distributed import _gpu_memory, _kernels, _link
from kernmill.errors import ArgumentError
from kernmill.templates.comm import MOST_RANKS

_LINKS: dict[int, Tensor] = {}
_NUMBERS = itertools.count(1)


def _link_of(fa: int) -> Tensor:
    if fa not in _LINKS:
        raise ArgumentError(f"fa: expected one from init_custom_ar, got {fa}")
    return _LINKS[fa]


def _check_ranks(fa: int, name: str, items: list[int] | list[list[int]]) -> None:
    if len(items) != (ranks := len(_link_of(fa)) - 1):
        raise ArgumentError(f"{name}: expected one for each of {ranks} ranks, got {len(items)}")


def meta_size() -> int:
    """It includes the 8 MiB in which inputs are staged."""
    return _gpu_memory.REGION_BYTES


@torch_op(schema="(int size) -> (int, Tensor)")
def allocate_shared_buffer_and_handle(size: int) -> tuple[int, Tensor]:
    if size < 1:
        raise ArgumentError(f"size: expected a positive count of bytes, got {size}")
    address, handle = _gpu_memory.allocate("cuda", size)
    return address, torch.tensor(list(handle), dtype=torch.uint8, device="cpu")


def open_mem_handle(handle: Tensor) -> int:
    if handle.dtype != torch.uint8 or handle.shape != (_gpu_memory.HANDLE_BYTES,):
        raise ArgumentError("handle: expected one from allocate_shared_buffer_and_handle")
    return _gpu_memory.open_handle("cuda", bytes(handle.tolist()))


def free_shared_buffer(ptr: int) -> None:
    _gpu_memory.free("cuda", ptr)


def init_custom_ar(ipc_ptrs: list[int], rank_data: Tensor, rank: int, fully_connected: bool) -> int:
    """Any count of ranks up to 16. `rank_data` only gives the device."""
    if not 0 <= rank < len(ipc_ptrs) <= MOST_RANKS:
        raise ArgumentError(
            f"rank: expected one of up to {MOST_RANKS} ranks, got {rank} of {len(ipc_ptrs)}"
        )
    device = str(rank_data.device)
    if min(_gpu_memory.room(device, address) for address in ipc_ptrs) < meta_size():
        raise ArgumentError(f"ipc_ptrs: expected buffers of meta_size(), {meta_size()} bytes")
    _LINKS[fa := next(_NUMBERS)] = _gpu_memory.link(device, rank, ipc_ptrs, _link.TIMEOUT)
    return fa


def all_reduce(fa: int, inp: Tensor, out: Out, reg_buffer: int, reg_buffer_sz_bytes: int) -> None:
    """Any size. `reg_buffer` is not needed."""
    _kernels.all_reduce(inp, _link_of(fa), out)


def register_buffer(fa: int, ipc_ptrs: list[int]) -> None:
    """No buffer needs registering."""
    _check_ranks(fa, "ipc_ptrs", ipc_ptrs)


@torch_op(schema="(int fa) -> (int[], int[])")
def get_graph_buffer_ipc_meta(fa: int) -> tuple[list[int], list[int]]:
    """No buffer needs registering, so both lists are empty."""
    _link_of(fa)
    return [], []


@torch_op(schema="(int fa, int[][] handles, int[][] offsets) -> ()")
def register_graph_buffers(fa: int, handles: list[list[int]], offsets: list[list[int]]) -> None:
    """No buffer needs registering."""
    _check_ranks(fa, "handles", handles)
    _check_ranks(fa, "offsets", offsets)


def dispose(fa: int) -> None:
    torch.cuda.synchronize(_link_of(fa).device)  # A kernel on any stream may still read the link.
    del _LINKS[fa]
