"""Bad indices that kernels found, and slow paths that calls take."""

import os
import sys
import warnings

from kernmill.errors import ArgumentError, SlowPathWarning, UnsupportedError
from kernmill.runtime.drivers import devices

LARGE_BYTES = 1 << 20  # A smaller tensor may be copied or read slowly without a warning.
FAULTS: dict[str, str] = {}  # The messages of all loaded artifacts, by status word.
_warned: set[str] = set()


class BadIndex(ArgumentError):
    """The one mistake in arguments that shows only once the kernels have run."""


def raise_fault(word: int) -> None:
    raise BadIndex(FAULTS.get(str(word), f"a kernel reported status {word}"))


def check_errors() -> None:
    """Wait for the GPUs, and raise `ArgumentError` if a kernel has met an index out of range.

    The report stays on the device until this call clears it. A CPU call raises by itself.
    """
    for device in list(devices.GPUS.values()):
        if word := device.take_status():
            raise_fault(word)


def slow_path(reason: str) -> None:
    """Warn once for each reason, or raise if `KERNMILL_STRICT` is set."""
    if os.environ.get("KERNMILL_STRICT", "0") not in ("", "0"):
        raise UnsupportedError(f"{reason} (an error because KERNMILL_STRICT is set)")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(reason, SlowPathWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` at which a warning from our caller names the first code outside kernmill."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kernmill."):
        frame, level = frame.f_back, level + 1
    return level
