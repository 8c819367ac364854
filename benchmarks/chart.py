"""A bar chart as SVG. It brings its own background, so it reads the same on light and dark pages."""

from html import escape
from typing import NamedTuple


class Bar(NamedTuple):
    name: str
    detail: str
    value: float
    label: str


def chart(title: str, bars: list[Bar], line: float, line_label: str) -> str:
    """`line` is the value at which a dashed line crosses all bars."""
    left, top, step, width = 320, 46, 28, 760
    bottom = top + step * len(bars)
    unit = (width - left - 70) / max(line, *(bar.value for bar in bars))
    across = left + line * unit
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="8" fill="#f6f8fa"/>',
        f'<text x="16" y="28" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for row, bar in enumerate(bars):
        y, length = top + row * step, bar.value * unit
        parts += [
            f'<text x="16" y="{y + 15}" font-weight="bold">{escape(bar.name)}</text>',
            f'<text x="96" y="{y + 15}" fill="#59636e">{escape(bar.detail)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="20" rx="2" fill="#4c9aed"/>',
            f'<text x="{max(left + length, across) + 6:.0f}" y="{y + 15}">{escape(bar.label)}</text>',
        ]
    parts += [
        f'<path d="M{across:.0f} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3 3"/>',
        f'<text x="{across:.0f}" y="{bottom + 16}" text-anchor="middle">{escape(line_label)}</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)
