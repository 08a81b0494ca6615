"""The hardware itself: this processor, or a GPU that torch can reach."""

import platform
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kernmill._conformance.runner import CannotRun, Runner
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.call import arrays, status
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import viewed
from kernmill.runtime.program import Program, obstacle
from kernmill.runtime.weight import Weight, restore
from kernmill.targets import Target, host


def runner(target: Target) -> Runner | str | None:
    if target.device == "cpu":
        if host.cpu_features().issuperset(target.features):
            return Runner("ran", _processor(), _on_cpu)
        return "this processor cannot run it"
    if target.device not in ("cuda", "hip"):
        return None
    try:
        import torch
    except ImportError:
        return "torch, which places the arguments on a GPU, is not installed"
    for device in (f"cuda:{number}" for number in range(torch.cuda.device_count())):
        if devices.features(device).issuperset(target.features):
            return Runner("ran", torch.cuda.get_device_name(device), partial(on_device, device))
    return "torch finds no such GPU"


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    name = facts.exists() and re.search(r"(?m)^model name\s*: (.+)", facts.read_text())
    return name[1] if name else platform.processor() or platform.machine()


def _on_cpu(artifact: Artifact, entry: str, values: Sequence[Any]) -> Any:
    return Program(artifact, "cpu").check(entry, values)(values)


def on_device(device: str, artifact: Artifact, entry: str, values: Sequence[Any]) -> Any:
    """The whole memory under each NumPy array goes there and back, so that stray writes show."""
    import torch

    if reason := obstacle(artifact.manifest, device):
        raise CannotRun(reason)
    copies: dict[int, tuple[Any, Any]] = {}

    def move(value: Any) -> Any:
        if isinstance(value, Weight):
            return restore(value.descriptor, [move(b).clone() for b in value.buffers])
        if not isinstance(value, np.ndarray):
            return value
        memory = value
        while isinstance(memory.base, np.ndarray):
            memory = memory.base
        if id(memory) not in copies:
            original = torch.from_numpy(memory.reshape(-1).view(np.uint8))
            room = torch.empty(len(original) + 512, dtype=torch.uint8, device=device)
            skip = original.data_ptr() % 256  # So each array is as aligned as it was.
            copies[id(memory)] = original, room[skip : skip + len(original)].copy_(original)
        original, copy = copies[id(memory)]
        facts = arrays.NUMPY.facts(value)
        start = value.ctypes.data - original.data_ptr()
        if not value.size:
            return arrays.torch_family().allocator(facts.shape, facts.dtype, device)()
        span = copy[start : start + arrays.extent(facts)]
        return viewed(span, facts.dtype).as_strided(facts.shape, facts.strides)

    moved = [move(value) for value in values]
    results = Program(artifact, device).check(entry, moved)(moved)
    status.check_errors()
    for original, copy in copies.values():
        original.copy_(copy)
    fetch = arrays.torch_family().to_numpy
    if isinstance(results, tuple):
        return tuple(fetch(result.cpu()) for result in results)
    return None if results is None else fetch(results.cpu())
