"""Device names, and what the device behind a name can run.

As in torch, a process uses one maker's GPUs, and calls them "cuda:N" even if they are AMD's.
"""

import sys
from contextlib import suppress
from functools import cache

from kernmill import targets
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime import forks
from kernmill.runtime.drivers import cuda, hip
from kernmill.runtime.drivers.gpu import Gpu
from kernmill.targets import Target, host

GPUS: dict[tuple[str, int], Gpu] = {}  # Those in use, by kind and number.
_LOCK = forks.lock()


def maker() -> type[Gpu]:
    """AMD beside torch for ROCm. Otherwise NVIDIA, unless only AMD's driver finds a GPU."""
    torch = sys.modules.get("torch")
    return hip.Device if torch and torch.version.hip else _installed()


@cache
def _installed() -> type[Gpu]:
    for driver, found in ((cuda.driver, cuda.Device), (hip.driver, hip.Device)):
        with suppress(UnsupportedError):
            driver()
            return found
    return cuda.Device  # Whose first use says what is missing.


def ordinal(name: str) -> int:
    """The number of "cuda:1". Plain "cuda" is the thread's current GPU. "hip" must be AMD's."""
    prefix, colon, number = name.partition(":")
    if prefix not in ("cuda", "hip") or (colon and not number.isdecimal()):
        raise ArgumentError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if prefix == "hip" and maker() is not hip.Device:
        hip.driver()
        raise UnsupportedError(f"device {name}: this process uses NVIDIA's GPUs, not AMD's")
    return int(number) if colon else maker().current_ordinal()


def gpu(name: str) -> Gpu:
    number, make = ordinal(name), maker()
    with _LOCK:
        if (make.kind, number) not in GPUS:
            GPUS[make.kind, number] = make(number)
        return GPUS[make.kind, number]


def nvidia_gpu(name: str, purpose: str) -> Gpu:
    if maker() is not cuda.Device:
        raise UnsupportedError(f"{purpose} needs an NVIDIA GPU, and this process uses AMD's")
    return gpu(name)


def canonical(device: object) -> str:
    """A string or a torch.device as "cpu", "meta" or "cuda:N"."""
    name = str(device)
    return name if name in ("cpu", "meta") else f"cuda:{ordinal(name)}"


def kind(device: str) -> str:
    """The `device` of the targets that are for it."""
    prefix = device.partition(":")[0]
    return maker().kind if prefix == "cuda" else prefix


def features(device: str) -> frozenset[str]:
    return host.cpu_features() if device == "cpu" else gpu(device).chips()


def target_of(device: str) -> Target:
    if device == "cpu":
        return host.cpu_target()
    name = f"{kind(device)}-{gpu(device).arch.replace('_', '')}"
    if name not in targets.TARGETS and name not in targets.REFUSED:
        raise UnsupportedError(f"this release has no target for {device}, a {gpu(device).arch}")
    return targets.named(name)


def is_capturing(device: str) -> bool:
    """Whether torch is recording a graph on this thread's stream."""
    torch = sys.modules.get("torch")
    if not torch or not device.startswith("cuda") or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()
