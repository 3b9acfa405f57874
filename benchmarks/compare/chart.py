"""The README's chart: a panel of bars for each headline figure."""

from collections.abc import Iterator
from html import escape

from benchmarks.compare.sections import SECTIONS, Results, Row
from benchmarks.report import number

_SHOWN = ("store 8B", "retrieve 8B", "ucx 8B", "tcp 8B", "disk 8B", "lookup 8192")
_COLOURS = {"kvmesh": "#0969da", "LMCache": "#bc4c00", "Mooncake": "#8250df"}
_FONT = 'font-family="sans-serif" font-size="13"'
_LIMIT_COLOUR = "#afb8c1"
_PANEL_WIDTH, _PANEL_HEIGHT, _LABEL_WIDTH, _BAR_WIDTH, _LINE_HEIGHT = 420, 130, 95, 260, 22


def draw(results: Results, hardware: str) -> str:
    rows = {row.key: row for section in SECTIONS.values() for row in section}
    width, height = 2 * _PANEL_WIDTH, len(_SHOWN) // 2 * _PANEL_HEIGHT + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {_FONT}>',
        "<title>kvmesh beside LMCache, Mooncake and the machine's limits</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
    ]
    for i, key in enumerate(_SHOWN):
        parts.append(f'<g transform="translate({i % 2 * _PANEL_WIDTH + 20} {i // 2 * _PANEL_HEIGHT + 28})">')
        parts += [*_panel(rows[key], results), "</g>"]
    note = f"{hardware}, no GPU. Mooncake is given contiguous buffers and ready-made keys."
    return "\n".join([*parts, f'<text x="20" y="{height - 14}" fill="#57606a">{escape(note)}</text>', "</svg>\n"])


def _panel(row: Row, results: Results) -> Iterator[str]:
    bars = {"kvmesh": results["kvmesh"][row.key]} | {baseline.label: value for baseline, value in row.measured(results)}
    unit = f"({row.unit}, {'less' if row.lower_is_better else 'more'} is better)"
    yield f'<text font-weight="bold">{row.title} <tspan font-weight="normal">{unit}</tspan></text>'
    for line, (label, value) in enumerate(bars.items(), 1):
        y, length = line * _LINE_HEIGHT, round(value / max(bars.values()) * _BAR_WIDTH)
        colour = _COLOURS.get(label, _LIMIT_COLOUR)
        yield f'<text y="{y}">{label}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y - 12}" width="{length}" height="15" rx="2" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + length + 6}" y="{y}">{number(value)}</text>'
