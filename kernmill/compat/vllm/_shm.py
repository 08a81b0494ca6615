"""vLLM's collectives among CPU processes."""

import json

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, torch_op
from kernmill.distributed import _kernels
from kernmill.distributed._named import NamedGroup
from kernmill.errors import ArgumentError

_GROUPS: list[NamedGroup] = []  # A handle counts from 1.


def _group(handle: int) -> NamedGroup:
    if not 1 <= handle <= len(_GROUPS):
        raise ArgumentError(f"handle: expected one from init_shm_manager, got {handle}")
    return _GROUPS[handle - 1]


def _bytes(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ArgumentError(f"{name}: expected a contiguous tensor, got strides {tensor.stride()}")
    return _kernels.as_bytes(tensor).view(-1)


def _other(group: NamedGroup, name: str, rank: int) -> int:
    if rank == group.rank:
        raise ArgumentError(f"{name}: expected another rank, got this one, {rank}")
    return rank


def init_shm_manager(name: str, group_size: int, rank: int, thread_num: int) -> int:
    """`thread_num` is not needed: the ranks may use any numbers of threads."""
    _GROUPS.append(NamedGroup(name, group_size, rank))
    return len(_GROUPS)


@torch_op(schema="(int handle, str name) -> str")
def join_shm_manager(handle: int, name: str) -> str:
    """Waits for all ranks."""
    if name != (group := _group(handle)).name:
        raise ArgumentError(f"name: expected {group.name!r}, as for the handle, got {name!r}")
    group.join()
    return name


def shm_allreduce(handle: int, data: Out) -> None:
    _kernels.all_reduce(data, _group(handle).link(), data)


def shm_all_gather(handle: int, data: Tensor, output: Out) -> None:
    group, own, parts = _group(handle), _bytes("data", data.contiguous()), _bytes("output", output)
    if output.dtype != data.dtype or output.numel() != group.size * data.numel():
        raise ArgumentError(
            f"output: expected {group.size * data.numel()} elements of {data.dtype},"
            f" got {output.numel()} of {output.dtype}"
        )
    ops._all_gather(own[None], group.link(), out=parts.view(1, group.size, len(own)))


@torch_op(schema="(int handle, Tensor data, Tensor(a!)[]? outputs, int dst) -> ()")
def shm_gather(handle: int, data: Tensor, outputs: list[Out] | None, dst: int) -> None:
    group, own = _group(handle), _bytes("data", data.contiguous())
    if group.rank != dst:
        ops._broadcast(own, group.link((group.rank, dst)))
        return
    if [(o.dtype, o.numel()) for o in outputs or ()] != [(data.dtype, data.numel())] * group.size:
        raise ArgumentError(f"outputs: expected {group.size} tensors like data on rank {dst}")
    for rank, place in enumerate([_bytes("outputs", output) for output in outputs or ()]):
        if rank == dst:
            ops._all_gather(own[None], group.link((dst, dst)), out=place[None, None])
        else:
            ops._broadcast(place, group.link((rank, dst)))


def shm_send_tensor_list(handle: int, tensors: list[Tensor], dst: int) -> None:
    """Returns once `dst` has begun to receive the last tensor."""
    group = _group(handle)
    link = group.link((group.rank, _other(group, "dst", dst)))
    types = json.dumps([(str(t.dtype).removeprefix("torch."), t.shape) for t in tensors])
    header = torch.tensor(list(types.encode()), dtype=torch.uint8, device="cpu")
    for tensor in (torch.tensor(len(header), device="cpu"), header, *tensors):
        ops._broadcast(_bytes("tensors", tensor.contiguous()), link)


def shm_recv_tensor_list(handle: int, src: int) -> list[Tensor]:
    group = _group(handle)
    link = group.link((_other(group, "src", src), group.rank))

    def receive(dtype: str, shape: list[int]) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        ops._broadcast(_bytes("tensors", tensor), link)
        return tensor

    header = receive("uint8", [int(receive("int64", []))])
    return [receive(dtype, shape) for dtype, shape in json.loads(bytes(header.tolist()))]
