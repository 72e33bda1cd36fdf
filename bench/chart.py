"""Draws speed-ups as an SVG bar chart."""

import math
from html import escape

LABEL_WIDTH, PLOT_WIDTH, CAPTION_WIDTH, ROW_HEIGHT, TOP = 150, 400, 170, 22, 40
FASTER_COLOUR, SLOWER_COLOUR, GRID_COLOUR = "#2a6fb0", "#c2571a", "#d5dae0"


def label(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def chart(title: str, times: dict[str, tuple[float, float]]) -> str:
    """A bar for each name's pair of times, Ingot's and the peer's.

    The axis is logarithmic, so that twice as fast and twice as slow have bars of one length.
    """
    speedups = {name: peer / own for name, (own, peer) in times.items()}
    least = min(0, math.floor(math.log2(min(speedups.values()))))
    most = max(1, math.ceil(math.log2(max(speedups.values()))))

    def x_of(speedup: float) -> float:
        return LABEL_WIDTH + PLOT_WIDTH * (math.log2(speedup) - least) / (most - least)

    right, bottom = LABEL_WIDTH + PLOT_WIDTH, TOP + ROW_HEIGHT * len(times)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right + CAPTION_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(12, 22, title, 'font-weight="bold"'),
    ]
    for tick in (2.0**power for power in range(least, most + 1)):
        colour = "black" if tick == 1 else GRID_COLOUR
        parts += [
            f'<path d="M{x_of(tick):.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>',
            label(x_of(tick), bottom + 16, f"{tick:g}x", 'text-anchor="middle"'),
        ]
    for number, (name, speedup) in enumerate(sorted(speedups.items(), key=lambda item: -item[1])):
        y, (start, end) = TOP + ROW_HEIGHT * number, sorted([x_of(1), x_of(speedup)])
        colour = FASTER_COLOUR if speedup >= 1 else SLOWER_COLOUR
        own, peer = times[name]
        parts += [
            label(LABEL_WIDTH - 10, y + 12, name, 'text-anchor="end"'),
            f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="15" fill="{colour}"/>',
            label(right + 50, y + 12, f"{speedup:.2f}x", 'text-anchor="end" font-weight="bold"'),
            label(right + 58, y + 12, f"{own:.4g} vs {peer:.4g} ms", 'font-size="11"'),
        ]
    return "\n".join([*parts, "</svg>\n"])
