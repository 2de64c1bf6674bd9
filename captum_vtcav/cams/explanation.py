"""The result of `MetaCAMEnsemble.explain`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from captum_vtcav.plots import pictures
from captum_vtcav.plots.cams import gallery_figure
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.road import threshold_figure
from captum_vtcav.results import Displayed, frame
from captum_vtcav.road.masks import keep_top
from captum_vtcav.road.results import CONTROL
from captum_vtcav.road.thresholding import Thresholded

if TYPE_CHECKING:
    import pandas as pd

METACAM = "MetaCAM"


@dataclass(frozen=True, eq=False, repr=False)
class MetaCAMExplanation(Displayed):
    fused: Tensor
    """(N, 1, *size): the ensemble before thresholding."""
    members: dict[str, Tensor]
    """(N, 1, *size) each, before thresholding; zero where dropped."""
    dropped: list[dict[str, str]]
    """For each image, the members that were left out and why."""
    tuned: dict[str, Thresholded]
    """MetaCAM, the members if they were scored, and the control, all thresholded alike."""
    images: Tensor

    @property
    def maps(self) -> Tensor:
        """(N, 1, *size): what `attribute` returns."""
        return self.tuned[METACAM].maps

    @property
    def k(self) -> Tensor:
        return self.tuned[METACAM].k

    @property
    def curves(self) -> dict[str, Tensor]:
        """ROAD with `ties="together"` against `top_k`, (N, len(top_k)), for each of `tuned`."""
        return {name: result.curves for name, result in self.tuned.items()}

    @property
    def top_k(self) -> tuple[float, ...]:
        return self.tuned[METACAM].top_k

    @property
    def score(self) -> Tensor:
        """(N,): ROAD with `ties="random"`."""
        return self.tuned[METACAM].score

    @property
    def score_together(self) -> Tensor:
        """(N,): ROAD with `ties="together"`, by which k was chosen."""
        return self.tuned[METACAM].score_together

    @property
    def control(self) -> Thresholded:
        """A random map, tuned in the same way."""
        return self.tuned[CONTROL]

    def plot(self, index: int = 0, top_k: Sequence[float] = (15, 30, 45, 100)) -> Plot:
        """Every method at a few thresholds (Fig. 8 of the MetaCAM paper)."""
        image = self.images[index]
        base = pictures.picture(image)
        columns = {
            name + " (dropped)" * (name in self.dropped[index]): [
                pictures.overlay(base, cut, image.shape[1:])
                for cut in keep_top(maps[index], top_k)[0]
            ]
            for name, maps in ({METACAM: self.fused} | self.members).items()
        }
        return gallery_figure(columns, ["whole map" if k == 100 else f"top {k:g}%" for k in top_k])

    def plot_curves(self, index: int = 0) -> Plot:
        """ROAD against k for every method (Fig. 7)."""
        dropped = self.dropped[index]
        curves = {name: c[index].numpy() for name, c in self.curves.items() if name not in dropped}
        return threshold_figure(self.top_k, curves, control=CONTROL)

    def to_frame(self) -> pd.DataFrame:
        rows = (
            {str(column): value for column, value in row.items()}
            | {"method": name, "dropped": self.dropped[row["image"]].get(name, "")}
            for name, result in self.tuned.items()
            for row in result.to_frame().to_dict("records")
        )
        return frame(sorted(rows, key=lambda row: row["image"]))

    def _headline(self) -> str:
        return f"MetaCAM of {len(self.members)} member(s). Higher ROAD is better."

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["image", "method"])
