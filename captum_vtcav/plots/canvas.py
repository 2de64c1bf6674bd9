"""What all figures share."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from captum_vtcav.plots.pictures import COLOUR_MAP, Pixels

Floats = NDArray[np.floating]


class Plot(Figure):
    """A figure that shows in a notebook, and that pyplot neither tracks nor keeps open."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def chart(width: float = 7.5, height: float = 3.8) -> tuple[Plot, Axes]:
    figure = Plot((width, height), layout="constrained")
    return figure, tidy(figure.add_subplot())


def tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.9")
    axes.set_axisbelow(True)
    return axes


def plain(text: object, width: int | None = None, lines: int = 2) -> str:
    """A user's text, never read as a formula, wrapped to `width` if given."""
    text = str(text)
    if width is not None:
        wrapped = textwrap.wrap(text, width)
        text = "\n".join(wrapped[:lines]) + ("…" if len(wrapped) > lines else "")
    return text.replace("$", r"\$")


def ending(name: str, width: int) -> str:
    """The end of a long dotted name is the part that tells layers apart."""
    return name if len(name) <= width else "…" + name[1 - width :]


def layer_label(name: str) -> str:
    return plain(ending(name, 22))


def colour(index: int) -> ColorType:
    """Without the palette's grey, which is for controls."""
    hue = index % 9
    return colormaps["tab20"](2 * (hue + (hue >= 7)) + index // 9 % 2)


def show_pixels(axes: Axes, pixels: Pixels, title: str | None = None) -> None:
    axes.imshow(pixels)
    axes.set(xticks=[], yticks=[], frame_on=False)
    if title is not None:
        axes.set_title(title, fontsize=9, pad=3)


def fixed_colour_bar(figure: Figure, axes: Axes, label: str) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(0, 1), COLOUR_MAP), cax=axes, ticks=[0, 0.5, 1])
    bar.set_label(label, fontsize=8)
    axes.tick_params(labelsize=8)


def legend(
    axes: Axes, handles: Sequence[Any], labels: Sequence[str], title: str | None = None
) -> None:
    axes.legend(
        handles,
        [plain(label, 28) for label in labels],
        title=title,
        frameon=False,
        fontsize=9,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + (len(labels) - 1) // 15,
    )
