"""What this machine can run."""

import math
import os
from functools import cache
from pathlib import Path

from kernmill.errors import UnsupportedError
from kernmill.targets import TARGETS, Target, named, processor


@cache
def _detected_features() -> frozenset[str]:
    return frozenset(processor.features())


def _usable(features: frozenset[str]) -> frozenset[str]:
    """Permission for tiles enlarges every signal's frame, so it is asked only for their use."""
    refused = features & processor.AMX and not processor.amx_permitted()
    return features - processor.AMX if refused else features


def cpu_features() -> frozenset[str]:
    """The processor's features, cut down to those of `KERNMILL_CPU_TARGET` if that is set."""
    found = _detected_features()
    if not (name := os.environ.get("KERNMILL_CPU_TARGET")):
        return _usable(found)
    limit = named(name)
    wanted = frozenset(limit.features)
    if limit.device != "cpu" or _usable(found & wanted) != wanted:
        raise UnsupportedError(f"KERNMILL_CPU_TARGET={name}: this processor cannot run that target")
    return wanted


def cpu_target() -> Target:
    """The best CPU target of this machine."""
    features = cpu_features()
    reason = f"this release has no target for {processor.machine()} processors"
    for target in TARGETS.values():
        if target.device == "cpu" and target.features[0] in features:
            if features.issuperset(target.features):
                return target
            missing = ", ".join(name for name in target.features if name not in features)
            reason = f"this processor lacks {missing}, which even {target.name} needs"
    raise UnsupportedError(reason)


def resolve(name: str) -> Target:
    """Look a target up, `host` included."""
    return cpu_target() if str(name).strip().lower() == "host" else named(name)


@cache
def usable_cores() -> int:
    """The cores that the affinity mask and the cgroup's quota leave to this process."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, core_quota() or cores)


@cache
def core_quota(groups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """The cores that the tightest quota pays for, among this process's cgroup and those above."""
    lines = [line.split(":", 2) for line in _text(Path(membership)).splitlines()]
    own = [Path(path.lstrip("/")) for _, kinds, path in lines if {"", "cpu"} & {*kinds.split(",")}]
    quotas = []
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        version_1 = (
            _text(Path(groups, "cpu", group, f"cpu.cfs_{n}_us")) for n in ("quota", "period")
        )
        match (_text(Path(groups, group, "cpu.max")) or " ".join(version_1)).split():
            case [quota, period] if quota.isdecimal():  # No limit is "max" or -1.
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
