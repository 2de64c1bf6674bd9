"""Figures of the checks on concept scores, and of discovered concepts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from captum_vtcav.plots.canvas import Floats, Plot, colour, legend, plain, show_pixels, tidy
from captum_vtcav.plots.concepts import layer_bars
from captum_vtcav.plots.pictures import Pixels


def deletion_figure(levels: Floats, curves: Floats, concepts: Sequence[str], layer: str) -> Plot:
    figure = Plot((9, 3.4), layout="constrained")
    deletion, insertion = map(tidy, figure.subplots(1, 2, sharey=True))
    lines = []
    for index, curve in enumerate(curves):
        deletion.plot(levels, curve, color=colour(index))
        lines += insertion.plot(levels, curve[::-1], color=colour(index))
    deletion.set(title="C-Deletion", xlabel="share deleted", ylabel=plain(f"mean logit, {layer}"))
    insertion.set(title="C-Insertion", xlabel="share inserted")
    legend(insertion, lines, concepts)
    return figure


def paired_figure(
    panels: Mapping[str, Floats], layers: Sequence[str], concepts: Sequence[str]
) -> Plot:
    """Several (L, K) measures side by side."""
    figure = Plot((2 + 4 * len(panels), 3.4), layout="constrained")
    for index, (label, values) in enumerate(panels.items()):
        axes = tidy(figure.add_subplot(1, len(panels), index + 1))
        bars = layer_bars(axes, values, None, layers, room=30)
        axes.set_title(label.replace("_", " "), fontsize=11)
    legend(axes, bars, concepts)
    return figure


def stability_figure(
    panels: Mapping[str, tuple[Sequence[int], Floats, Floats]],
    reference: float,
    tolerance: float,
    verdict: str,
) -> Plot:
    """Lines are means over the repeats, and bands hold nine in ten of them."""
    figure = Plot((8.5, 5), layout="constrained")
    figure.suptitle(verdict, fontsize=11)
    grid = figure.subplots(2, len(panels), sharex="col", sharey="row", squeeze=False)
    for column, (label, (counts, cosine, attribution)) in zip(grid.T, panels.items(), strict=True):
        for axes, values in zip(column, (attribution, cosine), strict=True):
            tidy(axes).plot(counts, values.mean(1), "o-", color=colour(0))
            low, high = np.quantile(values, [0.05, 0.95], axis=1)
            axes.fill_between(counts, low, high, color=colour(0), alpha=0.2, linewidth=0)
        band = column[0].axhspan(
            reference - tolerance, reference + tolerance, color="0.85", zorder=0
        )
        column[1].set(xlabel=label, xticks=counts)
    grid[0, 0].set_ylabel("attribution")
    grid[1, 0].set_ylabel("cosine with the full CAV")
    grid[0, -1].legend([band], [f"all examples ± {tolerance}"], frameon=False, fontsize=9)
    return figure


def crops_figure(crops: Sequence[Pixels], labels: Sequence[str], title: str) -> Plot:
    """A row per concept; each of `crops` is (n, height, width, 3)."""
    figure = Plot((2 + 0.9 * len(crops[0]), 0.5 + 0.95 * len(crops)), layout="constrained")
    figure.suptitle(plain(title, 90), fontsize=10)
    column = figure.subplots(len(crops), squeeze=False)[:, 0]
    for axes, row, label in zip(column, crops, labels, strict=True):
        spaced = np.pad(row, ((0, 0), (0, 0), (0, 3), (0, 0)), constant_values=255)
        show_pixels(axes, np.concatenate(list(spaced), axis=1))
        axes.set_ylabel(plain(label), rotation=0, ha="right", va="center", fontsize=9)
    return figure
