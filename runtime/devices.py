"""Device names, and what the device behind a name can run."""

import sys

from kernmill import targets
from kernmill.runtime import cuda
from kernmill.targets import Target, host


def canonical(device: object) -> str:
    """A string or a torch.device as "cpu", "meta" or "cuda:N"."""
    name = str(device)
    return name if name in ("cpu", "meta") else f"cuda:{cuda.ordinal(name)}"


def features(device: str) -> frozenset[str]:
    return host.cpu_features() if device == "cpu" else frozenset([cuda.device(device).arch])


def target_of(device: str) -> Target:
    return host.cpu_target() if device == "cpu" else targets.named(cuda.device(device).arch)


def is_capturing(device: str) -> bool:
    """Whether torch is recording a CUDA graph on this thread's stream."""
    torch = sys.modules.get("torch")
    if not torch or not device.startswith("cuda") or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()
