"""An artifact that this host can run, and the executor that runs each of its calls."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from kernmill.errors import ArtifactError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import KernelLaunch, Manifest, Signature, TensorParameter
from kernmill.runtime.call import arrays, choices, status
from kernmill.runtime.call.check import Call, Layout, Run
from kernmill.runtime.call.memo import Caller
from kernmill.runtime.drivers import cuda, devices
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.executors.iree_cpu import CpuExecutor
from kernmill.runtime.executors.iree_gpu import IreeGpuExecutor
from kernmill.runtime.executors.iree_spirv import SpirvCall, SpirvExecutor
from kernmill.runtime.executors.stream import StreamExecutor
from kernmill.targets import spirv


class Executor(Protocol):
    def prepare(self, entry: str, layout: Layout) -> Run: ...


def obstacle(manifest: Manifest, device: str) -> str | None:
    """Why a device cannot run an artifact, if it cannot. IREE would find out by SIGILL."""
    if manifest.device != devices.kind(device):
        return f"{manifest.target} is for device {manifest.device!r}"
    if manifest.device in spirv.DEVICES:
        return None
    if missing := sorted(set(manifest.features) - devices.features(device)):
        return f"{manifest.target} needs {', '.join(missing)}"
    if manifest.device == "cuda" and (reason := cuda.outdated(manifest.tools)):
        return reason
    if manifest.device == "cuda" and devices.gpu(device).arch not in manifest.features:
        steps = (step for e in manifest.entries.values() if e.plan for step in e.plan.steps)
        needed = max((s.shared_bytes for s in steps if isinstance(s, KernelLaunch)), default=0)
        if needed > (most := devices.target_of(device).shared_bytes):
            return f"{manifest.target} needs {needed} bytes of shared memory, and it has {most}"
    return None


def _note_odd_rows(entry: str, signature: Signature, values: Sequence[Any]) -> None:
    """GPU kernels read 16 bytes at a time, and otherwise element by element."""
    for parameter, value in zip(signature.parameters, values, strict=True):
        if isinstance(parameter, TensorParameter) and not parameter.written:
            family, facts = arrays.describe(parameter.name, value)
            size = DTYPES[facts.dtype].size
            steps = [size * s for n, s in zip(facts.shape, facts.strides, strict=True) if n > 1]
            starts = math.gcd(family.address(value), *steps[:-1])
            if size <= 2 and starts % 16 and size * math.prod(facts.shape) >= status.LARGE_BYTES:
                status.slow_path(
                    f"{entry}: {parameter.name} is read slowly: its rows do not all start on a"
                    " multiple of 16 bytes"
                )


class Program:
    """`device` is "cpu", one such as "cuda:0", or "cuda" for wherever a call's tensors are."""

    def __init__(self, artifact: Artifact, device: str, *, iree_driver: bool = False) -> None:
        self.artifact, self.device, self._iree_driver = artifact, device, iree_driver
        self._executors: dict[tuple[str, bool], Executor] = {}
        status.FAULTS.update(artifact.manifest.faults)
        self._is_spirv = artifact.manifest.device in spirv.DEVICES
        if device == "cpu" or self._is_spirv:
            self._executor(device, on_stream=False)

    def check(self, entry: str, values: Sequence[Any]) -> Caller:
        signature = self.artifact.manifest.entries[entry]
        choices.warn_of_slow(signature.choices)
        kind = SpirvCall if self._is_spirv else Call
        call = kind(entry, signature, values, self.device, partial(self._prepare, entry))
        if self.device.startswith("cuda"):
            _note_odd_rows(entry, signature, values)
        choices.note_used(signature.choices)
        return call.repeat

    def _prepare(self, entry: str, layout: Layout) -> Run:
        torch_tensors = layout.family not in (arrays.NUMPY, arrays.DLPACK)
        on_stream = layout.device.startswith("cuda") and torch_tensors and not self._iree_driver
        return self._executor(layout.device, on_stream).prepare(entry, layout)

    def _executor(self, device: str, on_stream: bool) -> Executor:
        if (executor := self._executors.get((device, on_stream))) is None:
            if reason := obstacle(self.artifact.manifest, device):
                raise ArtifactError(f"device {device} cannot run this artifact: {reason}")
            if device == "cpu":
                executor = CpuExecutor(self.artifact)
            elif self._is_spirv:
                executor = SpirvExecutor(self.artifact, device)
            else:
                kind = StreamExecutor if on_stream else IreeGpuExecutor
                executor = kind(self.artifact, devices.gpu(device))
            self._executors[device, on_stream] = executor
        return executor
