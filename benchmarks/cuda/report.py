"""Prints the results that `python -m benchmarks.cuda --json` has saved, as Markdown."""

import argparse
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

TOLERANCE = 0.05  # A wrong layout gives about 1, and an MoE layer with fp8 activations 0.045.
NOISE = 0.03
OURS = "kernmill"
_BYTES_A_US, _FLOPS_A_US = 3.0e6, 800e6  # What an H100 reaches in a copy, and in bf16.

Entry = dict[str, Any]  # A row's results.
Rows = dict[str, Entry]


class Standing(NamedTuple):
    ratio: float  # The best peer's time over ours.
    peer: str


def floor_us(nbytes: int, flops: int) -> float:
    return max(nbytes / _BYTES_A_US, flops / _FLOPS_A_US)


def times(entry: Entry) -> dict[str, float]:
    """Of the contenders whose results were right."""
    results = entry.get("contenders", {}).items()
    return {name: r["us"] for name, r in results if "us" in r and r["error"] < TOLERANCE}


def standing(entry: Entry) -> Standing | None:
    right = times(entry)
    peers = [name for name in right if not name.startswith(OURS)]
    if OURS not in right or not peers:
        return None
    best = min(peers, key=right.__getitem__)
    return Standing(right[best] / right[OURS], best)


def faults(entry: Entry) -> dict[str, str]:
    """By contender. A row that could not be measured at all counts against kernmill."""
    found = {}
    for name, result in entry.get("contenders", {OURS: entry}).items():
        if "failed" in result:
            raised = re.findall(r"(?m)^[\w.]+: .*", result["failed"])  # A traceback's last lines.
            found[name] = f"FAILED ({(raised or [result['failed']])[-1][:120]})"
        elif not result["error"] < TOLERANCE:
            found[name] = f"WRONG (error {result['error']:.2g})"
    return found


def table(header: str, lines: Iterable[str]) -> str:
    rule = "|".join(["---"] * (header.count("|") + 1))
    return "\n".join([f"| {header} |", f"|{rule}|", *(f"| {line} |" for line in lines)])


ROW_HEADER = "Row | Median µs | Best peer / kernmill | TB/s | TFLOP/s"


def row_line(name: str, entry: Entry) -> str:
    cells = [f"{who} {us:.1f}" for who, us in times(entry).items()]
    cells += [f"{who} {fault}" for who, fault in faults(entry).items()]
    ratio = f"{found.ratio:.2f}" if (found := standing(entry)) else ""
    us = times(entry).get(OURS)
    rates = f"{entry['bytes'] / us / 1e6:.2f} | {entry['flops'] / us / 1e6:.0f}" if us else " | "
    return f"{name} | {'; '.join(cells)} | {ratio} | {rates}"


def families(rows: Rows) -> str:
    """Only rows that kernmill and a peer both got right can be ranked."""
    ranked: dict[str, dict[str, Standing]] = defaultdict(dict)
    for name, entry in rows.items():
        if entry["family"] and (found := standing(entry)):
            ranked[entry["family"]][name] = found
    if not ranked:
        return ""
    everything = {name: found for family in ranked.values() for name, found in family.items()}

    def line(family: str, standings: dict[str, Standing]) -> str:
        ratios = [found.ratio for found in standings.values()]
        won, lost = sum(r > 1 + NOISE for r in ratios), sum(r < 1 - NOISE for r in ratios)
        worst = min(standings, key=standings.__getitem__)
        [(peer, _)] = Counter(s.peer.partition(",")[0] for s in standings.values()).most_common(1)
        counts = f"{len(ratios)} | {won} / {len(ratios) - won - lost} / {lost}"
        mean = statistics.geometric_mean(ratios)
        return f"{family} | {counts} | {mean:.2f} | {min(ratios):.2f} | {worst} | {peer}"

    header = "Family | Rows | Won / level / lost | Mean | Worst | Worst row | Usual best peer"
    return table(header, (line(*each) for each in (*sorted(ranked.items()), ("All", everything))))


def largest_jumps(rows: Rows) -> dict[str, tuple[float, int]]:
    """For each shape, the most that one more row adds to our time, and the count that it follows.

    What the row adds to the floor is forgiven: a second token doubles the experts that are read.
    """
    series: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
    for name, entry in rows.items():
        if (parts := re.fullmatch(r"(.*) [MT]=(\d+)", name)) and (us := times(entry).get(OURS)):
            series[parts[1]][int(parts[2])] = us, floor_us(entry["bytes"], entry["flops"])
    found = {}
    for shape, points in series.items():
        pairs = (
            (count, *points[count], *points[count + 1]) for count in points if count + 1 in points
        )
        jumps = [(us2 / us / max(1, floor2 / floor), n) for n, us, floor, us2, floor2 in pairs]
        if jumps:
            found[shape] = max(jumps)
    return found


def jumps(rows: Rows) -> str:
    found = largest_jumps(rows).items()
    lines = [
        f"{shape} | {jump - 1:+.0%} | {count} to {count + 1}" for shape, (jump, count) in found
    ]
    return table("Shape | Largest jump | Rows", lines) if lines else ""


def slowdowns(before: Rows, after: Rows) -> str:
    """How kernmill's own times have changed."""
    changes, lines = {}, []
    for name in (name for name in after if name in before):
        if (old := times(before[name]).get(OURS)) and (new := times(after[name]).get(OURS)):
            changes[name] = new / old
            if new / old > 1 + NOISE:
                lines.append(f"{name} | {old:.1f} | {new:.1f} | {new / old - 1:+.0%}")
    if not changes:
        return "The two runs have no row in common."
    mean = statistics.geometric_mean(changes.values())
    text = f"Over {len(changes)} rows kernmill takes {mean:.3f} of its earlier time."
    text += f" {len(lines)} are over {NOISE:.0%} slower."
    return f"{text}\n\n{table('Row | µs before | µs now | Change', lines)}" if lines else text


def caveats(results: dict[str, Any]) -> str:
    """All that makes the race less than whole."""
    rows: Rows = results["rows"]
    lines = [f"{peer} is missing: {why}" for peer, why in results.get("missing", {}).items()]
    if skipped := sorted({name for entry in rows.values() for name in entry.get("skipped", ())}):
        lines.append(f"Left out: {'; '.join(skipped)}")
    unranked = [name for name, entry in rows.items() if entry["family"] and not standing(entry)]
    if unranked and "peers" in results:
        lines.append(f"Not ranked: {len(unranked)} rows, such as {unranked[0]}")
    for name, entry in rows.items():
        lines += [f"{name}: {who} {fault}" for who, fault in faults(entry).items()]
    return "\n".join(f"- {line}" for line in lines)


def origin(results: dict[str, Any]) -> str:
    versions = dict.fromkeys((f"torch {results['torch']}", *results.get("peers", {}).values()))
    gpu = results.get("gpu", "no GPU")
    return f"Commit {results['commit']} on {gpu}, with {', '.join(versions)}."


def summary(results: dict[str, Any]) -> str:
    rows = results["rows"]
    parts = origin(results), families(rows), jumps(rows), caveats(results)
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rows", action="store_true", help="list every row")
    parser.add_argument("--against", type=Path, help="list the rows that were faster in this run")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    if args.rows:
        print(table(ROW_HEADER, (row_line(*row) for row in results["rows"].items())), end="\n\n")
    print(summary(results))
    if args.against:
        print(f"\n{slowdowns(json.loads(args.against.read_text())['rows'], results['rows'])}")


if __name__ == "__main__":
    main()
