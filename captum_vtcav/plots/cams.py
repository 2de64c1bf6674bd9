"""Figures of ensembles, after Figs. 3, 4 and 8 of the MetaCAM paper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator

from captum_vtcav.plots.canvas import Plot, chart, colour, fixed_colour_bar, plain, show_pixels
from captum_vtcav.plots.pictures import Pixels
from captum_vtcav.plots.road import k_axis

_HELPS, _HARMS = "#d6336c", "#1c7ed6"


def gallery_figure(columns: Mapping[str, Sequence[Pixels]], rows: Sequence[str]) -> Plot:
    height, width = next(iter(columns.values()))[0].shape[:2]
    size = 1.35 * len(columns) + 1, 1.35 * min(height / width, 1.5) * len(rows) + 0.45
    figure = Plot(size, layout="constrained")
    cells = figure.add_gridspec(
        len(rows), len(columns) + 1, width_ratios=[*[1] * len(columns), 0.1]
    )
    for column, (name, overlays) in enumerate(columns.items()):
        for row, pixels in enumerate(overlays):
            axes = figure.add_subplot(cells[row, column])
            show_pixels(axes, pixels, plain(name, 19) if row == 0 else None)
            if column == 0:
                axes.set_ylabel(plain(rows[row]), fontsize=9)
    fixed_colour_bar(figure, figure.add_subplot(cells[0, -1]), "relevance")
    return figure


def winning_k_figure(top_k: Sequence[float], counts: Sequence[int]) -> Plot:
    figure, axes = chart(7, 3.2)
    positions = k_axis(axes, top_k)
    axes.bar(positions, counts, 0.8 * min(np.diff(positions), default=1), color=colour(0))
    axes.set_ylabel("ensembles with this best k")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def force_figure(names: Sequence[str], labels: Sequence[str], effects: Sequence[float]) -> Plot:
    """Groups that help push right and those that harm push left; they meet at their sum."""
    figure, axes = chart(9, 1.7 + 0.2 * len(names))
    span, total = sum(map(abs, effects)) or 1.0, sum(effects)
    edges, key = {1: total, -1: total}, []
    for index in sorted(range(len(names)), key=lambda index: -abs(effects[index])):
        effect = effects[index]
        sign = 1 if effect >= 0 else -1
        tip, back = edges[sign], edges[sign] - effect
        edges[sign], notch = back, sign * 0.008 * span
        outline = [(back, 1), (tip, 1), (tip + notch, 0), (tip, -1), (back, -1), (back + notch, 0)]
        arrow = Polygon(outline, facecolor=_HELPS if sign > 0 else _HARMS, edgecolor="white", lw=2)
        axes.add_patch(arrow)
        if abs(effect) > 0.025 * span:
            name = plain(names[index], max(1, int(70 * abs(effect) / span)), 1)
            axes.text(
                (tip + back + notch) / 2, 0, name, ha="center", va="center", c="w", weight="bold"
            )
        key.append((arrow, f"{effect:+.3f}   {plain(labels[index], 90, 1)}"))
    axes.axvline(0, color="0.3", lw=0.8, ls=":")
    axes.text(total, 1.2, f"sum {total:+.3f}", ha="center", va="bottom", fontsize=9)
    low, high = min(edges[1], 0), max(edges[-1], 0)
    axes.set(xlim=(low - 0.05 * span, high + 0.05 * span), ylim=(-1.4, 2.2), yticks=[])
    axes.set_xlabel("Cumulative Residual Effect on ROAD, relative to the median ensemble")
    axes.spines["left"].set_visible(False)
    figure.legend(*zip(*key, strict=True), loc="outside lower center", frameon=False, fontsize=9)
    return figure
