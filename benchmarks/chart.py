"""Draw medians as bars, in an SVG that reads on a light or a dark page."""

from collections.abc import Mapping

_PANEL, _LABELS, _ROW = 230, 110, 22


def chart(panels: Mapping[str, Mapping[str, float]]) -> str:
    names = list(next(iter(panels.values())))
    width, height = _LABELS + _PANEL * len(panels), _ROW * (len(names) + 2)
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for row, name in enumerate(names, 2):
        parts.append(f'<text x="{_LABELS - 8}" y="{row * _ROW}" text-anchor="end">{name}</text>')
    for column, (title, medians) in enumerate(panels.items()):
        left, scale = _LABELS + column * _PANEL, (_PANEL - 55) / max(medians.values())
        parts.append(f'<text x="{left}" y="{_ROW - 4}" font-weight="bold">{title} (s)</text>')
        for row, name in enumerate(names, 2):
            length, colour = medians[name] * scale, "#1f6feb" if row == 2 else "#afb8c1"
            box = f'x="{left}" y="{row * _ROW - 13}" width="{length:.0f}" height="16"'
            parts.append(f'<rect {box} fill="{colour}"/>')
            parts.append(
                f'<text x="{left + length + 5:.0f}" y="{row * _ROW}">{medians[name]:.2f}</text>'
            )
    style = 'font-family="sans-serif" font-size="13" fill="#24292f"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return "\n".join([head, *parts, "</svg>", ""])
