"""An artifact that this host can run, and the executor that runs each of its calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from kernmill.errors import ArtifactError
from kernmill.runtime import arrays, cuda, devices, status
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.call import Call, Layout, Run
from kernmill.runtime.iree_cpu import CpuExecutor
from kernmill.runtime.iree_cuda import IreeCudaExecutor
from kernmill.runtime.manifest import Manifest
from kernmill.runtime.stream import StreamExecutor


class Executor(Protocol):
    def prepare(self, entry: str, layout: Layout) -> Run: ...


def obstacle(manifest: Manifest, device: str) -> str | None:
    """Why a device cannot run an artifact, if it cannot. IREE would find out by SIGILL."""
    if manifest.device != device.partition(":")[0]:
        return f"{manifest.target} is for device {manifest.device!r}"
    if missing := sorted(set(manifest.features) - devices.features(device)):
        return f"{manifest.target} needs {', '.join(missing)}"
    return None


class Program:
    """`device` is "cpu", "cuda:N", or "cuda" for whichever GPU a call's tensors are on."""

    def __init__(self, artifact: Artifact, device: str, *, iree_driver: bool = False) -> None:
        self.artifact, self.device, self._iree_driver = artifact, device, iree_driver
        self._executors: dict[tuple[str, bool], Executor] = {}
        status.FAULTS.update(artifact.manifest.faults)
        if device == "cpu":
            self._executor("cpu", on_stream=False)

    def check(self, entry: str, values: Sequence[Any]) -> Call:
        signature = self.artifact.manifest.entries[entry]
        for choice in signature.choices:
            if choice.slow:
                reasons = "; ".join(f"{name} {reason}" for name, reason in choice.passed_over)
                status.slow_path(f"{choice.call} runs on {choice.tier} code: {reasons}")
        return Call(entry, signature, values, self.device, partial(self._prepare, entry))

    def _prepare(self, entry: str, layout: Layout) -> Run:
        torch_tensors = layout.family not in (arrays.NUMPY, arrays.DLPACK)
        on_stream = layout.device != "cpu" and torch_tensors and not self._iree_driver
        return self._executor(layout.device, on_stream).prepare(entry, layout)

    def _executor(self, device: str, on_stream: bool) -> Executor:
        if (executor := self._executors.get((device, on_stream))) is None:
            if reason := obstacle(self.artifact.manifest, device):
                raise ArtifactError(f"device {device} cannot run this artifact: {reason}")
            if device == "cpu":
                executor = CpuExecutor(self.artifact)
            else:
                kind = StreamExecutor if on_stream else IreeCudaExecutor
                executor = kind(self.artifact, cuda.device(device))
            self._executors[device, on_stream] = executor
        return executor
