"""HTML and images for the panels. Every piece of the user's text passes through `escape`."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from captum_vtcav.plots.pictures import COLOUR_MAP, Pixels

STYLE = """<style>
.vtcav { --accent: #2f81d6; --faint: rgba(128,128,128,.18); max-width: 1100px;
  color: var(--jp-ui-font-color1, inherit); }
.vtcav .widget-html-content { line-height: 1.45; min-width: 0; }
.vtcav table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.vtcav th, .vtcav td { padding: 3px 8px; text-align: left; border-bottom: 1px solid var(--faint); }
.vtcav th { font-weight: 600; max-width: 170px; overflow-wrap: break-word; }
.vtcav tr.chosen { background: var(--faint); }
.vtcav .bar { position: relative; height: 6px; min-width: 52px; background: var(--faint); }
.vtcav .bar > i { position: absolute; top: 0; bottom: 0; left: 0; background: var(--accent); }
.vtcav .bar > b { position: absolute; top: 2px; height: 2px; background: currentColor; }
.vtcav .note { opacity: .75; font-size: 12px; }
.vtcav .problem { color: var(--jp-error-color1, #d32f2f); overflow-wrap: anywhere; }
.vtcav .doubt { color: var(--jp-warn-color0, #c75b00); font-size: 12px; font-weight: 400; }
.vtcav .heading { font-weight: 600; margin: 8px 0 2px; }
.vtcav .caption { font-size: 11px; text-align: center; overflow: hidden; line-height: 1.3; }
.vtcav .caption div { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.vtcav a { color: var(--accent); text-decoration: underline; }
.vtcav .widget-button.vtcav-cover { background: transparent; box-shadow: none; }
.vtcav .widget-button.vtcav-cover.mod-primary { box-shadow: inset 0 0 0 3px var(--accent); }
.vtcav .widget-tab > .widget-tab-contents { padding: 10px; }
</style>"""

WAITING = '<span class="note">…</span>'


def png(pixels: Pixels, side: int | None = None) -> bytes:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if side is not None:
        image.thumbnail((side, side))
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def data_url(data: bytes, mime: str = "image/png") -> str:
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def image(data: bytes, width: int) -> str:
    return f'<img src="{data_url(data)}" width="{width}" alt="" style="max-width:100%">'


def text(content: object, kind: str = "note") -> str:
    return f'<div class="{kind}">{escape(str(content))}</div>' if content else ""


def caption(*lines: str) -> str:
    rows = "".join(f'<div title="{escape(line)}">{escape(line)}</div>' for line in lines)
    return f'<div class="caption">{rows}</div>'


def figures(items: Iterable[tuple[bytes, Sequence[str]]], width: int) -> str:
    cells = (f'<div style="width:{width}px">{image(d, width)}{caption(*c)}</div>' for d, c in items)
    return f'<div style="display:flex;flex-wrap:wrap;gap:6px">{"".join(cells)}</div>'


def bar(value: float, longest: float, interval: Sequence[float] | None = None) -> str:
    def share(length: float) -> str:
        return f"{100 * min(max(length / longest, 0), 1):.1f}%"

    whisker = margin = ""
    if interval is not None:
        low, high = interval
        whisker = f'<b style="left:{share(low)};width:{share(min(high, longest) - low)}"></b>'
        margin = text(f"±{high - value:.3f}")
    return (
        f'{value:.3f}<div class="bar"><i style="width:{share(value)}"></i>{whisker}</div>{margin}'
    )


def table(
    columns: Sequence[str],
    rows: Mapping[str, Sequence[str]],
    chosen: str | None = None,
    doubts: Mapping[str, str] | None = None,
) -> str:
    """Column and row names are text; the cells are HTML."""
    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(
        f'<tr class="{"chosen" * (name == chosen)}">'
        f"<th>{escape(name)}{text((doubts or {}).get(name), 'doubt')}</th>"
        f"{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, cells in rows.items()
    )
    return f'<div style="overflow-x:auto"><table><tr>{head}</tr>{body}</table></div>'


def colour_bar(low: str, high: str) -> str:
    stops = ",".join(to_hex(colormaps[COLOUR_MAP](step / 16)) for step in range(17))
    return (
        f'<div style="height:10px;background:linear-gradient(90deg,{stops})"></div>'
        '<div class="note" style="display:flex;justify-content:space-between">'
        f"<span>0: {low}</span><span>1: {high}</span></div>"
    )


def curve(
    ticks: Sequence[float], values: Sequence[float], control: Sequence[float], marked: int
) -> str:
    """A line over evenly spaced `ticks`, with a dashed control. It takes the theme's colours."""
    low, high = min(0, *values, *control), max(0.05, *values, *control)

    def point(index: float, value: float) -> tuple[float, float]:
        return 38 + 240 * index / (len(ticks) - 1), 130 - 120 * (value - low) / (high - low)

    def line(heights: Sequence[float], style: str) -> str:
        points = " ".join("{:.1f},{:.1f}".format(*point(*pair)) for pair in enumerate(heights))
        return f'<polyline points="{points}" fill="none" {style}/>'

    x, y = point(marked, values[marked])
    parts = [
        '<path d="M38 6V134H282" fill="none" stroke="gray"/>',
        line(control, 'stroke="gray" stroke-dasharray="4 3"'),
        line(values, 'stroke="var(--accent)" stroke-width="2"'),
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5"/>',
        *(
            f'<text x="33" y="{point(0, v)[1] + 4:.0f}" text-anchor="end">{v:.2f}</text>'
            for v in (low, high)
        ),
        *(
            f'<text x="{point(i, 0)[0]:.0f}" y="148" text-anchor="middle">{ticks[i]:g}</text>'
            for i in (*range(0, len(ticks) - 3, 5), len(ticks) - 1)
        ),
    ]
    return (
        f'<svg width="296" height="152" font-size="11" fill="currentColor">{"".join(parts)}</svg>'
    )
