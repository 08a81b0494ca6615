"""What this machine can run."""

import math
import os
import platform
from functools import cache
from pathlib import Path

from kernmill.errors import UnsupportedError
from kernmill.targets import TARGETS, Target, named


@cache
def _detected_features() -> frozenset[str]:
    machine = platform.machine().lower().replace("amd64", "x86_64")
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    flags = next((line.partition(":")[2] for line in lines if line.startswith("flags")), "")
    return frozenset([machine, *flags.split()])


def cpu_features() -> frozenset[str]:
    """The processor's features, cut down to those of `KERNMILL_CPU_TARGET` if that is set."""
    found = _detected_features()
    if not (name := os.environ.get("KERNMILL_CPU_TARGET")):
        return found
    limit = named(name)
    if limit.device != "cpu" or not found.issuperset(limit.features):
        raise UnsupportedError(f"KERNMILL_CPU_TARGET={name}: this processor cannot run that target")
    return frozenset(limit.features)


def cpu_target() -> Target:
    """The best CPU target of this machine."""
    features = cpu_features()
    for target in TARGETS.values():
        if features.issuperset(target.features):
            return target
    raise UnsupportedError(f"this release has no target for {platform.machine()} processors")


def resolve(name: str) -> Target:
    """Look a target up, `host` included."""
    return cpu_target() if str(name).strip().lower() == "host" else named(name)


@cache
def usable_cores() -> int:
    """The cores that the affinity mask and the cgroup's quota leave to this process."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores
    return max(1, min(cores, math.ceil(quota / period)))
