"""Ratios as an SVG bar chart."""

from html import escape

LABELS, BARS, ROW, TOP = 170, 420, 20, 40  # pixels


def bar_chart(title: str, ratios: dict[str, float]) -> str:
    """A line marks 1, and the bars that fall short of it have another colour."""
    scale, bottom = BARS / max(*ratios.values(), 1), TOP + ROW * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (name, ratio) in enumerate(ratios.items()):
        y, colour = TOP + ROW * number, "#3274a1" if ratio >= 1 else "#e1812c"
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{ratio * scale:.0f}" height="{ROW - 5}" fill="{colour}"/>',
            f'<text x="{LABELS + max(ratio, 1) * scale + 6:.0f}" y="{y + 12}">{ratio:.2f}x</text>',
        ]
    parts.append(
        f'<path d="M{LABELS + scale:.0f} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>'
    )
    size = f'width="{LABELS + BARS + 60}" height="{bottom + 10}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
