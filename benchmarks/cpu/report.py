"""The results, as a Markdown table and as JSON. Times are minimums, unless named medians."""

import math
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.cpu.race import Entry, Outcome
from kernmill._tune.ceilings import (
    BANDWIDTH,
    BF16_DOT,
    FP32_FMA,
    INT4_DOT,
    INT8_DOT,
    Ceilings,
    rotation_bytes,
)

_CEILING_LABELS = {
    BANDWIDTH: ("bandwidth", "GB/s"),
    FP32_FMA: ("fp32 FMA", "GFLOP/s"),
    BF16_DOT: ("bf16 dot", "GFLOP/s"),
    INT8_DOT: ("exact int8", "GOP/s"),
    INT4_DOT: ("4-bit dot", "GOP/s"),
}
_COLUMNS = (
    *("Row", "kernmill ms", "Best peer", "ms", "Ratio", "Of medians"),
    *("Error", "Peer's", "Of the ceiling"),
)
_PACKAGES = ("kernmill", "torch", "onnxruntime", "openvino")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _ratio(outcome: Outcome) -> float | None:
    """Above 1, kernmill is the faster."""
    peer = outcome.best_peer
    return peer.best / outcome.ours.best if peer and outcome.ours.status == "ok" else None


def _ratio_of_medians(outcome: Outcome) -> float | None:
    """Against the peer with the best median, which need not have the best minimum."""
    medians = [statistics.median(peer.seconds) for peer in outcome.peers if peer.status == "ok"]
    return min(medians) / statistics.median(outcome.ours.seconds) if _ratio(outcome) else None


def _share(outcome: Outcome) -> tuple[str, float] | None:
    """The ceiling that sets the row's least possible time, and that time over kernmill's."""
    ceilings = outcome.ceilings
    if outcome.ours.status != "ok" or not outcome.arithmetic or not ceilings[outcome.arithmetic]:
        return None
    amounts = {BANDWIDTH: outcome.nbytes, outcome.arithmetic: outcome.operations}
    seconds, name = max((amount / ceilings[name], name) for name, amount in amounts.items())
    return name, seconds / outcome.ours.best


def _best_ceilings(outcomes: Sequence[Outcome]) -> Ceilings:
    found = {name: max(o.ceilings.get(name, 0) for o in outcomes) for name in _CEILING_LABELS}
    return {name: rate for name, rate in found.items() if rate}


def _entry_json(entry: Entry) -> dict[str, Any]:
    facts = {"name": entry.name, "status": entry.status}
    if not entry.seconds:
        return facts | {"reason": entry.reason}
    return facts | {
        "min_ms": 1e3 * entry.best,
        "median_ms": 1e3 * statistics.median(entry.seconds),
        "samples": len(entry.seconds),
        "copies": entry.copies,
        "error": entry.error if math.isfinite(entry.error) else None,
    }


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    ceiling, share = _share(outcome) or (None, None)
    return {
        "name": outcome.name,
        "operations": outcome.operations,
        "bytes": outcome.nbytes,
        "kernmill": _entry_json(outcome.ours),
        "best_peer": outcome.best_peer.name if outcome.best_peer else None,
        "ratio": _ratio(outcome),
        "ratio_of_medians": _ratio_of_medians(outcome),
        "ceilings_per_second": outcome.ceilings,
        "ceiling": ceiling,
        "share_of_ceiling": share,
        "peers": [_entry_json(peer) for peer in sorted(outcome.peers, key=lambda p: p.best)],
    }


def as_json(outcomes: Sequence[Outcome], threads: int) -> dict[str, Any]:
    return {
        "processor": _processor(),
        "threads": threads,
        "versions": {package: _version(package) for package in _PACKAGES},
        "rotation_bytes": rotation_bytes(),
        "ceilings_per_second": _best_ceilings(outcomes),
        "rows": [_outcome_json(outcome) for outcome in outcomes],
    }


def _milliseconds(entry: Entry) -> str:
    value = 1e3 * entry.best
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def _cells(outcome: Outcome) -> list[str]:
    ours, peer = outcome.ours, outcome.best_peer
    ratio, share = _ratio(outcome), _share(outcome)
    return [
        outcome.name,
        _milliseconds(ours) if ours.status == "ok" else f"**{ours.status}**",
        peer.name if peer else "",
        _milliseconds(peer) if peer else "",
        f"{ratio:.2f}x" if ratio else "",
        f"{_ratio_of_medians(outcome):.2f}x" if ratio else "",
        f"{ours.error:.1e}" if ours.seconds else "",
        f"{peer.error:.1e}" if peer else "",
        f"{share[1]:.0%} of {_CEILING_LABELS[share[0]][0]}" if share else "",
    ]


def _notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Every contender that could not be ranked, and why."""
    notes: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for outcome in outcomes:
        for entry in (outcome.ours, *outcome.peers):
            if entry.status == "skipped":
                heading, item = f"Skipped ({entry.reason})", entry.name
            elif entry.status == "failed":
                heading, item = (
                    f"Failed, {entry.name} ({entry.reason.splitlines()[0]})",
                    outcome.name,
                )
            elif entry.status == "wrong":
                heading, item = f"Wrong, {entry.name}", f"{outcome.name} (error {entry.error:.2g})"
            else:
                continue
            notes[heading][item] = None
    return (f"- {heading}: {', '.join(items)}" for heading, items in notes.items())


def as_markdown(outcomes: Sequence[Outcome], threads: int) -> str:
    ceilings = _best_ceilings(outcomes)
    rates = ", ".join(
        f"{label} {ceilings[name] / 1e9:.1f} {unit}"
        for name, (label, unit) in _CEILING_LABELS.items()
        if name in ceilings
    )
    table = [_COLUMNS, *(_cells(outcome) for outcome in outcomes)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    parts = [
        f"{_processor()}, threads: {threads}. Ceilings: {rates}.\n"
        "Minimum times. A ratio above 1 means kernmill is faster. Errors are relative L2.",
        "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table),
        "\n".join(_notes(outcomes)),
    ]
    return "\n\n".join(filter(None, parts))
