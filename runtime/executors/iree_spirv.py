"""Runs Vulkan and Metal artifacts through IREE's drivers. A call waits for its results."""

import math
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from kernmill.errors import UnsupportedError
from kernmill.runtime import resident
from kernmill.runtime.artifact import shaders
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import TensorParameter, WeightParameter
from kernmill.runtime.call import arrays, status
from kernmill.runtime.call.check import Call, Layout, Run, buffer_facts
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.executors import vm


class SpirvCall(Call):
    """Its tensors may be on the host as well. Results go where the first one is."""

    _first: tuple[arrays.Family, str] | None = None

    def _check_tensor(self, index: int, parameter: TensorParameter, value: Any) -> None:
        super()._check_tensor(index, parameter, value)
        family, facts = arrays.describe(parameter.name, value)
        self._first = self._first or (family, facts.device)
        if facts.device == "cpu" and parameter.pinned:
            size = math.prod(facts.shape) * DTYPES[facts.dtype].size
            self._note_transfer(parameter.name, size, "kernmill.upload")

    def _check_weight(self, index: int, parameter: WeightParameter, value: Any) -> None:
        super()._check_weight(index, parameter, value)
        for part, facts in buffer_facts(parameter, value.device).items():
            self._facts[f"{parameter.name}.{part}"] = facts
        if value.device == "cpu":
            self._note_transfer(parameter.name, value.nbytes, "its .to(device)")

    def _note_transfer(self, name: str, size: int, remedy: str) -> None:
        if size >= status.LARGE_BYTES:
            status.slow_path(
                f"{self._name}: {name} is copied between the host and {self._device} at every"
                f" call: {remedy} keeps it there"
            )

    def _check_device(self, name: str, device: str) -> None:
        if device != "cpu":
            super()._check_device(name, device)

    def _home(self) -> tuple[arrays.Family, str]:
        return self._first or (arrays.NUMPY, "cpu")


class SpirvExecutor:
    def __init__(self, artifact: Artifact, device: str) -> None:
        self._artifact, self._adapter = artifact, resident.adapter(device)
        migrated = replace(artifact, data=shaders.migrated(artifact.data))
        self._module, self._lock = vm.Module(migrated, self._adapter.hal), threading.Lock()
        self._scratch, self._status = self._adapter.allocate(0), self._cleared()

    def _cleared(self) -> Any:
        return self._adapter.upload(np.zeros(1, np.int32))

    def prepare(self, entry: str, layout: Layout) -> Run:
        signature, adapter = self._artifact.manifest.entries[entry], self._adapter
        tensors = [p for p in signature.parameters if isinstance(p, TensorParameter)]
        outputs = {p.name for p in tensors if p.optional}  # Written whole, and never read.
        outputs |= {f"result.{number}" for number in range(len(signature.results))}
        written = outputs | {p.name for p in tensors if p.written}
        names = signature.buffers

        def run(inputs: list[int]) -> None:
            addresses = dict(zip(names, inputs, strict=False))
            hosts = {
                name: arrays.view_of(address, layout.facts[name])
                for name, address in addresses.items()
                if layout.facts[name].device == "cpu"
            }

            def buffer(name: str) -> Any:
                if name in hosts:
                    host = hosts[name]
                    return (
                        adapter.allocate(host.nbytes) if name in outputs else adapter.upload(host)
                    )
                own = resident.buffer_at(addresses[name])
                if name in written or all(addresses[n] != addresses[name] for n in written):
                    return own
                adapter.copy(own, draft := adapter.allocate(own.byte_length()))  # It is `out` too.
                return draft

            buffers = dict(zip(names, map(buffer, names), strict=True))
            integers = [0] * len(names) + [*inputs[len(names) :], *layout.fixed.values()]
            word = self._invoke(entry, list(buffers.values()), integers)
            for name in written & hosts.keys():
                adapter.download(buffers[name], hosts[name])
            if word:
                status.raise_fault(word)

        return run

    def _invoke(self, entry: str, buffers: list[Any], integers: list[int]) -> int:
        """Gives the status word."""
        function, word = vm.function_name(entry), np.zeros(1, np.int32)
        with self._lock:
            needed = self._module.scratch_bytes(
                function, [self._status, self._scratch, *buffers], integers
            )
            if needed > resident.MAX_BYTES:
                raise UnsupportedError(
                    f"{entry}: its temporaries would take {needed} bytes, and a buffer here holds"
                    " under 2 GiB: pass fewer tokens at a time"
                )
            if needed > self._scratch.byte_length():
                self._scratch = self._adapter.allocate(needed)
            self._module.invoke(function, [self._status, self._scratch, *buffers], integers)
            if self._artifact.manifest.faults:
                self._adapter.download(self._status, word)
            if word[0]:
                self._status = self._cleared()
        return int(word[0])
