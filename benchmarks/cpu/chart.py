"""Draws the benchmark's ratios: `python -m benchmarks.cpu.chart FILE... > chart.svg`."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

_WIDTH, _ROW, _TOP = 720, 15, 44
_EVEN, _PER_DOUBLING = 330, 100  # Where a ratio of 1 lies, and the scale, in pixels.
_FASTER, _SLOWER = "#2a7ab9", "#d1603d"
_NOT_RACES = ("cache-", "tiny-")  # Their peers are yardsticks that do other work.


def _x(ratio: float) -> int:
    return round(_EVEN + _PER_DOUBLING * min(max(math.log2(ratio), -1.3), 3.3))


def _svg(title: str, ratios: Mapping[str, float]) -> Iterator[str]:
    bottom = _TOP + _ROW * len(ratios)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 8}"'
        ' font-family="sans-serif" font-size="11">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="10" y="17" font-size="13">{title}</text>'
    for tick in (0.5, 1, 2, 4, 8):
        yield f'<path d="M{_x(tick)} {_TOP - 4}V{bottom}" stroke="#ccc"/>'
        yield f'<text x="{_x(tick)}" y="{_TOP - 8}" text-anchor="middle">{tick}x</text>'
    for number, (name, ratio) in enumerate(ratios.items()):
        y, (left, right) = _TOP + _ROW * number, sorted((_EVEN, _x(ratio)))
        color = _FASTER if ratio >= 1 else _SLOWER
        yield f'<text x="10" y="{y + 10}">{name}</text>'
        yield f'<rect x="{left}" y="{y}" width="{right - left}" height="11" fill="{color}"/>'
        yield f'<text x="{right + 4}" y="{y + 10}">{ratio:.2f}</text>'
    yield "</svg>"


def main() -> None:
    if not (runs := [json.loads(Path(name).read_text()) for name in sys.argv[1:]]):
        sys.exit(__doc__)
    rows = (row for run in runs for row in run["rows"])
    ratios = {
        r["name"]: r["ratio"] for r in rows if r["ratio"] and not r["name"].startswith(_NOT_RACES)
    }
    processor, threads = runs[0]["processor"], runs[0]["threads"]
    title = f"kernmill's speed over the best peer's: {processor}, {threads} threads"
    print("\n".join(_svg(title, ratios)))


if __name__ == "__main__":
    main()
