"""Local and global concept explanations, after Figs. 3 and 5 of the Visual-TCAV paper."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from captum_vtcav.plots.canvas import (
    Floats,
    Plot,
    chart,
    colour,
    fixed_colour_bar,
    layer_label,
    legend,
    plain,
    show_pixels,
)
from captum_vtcav.plots.pictures import Pixels

_CELL, _GAP, _BAR, _HEADING, _MARGIN = 1.55, 0.08, 0.19, 0.3, 0.12  # inches


def local_figure(
    picture: Pixels,
    overlays: Sequence[Sequence[Pixels]],
    scores: Floats,
    layers: Sequence[str],
    concepts: Sequence[str],
    classes: Sequence[str],
) -> Plot:
    """A row per concept, a column per layer. `overlays` is [layer][concept], scores (L, K, T)."""
    tall = _CELL * min(picture.shape[0] / picture.shape[1], 1.5)
    row_height = _HEADING + tall + 0.05 + _BAR * len(classes) + _MARGIN
    width = _MARGIN + (len(layers) + 1) * (_CELL + _GAP) + 0.75
    height = row_height * len(concepts) + _MARGIN
    figure = Plot((width, height))

    def place(column: int, top: float, high: float, wide: float = _CELL) -> Axes:
        left = _MARGIN + column * (_CELL + _GAP)
        return figure.add_axes(
            (left / width, 1 - (top + high) / height, wide / width, high / height)
        )

    longest = max(float(scores.max()), 0.1)
    for row, concept in enumerate(concepts):
        top = row * row_height + _HEADING
        bars = top + tall + 0.05, _BAR * len(classes)
        original = place(0, top, tall)
        show_pixels(original, picture)
        original.set_title(plain(concept, 17, 1), fontsize=11, fontweight="bold", pad=3)
        names = _strip(place(0, *bars), len(classes))
        for index, name in enumerate(classes):
            names.text(1, index, plain(name, 26, 1), ha="right", va="center", fontsize=8)
        for column, layer in enumerate(layers):
            show_pixels(place(column + 1, top, tall), overlays[column][row], layer_label(layer))
            strip = _strip(place(column + 1, *bars), len(classes))
            for index, score in enumerate(scores[column, row]):
                strip.barh(index, 0.72, 0.7, color="0.93")
                strip.barh(index, 0.72 * score / longest, 0.7, color=colour(index))
                strip.text(1, index, f"{score:.3f}", ha="right", va="center", fontsize=8)
    fixed_colour_bar(figure, place(len(layers) + 1, _HEADING, tall, 0.12), "concept map")
    return figure


def _strip(axes: Axes, rows: int) -> Axes:
    axes.set(xlim=(0, 1), ylim=(rows - 0.5, -0.5))
    axes.set_axis_off()
    return axes


def global_figure(
    mean: Floats, interval: Floats, layers: Sequence[str], concepts: Sequence[str], title: str
) -> Plot:
    """Bars side by side, never stacked: concept scores do not add up. `mean` is (L, K)."""
    figure, axes = chart(min(max(7.5, 3 + 0.16 * mean.size), 20))
    bars = layer_bars(axes, mean, interval, layers, room=60)
    axes.set(ylabel="mean concept attribution", ylim=(0, max(0.05, 1.05 * float(interval.max()))))
    axes.set_title(plain(title, 70), fontsize=11)
    legend(axes, bars, concepts)
    return figure


def layer_bars(
    axes: Axes, values: Floats, interval: Floats | None, layers: Sequence[str], room: int
) -> list[object]:
    """A group of bars per layer. Names are slanted if they need more than `room` characters."""
    width = 0.8 / values.shape[1]
    bars: list[object] = [
        axes.bar(
            np.arange(len(layers)) + (index + 0.5) * width - 0.4,
            column,
            width,
            yerr=None if interval is None else np.abs(interval[:, index].T - column),
            color=colour(index),
            error_kw={"elinewidth": 0.9, "capsize": 1.5, "ecolor": "0.2"},
        )
        for index, column in enumerate(values.T)
    ]
    slanted = len(layers) * max(map(len, layers)) > room
    axes.set_xticks(
        range(len(layers)),
        [layer_label(layer) for layer in layers],
        rotation=25 * slanted,
        ha="right" if slanted else "center",
        fontsize=9,
    )
    return bars
