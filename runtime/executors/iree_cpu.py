"""Runs CPU artifacts through IREE's local drivers."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import iree.runtime as rt

from kernmill.runtime import forks, threads
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Signature
from kernmill.runtime.call import arrays, status
from kernmill.runtime.call.check import Layout, Run
from kernmill.runtime.executors import command_list, vm

# All memory from the first aligned address up. It is only ever sliced, which is far quicker than
# making a ctypes array type for each length.
_MEMORY = memoryview((ctypes.c_char * 2**56).from_address(arrays.ALIGNMENT))
# Words of the status block: see `Control` in templates/cpu.cc.j2.
_STATUS, _GOMP_PARALLEL, _SCRATCH, _COMMAND_LIST = 0, 1, 5, 6
_DEVICE_LOCK = forks.lock()
_REMEMBERED_INTEGERS = 1 << 16  # Over all the argument lists that a thread keeps.


@cache
def _device(process: int, workers: int) -> Any:
    """A device with its own workers, or with 0 of them, one that runs on the calling thread."""
    if workers:
        rt.flags.parse_flags(f"--task_topology_group_count={workers}")
    driver = rt._binding.create_hal_driver("local-task" if workers else "local-sync")
    made = driver, driver.create_default_device()
    # Never freed: at its exit a forked child would wait for its parent's workers, for ever.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return made


def calling_thread() -> Any:
    return _device(0, 0)[1]


def import_memory(address: int, size: int) -> Any:
    start = address - arrays.ALIGNMENT
    allocator = calling_thread().allocator
    return allocator.import_host_allocation(_MEMORY[start : start + size], vm.MEMORY, vm.USAGE)


class _Workspace:
    """A thread's status block and scratch memory. Fresh scratch would page-fault at every call."""

    def __init__(self) -> None:
        self._block = arrays.aligned_empty((8,), "i64")
        self._block[:] = 0
        self.words = memoryview(self._block)
        self.pointer = ctypes.c_void_p(self._block.ctypes.data)
        self.status = import_memory(self._block.ctypes.data, self._block.nbytes)
        self.reserve(4096)

    def reserve(self, needed: int) -> None:
        size = needed + needed // 4
        memory = arrays.aligned_empty((size,), "u8")
        scratch = import_memory(address := memory.ctypes.data, size)
        self.forget()
        # No call from here on: Ctrl-C could strike at one, and leave a pointer to freed memory.
        self._memory, self.scratch, self.scratch_bytes = memory, scratch, size
        self.words[_SCRATCH] = address

    def remember(self, key: tuple[object, ...], invocation: vm.Invocation) -> None:
        """Packing arguments takes longer than a small kernel, and addresses tend to recur."""
        if self._remembered > _REMEMBERED_INTEGERS:
            self.forget()
        self.invocations[key] = invocation
        self._remembered += len(key)

    def forget(self) -> None:
        self.invocations: dict[tuple[object, ...], vm.Invocation] = {}
        self._remembered = 0


class _Thread(threading.local):
    """A call holds the workspace itself: at exit, Python drops a running daemon's locals."""

    def __init__(self) -> None:
        self.workspace = _Workspace()


_THREAD = _Thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _THREAD.workspace.forget())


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
            with _DEVICE_LOCK:  # Or racing threads would start a set of workers each.
                device = _device(*key)[1]
            module = self._modules.by_device[key] = vm.Module(self._artifact, device)
        return module

    def prepare(self, entry: str, layout: Layout) -> Run:
        signature = self._artifact.manifest.entries[entry]
        call = _Call(self._module, vm.function_name(entry), signature, layout)
        return call.replaying() if signature.tape_bytes else call.invoke


class _Call:
    """An entry at one set of shapes and strides."""

    def __init__(
        self,
        module: Callable[[int, int], vm.Module],
        function: str,
        signature: Signature,
        layout: Layout,
    ) -> None:
        self._module, self._function, self._signature = module, function, signature
        self._spans, self._fixed = vm.spans(signature, layout), list(layout.fixed.values())
        self._scratch_bytes: dict[int, int] = {}  # By the count of threads.

    def _bind(self, inputs: list[int], count: int, gomp_parallel: int) -> vm.Invocation:
        module, workspace = self._module(count, gomp_parallel), _THREAD.workspace
        buffers = [workspace.status, workspace.scratch]
        buffers += [import_memory(inputs[position], size) for position, size in self._spans]
        integers = [*inputs, *self._fixed, count, 1 if gomp_parallel else count]
        if count not in self._scratch_bytes:
            self._scratch_bytes[count] = module.scratch_bytes(self._function, buffers, integers)
        if self._scratch_bytes[count] > workspace.scratch_bytes:
            workspace.reserve(self._scratch_bytes[count])
            buffers[1] = workspace.scratch
        return module.bind(self._function, buffers, integers)

    def invoke(self, inputs: list[int]) -> None:
        pool, workspace = threads.pool(), _THREAD.workspace
        key = (self, pool, *inputs)
        if (invoke := workspace.invocations.get(key)) is None:
            workspace.remember(key, invoke := self._bind(inputs, *pool))
        words = workspace.words
        words[_GOMP_PARALLEL] = pool[1]
        try:
            invoke()
        finally:  # Even after Ctrl-C, or the next call would be blamed.
            if fault := words[_STATUS]:
                words[_STATUS] = 0
        if fault:
            status.raise_fault(fault)

    def _record(self, inputs: list[int], pool: tuple[int, int]) -> command_list.CommandList:
        invoke = self._bind(command_list.stand_ins(self._signature, inputs), *pool)

        def record(address: int) -> None:
            try:
                _THREAD.workspace.words[_COMMAND_LIST] = address
                invoke()
            finally:
                _THREAD.workspace.words[_COMMAND_LIST] = 0

        module, scratch_bytes = self._module(*pool), self._scratch_bytes[pool[0]]
        return command_list.CommandList(self._signature, module, scratch_bytes, record)

    def replaying(self) -> Run:
        command_lists: dict[object, command_list.CommandList] = {}
        integers = command_list.integer_positions(self._signature)

        def run(inputs: list[int]) -> None:
            count, gomp_parallel = pool = threads.pool()
            if not gomp_parallel and count > 1:  # Only IREE can hand work to its own workers.
                return self.invoke(inputs)
            key = (count, *[inputs[n] for n in integers]) if integers else count
            if (recorded := command_lists.get(key)) is None:
                recorded = command_lists[key] = self._record(inputs, pool)
            workspace = _THREAD.workspace
            if recorded.scratch_bytes > workspace.scratch_bytes:
                workspace.reserve(recorded.scratch_bytes)
            words = workspace.words
            words[_GOMP_PARALLEL] = gomp_parallel
            try:
                recorded.play(workspace.pointer, recorded.pack(*inputs))
            finally:
                if fault := words[_STATUS]:
                    words[_STATUS] = 0
            if fault:
                status.raise_fault(fault)

        return run
