"""Memory in which a stray access is noticed: guard pages on the CPU, and canaries on any device."""

import ctypes
import faulthandler
import mmap
import sys
from contextlib import contextmanager
from typing import NamedTuple

import torch

import kernmill as km
from kernmill.runtime.call import arrays

CANARY = 0xFF  # NaN in every float type, so reading one spoils a result.
HANG_SECONDS = 600
_FENCE = 1 << 32  # Of pages that fault, which cost nothing. A wild index lands far away.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE.
_GPU_MARGIN = 1 << 16
_LIBC = ctypes.CDLL(None)


def fenced(size):
    """Whole pages of canaries, as a tensor of at least `size` bytes, between pages that fault."""
    size = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
    mapping = mmap.mmap(-1, size + 2 * _FENCE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=_FENCE)
    for start in (memory.data_ptr() - _FENCE, memory.data_ptr() + size):
        assert _LIBC.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(_FENCE), 0) == 0
    return memory.fill_(CANARY)


def bytes_of(tensor):
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class _Block(NamedTuple):
    source: torch.Tensor  # Kept, so that its address stays its own.
    memory: torch.Tensor
    start: int  # Of the source's copy in the memory.
    before: torch.Tensor


class Guards:
    """Copies a call's arguments into guarded memory, and afterwards checks what was written.

    On the CPU each storage ends at a guard page or, without `at_end`, starts at one. A stray access
    there ends the process, with faulthandler's traceback.
    """

    def __init__(self, device="cpu", at_end=True):
        self._device, self._at_end = device, at_end
        self._blocks = {}

    def __call__(self, value, alignment=1):
        """A tensor's copy has its strides and offset, and views of one storage still share it."""
        if isinstance(value, km.Weight):
            value = value if value.device == self._device else value.to(self._device)
            buffers = [self(buffer, arrays.ALIGNMENT) for buffer in value.buffers]
            return km.Weight(value._type, value.layout, buffers)
        if not isinstance(value, torch.Tensor):
            return value
        source = bytes_of(value)
        if (key := value.untyped_storage()._cdata) not in self._blocks:
            self._blocks[key] = self._place(source, alignment)
        _, memory, start, _ = self._blocks[key]
        offset = start // value.element_size() + value.storage_offset()
        return memory.view(value.dtype).as_strided(value.shape, value.stride(), offset)

    def _place(self, source, alignment):
        size = len(source) + -len(source) % alignment
        if self._device == "cpu":
            memory = fenced(size)
            start = len(memory) - size if self._at_end else 0
        else:
            start, total = _GPU_MARGIN, size + -size % 8 + 2 * _GPU_MARGIN
            memory = torch.full((total,), CANARY, dtype=torch.uint8, device=self._device)
        memory[start : start + len(source)] = source
        return _Block(source, memory, start, memory.clone())

    def assert_only_wrote(self, *tensors):
        """No byte has changed but the elements of these copies: no canary, gap or input."""
        for block in self._blocks.values():
            changed = block.memory != block.before
            for tensor in tensors:
                if tensor.untyped_storage().data_ptr() == block.memory.data_ptr():
                    size = tensor.element_size()
                    strides = *(size * stride for stride in tensor.stride()), 1
                    view = (*tensor.shape, size), strides, size * tensor.storage_offset()
                    changed.as_strided(*view).fill_(False)
            assert not changed.any(), (
                f"stray writes at bytes {(changed.nonzero()[:8, 0] - block.start).tolist()}"
                f" of a storage of {len(block.source)}"
            )


@contextmanager
def no_hang():
    """A kernel that never returns cannot be interrupted, so this ends the process."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
