"""Views of memory, ops on logits, and the threads' places."""

import ctypes

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _pinning
from kernmill.compat._engine import vllm
from kernmill.errors import ArgumentError
from kernmill.runtime.drivers import cuda, devices


def _borrowed(address: int, like: Tensor, device: torch.device) -> Tensor:
    """A tensor that is laid out as `like` is, on memory that it does not own."""
    size = like.untyped_storage().nbytes() - like.storage_offset() * like.element_size()
    storage = torch._C._construct_storage_from_data_pointer(address, device, int(size))
    return torch.empty(0, dtype=like.dtype, device=device).set_(
        storage, 0, like.shape, like.stride()
    )


@vllm(fake=lambda input: input.new_empty_strided(input.shape, input.stride()))
def weak_ref_tensor(input: Tensor) -> Tensor:
    if not input.is_cuda:
        raise ArgumentError(f"input: expected device cuda, got {input.device}")
    return _borrowed(input.data_ptr(), input, input.device)


@vllm(
    note="The view keeps the pinned memory alive",
    fake=lambda host: host.new_empty_strided(host.shape, host.stride(), device="cuda"),
)
def get_cuda_view_from_cpu_tensor(cpu_tensor: Tensor) -> Tensor:
    if not cpu_tensor.is_cpu or (cpu_tensor.numel() and not cpu_tensor.is_pinned()):
        raise ArgumentError("cpu_tensor: expected pinned memory")
    address, device = ctypes.c_void_p(), devices.nvidia_gpu("cuda", "a view of pinned memory")
    if cpu_tensor.numel():
        host = ctypes.c_void_p(cpu_tensor.data_ptr())
        with device.current():
            cuda.check(cuda.driver().cuMemHostGetDevicePointer_v2(ctypes.byref(address), host, 0))
    alias = _borrowed(address.value or 0, cpu_tensor, torch.device("cuda", device.ordinal))
    vars(alias.untyped_storage())["_owner"] = cpu_tensor
    return alias


@vllm("_select_columns")
def permute_cols(A: Tensor, perm: Tensor) -> Tensor:
    return ops._select_columns(A, perm)


@vllm("hadamard_transform", writes="x", note="In place, it returns `x` itself")
def hadacore_transform(x: Tensor, inplace: bool) -> Tensor:
    return ops.hadamard_transform(x, out=x if inplace else None)


@vllm("_penalize", writes="logits")
def apply_repetition_penalties_(
    logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    ops._penalize(logits, prompt_mask, output_mask, repetition_penalties)


def _leading(
    logits: Tensor, indices: Tensor, rows: int, strides: tuple[int, int], k: int
) -> tuple[Tensor, Tensor]:
    """The parts of the logits and the indices that a call of top-k names."""
    if logits.stride() != strides:
        raise ArgumentError(f"stride0, stride1: expected {logits.stride()}, got {strides}")
    if indices.dim() != 2 or not (0 <= rows <= len(indices) and 0 < k <= indices.shape[1]):
        raise ArgumentError(f"indices: expected room for [{rows}, {k}], got {list(indices.shape)}")
    return logits[:rows], indices[:rows, :k]


_IN_ORDER = "The indices rise, and of equal logits the first wins"


@vllm("_top_k_indices", writes="indices", note=_IN_ORDER)
def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    used = _leading(logits, indices, numRows, (stride0, stride1), topK)
    ops._top_k_indices(*used, rowEnds[:numRows], rowStarts[:numRows])


@vllm("_top_k_indices", writes="indices", note=_IN_ORDER)
def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    used = _leading(logits, indices, numRows, (stride0, stride1), topK)
    ops._top_k_indices(*used, seqLens[: numRows // max(next_n, 1)], rows_each=next_n)


vllm("set_num_threads", namespace="_C_utils", schema=_pinning.SCHEMA, note=_pinning.NOTE)(
    _pinning.init_cpu_threads_env
)
