"""Runs CPU artifacts through IREE's local drivers."""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import iree.runtime as rt

from kernmill.runtime import arrays, status, threads, vm
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.call import Layout, Run

# All memory from the first aligned address up. It is only ever sliced, which is far quicker than
# making a ctypes array type for each length.
_MEMORY = memoryview((ctypes.c_char * 2**56).from_address(arrays.ALIGNMENT))
_STATUS, _GOMP_PARALLEL = 0, 1  # Words of the status block: see `Control` in templates/cpu.cc.j2.
_DEVICE_LOCK = threading.Lock()
_REMEMBERED_INTEGERS = 1 << 16  # Over all the argument lists that a thread keeps.


@cache
def _device(process: int, workers: int) -> Any:
    """A device with its own workers, or with 0 of them, one that runs on the calling thread."""
    with _DEVICE_LOCK:
        if workers:
            rt.flags.parse_flags(f"--task_topology_group_count={workers}")
        driver = rt._binding.create_hal_driver("local-task" if workers else "local-sync")
        return driver, driver.create_default_device()


def _import(address: int, size: int) -> Any:
    start = address - arrays.ALIGNMENT
    allocator = _device(0, 0)[1].allocator
    return allocator.import_host_allocation(_MEMORY[start : start + size], vm.MEMORY, vm.USAGE)


class _Workspace(threading.local):
    """A thread's status block and scratch memory. Fresh scratch would page-fault at every call."""

    def __init__(self) -> None:
        self._block = arrays.aligned_empty((8,), "i64")
        self._block[:] = 0
        self.words = memoryview(self._block)
        self.status = _import(self._block.ctypes.data, self._block.nbytes)
        self.scratch_bytes = 0
        self.reserve(4096)

    def reserve(self, size: int) -> None:
        self._memory = arrays.aligned_empty((size,), "u8")
        self.scratch, self.scratch_bytes = _import(self._memory.ctypes.data, size), size
        self.forget()

    def remember(self, key: tuple[object, ...], invocation: vm.Invocation) -> None:
        """Packing arguments takes longer than a small kernel, and addresses tend to recur."""
        if self._remembered > _REMEMBERED_INTEGERS:
            self.forget()
        self.invocations[key] = invocation
        self._remembered += len(key)

    def forget(self) -> None:
        self.invocations: dict[tuple[object, ...], vm.Invocation] = {}
        self._remembered = 0


_WORKSPACE = _Workspace()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WORKSPACE.forget)


class _Modules(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[tuple[int, int], vm.Module] = {}


class CpuExecutor:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._modules = artifact, _Modules()
        self._module(*threads.pool())  # An artifact that IREE refuses fails at load time.

    def _module(self, count: int, gomp_parallel: int) -> vm.Module:
        # Workers do not survive a fork, so a device that has some belongs to one process.
        key = (0, 0) if gomp_parallel or count == 1 else (os.getpid(), count)
        if (module := self._modules.by_device.get(key)) is None:
            module = self._modules.by_device[key] = vm.Module(self._artifact, _device(*key)[1])
        return module

    def prepare(self, entry: str, layout: Layout) -> Run:
        signature, function = self._artifact.manifest.entries[entry], vm.function_name(entry)
        spans = vm.spans(signature, layout)
        fixed, workspace = list(layout.fixed.values()), _WORKSPACE
        scratch_bytes: dict[int, int] = {}
        identity = object()

        def bind(inputs: list[int], count: int, gomp_parallel: int) -> vm.Invocation:
            module = self._module(count, gomp_parallel)
            buffers = [workspace.status, workspace.scratch]
            buffers += [_import(inputs[position], size) for position, size in spans]
            integers = [*inputs, *fixed, count, 1 if gomp_parallel else count]
            if (needed := scratch_bytes.get(count)) is None:
                needed = scratch_bytes[count] = module.scratch_bytes(function, buffers, integers)
            if needed > workspace.scratch_bytes:
                workspace.reserve(needed + needed // 4)
                buffers[1] = workspace.scratch
            return module.bind(function, buffers, integers)

        def run(inputs: list[int]) -> None:
            pool = threads.pool()
            key = (identity, pool, *inputs)
            if (invoke := workspace.invocations.get(key)) is None:
                workspace.remember(key, invoke := bind(inputs, *pool))
            words = workspace.words
            words[_GOMP_PARALLEL] = pool[1]
            invoke()
            if word := words[_STATUS]:
                words[_STATUS] = 0
                status.raise_fault(word)

        return run
