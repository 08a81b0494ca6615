"""Views of memory, and ops on logits."""

import ctypes

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, torch_op
from kernmill.errors import ArgumentError
from kernmill.runtime.drivers import cuda, devices


def _borrowed(address: int, like: Tensor, device: torch.device) -> Tensor:
    """A tensor that is laid out as `like` is, on memory that it does not own."""
    size = like.untyped_storage().nbytes() - like.storage_offset() * like.element_size()
    storage = torch._C._construct_storage_from_data_pointer(address, device, int(size))
    return torch.empty(0, dtype=like.dtype, device=device).set_(
        storage, 0, like.shape, like.stride()
    )


@torch_op(fake=lambda input: input.new_empty_strided(input.shape, input.stride()))
def weak_ref_tensor(input: Tensor) -> Tensor:
    if not input.is_cuda:
        raise ArgumentError(f"input: expected device cuda, got {input.device}")
    return _borrowed(input.data_ptr(), input, input.device)


@torch_op(fake=lambda host: host.new_empty_strided(host.shape, host.stride(), device="cuda"))
def get_cuda_view_from_cpu_tensor(cpu_tensor: Tensor) -> Tensor:
    """The view keeps the pinned memory alive."""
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


def permute_cols(A: Tensor, perm: Tensor) -> Tensor:
    return ops._select_columns(A, perm)


def hadacore_transform(x: Out, inplace: bool) -> Tensor:
    """In place, it returns `x` itself."""
    return ops.hadamard_transform(x, out=x if inplace else None)


def apply_repetition_penalties_(
    logits: Out, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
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


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Out,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    """The indices rise, and of equal logits the first wins."""
    used = _leading(logits, indices, numRows, (stride0, stride1), topK)
    ops._top_k_indices(*used, rowEnds[:numRows], rowStarts[:numRows])


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Out,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    """The indices rise, and of equal logits the first wins."""
    used = _leading(logits, indices, numRows, (stride0, stride1), topK)
    ops._top_k_indices(*used, seqLens[: numRows // max(next_n, 1)], rows_each=next_n)
