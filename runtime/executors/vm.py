"""An artifact's module in IREE's virtual machine."""

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import iree.runtime as rt

from kernmill.errors import ArtifactError
from kernmill.runtime import forks
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Signature
from kernmill.runtime.call.check import Layout
from kernmill.targets import toolchain

MEMORY, USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
Invocation = Callable[[], None]

# Devices and modules live as long as the process, which IREE would report as leaks at exit.
rt._binding.disable_leak_checker()


_RUNNING = weakref.WeakValueDictionary[int, Any]()  # A lock for each module.
_exiting = False


@atexit.register
def _finish_calls() -> None:
    """A daemon thread that came back from IREE while Python ends would abort the process."""
    global _exiting
    _exiting = True
    for reference in _RUNNING.valuerefs():
        with reference() or nullcontext():
            pass


@cache
def _instance() -> Any:
    return rt.VmInstance()


class Module:
    """A module bound to a device. One thread at a time may call it."""

    def __init__(self, artifact: Artifact, device: Any) -> None:
        try:
            self._module = rt.VmModule.copy_buffer(_instance(), artifact.data)
            hal = rt.create_hal_module(_instance(), device)
            self._context = rt.VmContext(_instance(), [hal, self._module])
        except (RuntimeError, ValueError) as why:
            raise ArtifactError(
                f"IREE's runtime {toolchain.version('iree-base-runtime')} cannot load an artifact"
                f" built by IREE {artifact.manifest.tools.get('iree-base-compiler')}: {why}"
            ) from None
        names = self._module.function_names
        if absent := [e for e in artifact.manifest.entries if function_name(e) not in names]:
            raise ArtifactError(f"the artifact lists {absent[0]!r}, but has no code for it")
        self._functions = {name: self._module.lookup_function(name) for name in names}
        self._no_results = rt.VmVariantList(0)
        self._running = _RUNNING[id(self)] = forks.lock()

    def _call(self, function: Any, arguments: Any, results: Any) -> None:
        with self._running:
            if _exiting and threading.current_thread().daemon:
                raise SystemExit  # Which ends a thread in silence.
            self._context.invoke(function, arguments, results)

    def invoke(self, entry: str, buffers: Sequence[Any], integers: Sequence[int]) -> None:
        self.bind(entry, buffers, integers)()

    def bind(self, entry: str, buffers: Sequence[Any], integers: Sequence[int]) -> Invocation:
        arguments = _pack(buffers, integers)
        return partial(self._call, self._functions[entry], arguments, self._no_results)

    def scratch_bytes(self, entry: str, buffers: Sequence[Any], integers: Sequence[int]) -> int:
        """IREE plans an entry's temporaries, and gives their size by a function beside it."""
        name = self._functions[entry].reflection.get("iree.abi.transients.size")
        if name is None:
            return 0
        results = rt.VmVariantList(1)
        self._call(self._functions[name], _pack(buffers, integers), results)
        return results.get_variant(0)


def _pack(buffers: Sequence[Any], integers: Sequence[int]) -> Any:
    arguments = rt.VmVariantList(len(buffers) + len(integers))
    for buffer in buffers:
        arguments.push_ref(buffer)
    push = arguments.push_int
    for integer in integers:
        push(integer)
    return arguments


def function_name(entry: str) -> str:
    """Prefixed, so that no entry's name clashes with one that IREE derives from another's."""
    return f"entry.{entry}.call"


def spans(signature: Signature, layout: Layout) -> list[tuple[int, int]]:
    """For each span, the position of its address among the inputs, and its size."""
    return [(signature.moving.index(f"{n}.address"), layout.extents[n]) for n in signature.spans]
