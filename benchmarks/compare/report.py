"""The results, as a Markdown table and as a chart."""

from typing import NamedTuple
from xml.sax.saxutils import escape


class Figure(NamedTuple):
    name: str
    rate: float


class Result(NamedTuple):
    """Rates are samples a second. `peer` and `limit` are None where they were left out."""

    workload: str
    rate: float
    bar: float
    peer: Figure | None
    limit: Figure | None

    @property
    def ratio(self) -> float:
        return self.rate / self.peer.rate

    @property
    def missed(self) -> bool:
        return self.peer is not None and self.ratio < self.bar


def table(results: list[Result]) -> str:
    rows = [
        [
            "Workload",
            "asyncdata, /s",
            "Fastest peer",
            "Peer, /s",
            "Ratio",
            "Bar",
            "Limit",
            "Limit, /s",
            "Share",
        ],
        ["---", "--:", "---", "--:", "--:", "--:", "---", "--:", "--:"],
    ]
    for result in results:
        workload, rate, bar, peer, limit = result
        verdict = f"{bar:g}x, missed" if result.missed else f"{bar:g}x"
        rival = [peer.name, f"{peer.rate:,.0f}", f"{result.ratio:.2f}x", verdict] if peer else [""] * 4
        ceiling = [limit.name, f"{limit.rate:,.0f}", f"{rate / limit.rate:.0%}"] if limit else [""] * 3
        rows.append([workload, f"{rate:,.0f}", *rival, *ceiling])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(results: list[Result]) -> str:
    """An SVG of the ratios. It brings its own background, so it reads the same on light and dark pages."""
    left, top, step, width = 320, 46, 28, 760
    bottom = top + step * len(results)
    unit = (width - left - 70) / max(1, *(result.ratio for result in results))
    title = "Samples a second, as a multiple of the fastest peer's"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" rx="8" fill="#f6f8fa"/>',
        f'<text x="16" y="28" font-size="15" font-weight="bold">{title}</text>',
    ]
    for row, result in enumerate(results):
        y, length = top + row * step, result.ratio * unit
        parts += [
            f'<text x="16" y="{y + 15}" font-weight="bold">{result.workload}</text>',
            f'<text x="96" y="{y + 15}" fill="#59636e">{escape(result.peer.name)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="20" rx="2" fill="#4c9aed"/>',
            f'<text x="{left + max(length, unit) + 6:.0f}" y="{y + 15}">{result.ratio:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3 3"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">the peer</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)
