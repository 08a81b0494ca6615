"""vLLM on kernmill's kernels. docs/vllm.md is the manual.

vLLM calls `platform` and `register` through their entry points, the first while it is still
importing itself. Neither does anything unless KERNMILL_VLLM is 1.
"""

import importlib.metadata
import os

from kernmill.errors import ArgumentError, UnsupportedError

RELEASE = "0.36.0"


def platform() -> str | None:
    """The name of the platform's class. vLLM would swallow an error, so `register` raises them."""
    if os.environ.get("KERNMILL_VLLM") != "1" or _installed() != RELEASE:
        return None
    import torch

    device = "_cuda" if torch.version.cuda and torch.cuda.device_count() else "_cpu"
    return f"{__name__}.{device}.platform.KernmillPlatform"


def register() -> None:
    """Runs in each of vLLM's processes, before it reads a model's config."""
    switch = os.environ.get("KERNMILL_VLLM", "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise ArgumentError(f"KERNMILL_VLLM: expected 0 or 1, got {switch!r}")
    require_release()
    from kernmill.integrations.vllm import _platform

    _platform.register()


def require_release() -> None:
    if (found := _installed()) != RELEASE:
        raise UnsupportedError(
            f"kernmill serves on vLLM {RELEASE}, but {found or 'none'} is installed."
            " `make serve` installs it, and docs/vllm.md has the command"
        )


def _installed() -> str | None:
    try:
        return importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None
