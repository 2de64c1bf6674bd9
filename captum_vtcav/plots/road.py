"""Figures of ROAD scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from captum_vtcav.plots.canvas import Floats, Plot, chart, colour, legend, plain


def removal_figure(removed: Sequence[float], most: Floats, least: Floats, score: float) -> Plot:
    figure, axes = chart(6.5, 3.2)
    lines = [axes.plot(removed, y, "o-", color=colour(i))[0] for i, y in enumerate((least, most))]
    axes.fill_between(removed[1:], most[1:], least[1:], color="0.5", alpha=0.12, linewidth=0)
    axes.set(xlabel="pixels removed (%)", ylabel="probability of the class", ylim=(-0.02, 1.02))
    axes.set_xticks(removed)
    axes.set_title(f"ROAD = {score:.3f}", fontsize=11)
    legend(axes, lines, ["least relevant first", "most relevant first"])
    return figure


def threshold_figure(
    top_k: Sequence[float],
    curves: Mapping[str, Floats],
    control: str | None = None,
) -> Plot:
    """The first curve is the subject. Each curve's best k has a dot."""
    figure, axes = chart(8, 4)
    positions = k_axis(axes, top_k)
    joined = len(top_k) - int(positions[-1] != top_k[-1])
    lines = []
    for index, (name, curve) in enumerate(curves.items()):
        shade = "black" if index == 0 else "0.55" if name == control else colour(index - 1)
        layer = 3 if index == 0 else 2
        style = "--" if name == control else "-"
        width = 2.4 if index == 0 else 1.2
        lines += axes.plot(
            positions[:joined], curve[:joined], style, c=shade, lw=width, zorder=layer
        )
        axes.plot(positions[joined:], curve[joined:], "_", color=shade, mew=width, ms=12)
        axes.plot(positions[curve.argmax()], curve.max(), "o", color=shade, ms=5, zorder=layer)
    axes.set_ylabel("ROAD, ties together")
    legend(axes, lines, list(curves))
    return figure


def k_axis(axes: Axes, top_k: Sequence[float]) -> Floats:
    """The position of each k. A lone 100 is drawn just past the others, not far off."""
    positions = np.array(top_k, dtype=float)
    axes.set_xlabel("k: pixels kept (%)")
    if len(top_k) > 2 and top_k[-1] == 100 and top_k[-2] < 75:
        positions[-1] = top_k[-2] + max(0.12 * (top_k[-2] - top_k[0]), min(np.diff(top_k)))
        shown = [*range(0, len(top_k) - 1, max(1, len(top_k) // 7)), len(top_k) - 1]
        axes.set_xticks(positions[shown], [f"{top_k[index]:g}" for index in shown])
    return positions


def interval_figure(names: Sequence[str], mean: Floats, interval: Floats, label: str) -> Plot:
    """Best first. The last of `names` is the control."""
    figure, axes = chart(7, 1.1 + 0.32 * len(names))
    order = np.argsort(mean)
    axes.barh(
        range(len(names)),
        mean[order],
        0.65,
        xerr=np.abs(interval[order].T - mean[order]),
        color=["0.65" if index == len(names) - 1 else colour(0) for index in order],
        error_kw={"elinewidth": 1, "capsize": 2},
    )
    axes.set_yticks(range(len(names)), [plain(names[index], 32, 1) for index in order])
    axes.grid(axis="y", visible=False)
    axes.axvline(0, color="0.3", lw=0.8)
    axes.set_xlabel(label)
    return figure
