"""Draws Ingot's times beside its peer's as an SVG chart, from the file that `compare.py --json` wrote.

python bench/chart.py results.json > docs/speed.svg
"""

import json
import sys
from html import escape
from pathlib import Path

from report import Result

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 150, 420, 40, 40
OWN_COLOUR, PEER_COLOUR = "#c2571a", "#9aa5b1"


def label(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words)}</text>'


def bar(y: float, share: float, colour: str, caption: str) -> str:
    width = BAR_WIDTH * share
    box = f'<rect x="{LABEL_WIDTH}" y="{y:.0f}" width="{width:.0f}" height="14" fill="{colour}"/>'
    return box + label(LABEL_WIDTH + width + 6, y + 12, caption)


def chart(results: list[Result]) -> str:
    """A pair of bars for each result that has a peer's time. The longer of each pair has the full width."""
    rows = [
        result for result in results if "ms" in result and "ms" in result["peers"].get(result["peer"], {})
    ]
    if not rows:
        sys.exit("chart.py: no result has both Ingot's time and its peer's")
    width, height = LABEL_WIDTH + BAR_WIDTH + 150, TOP + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(LABEL_WIDTH, 22, f"Time of one request on {rows[0]['device']}", ' font-weight="bold"'),
    ]
    for number, result in enumerate(rows):
        y, own, peer = TOP + ROW_HEIGHT * number, result["ms"], result["peers"][result["peer"]]["ms"]
        name = f"{result['workload']} {result['options']['precision']}"
        parts += [
            label(LABEL_WIDTH - 8, y + 19, name, ' text-anchor="end"'),
            bar(y, own / max(own, peer), OWN_COLOUR, f"Ingot {own:.3f} ms"),
            bar(y + 15, peer / max(own, peer), PEER_COLOUR, f"{result['peer']} {peer:.3f} ms"),
        ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
