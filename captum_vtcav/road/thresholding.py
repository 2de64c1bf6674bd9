"""MetaCAM's adaptive thresholding: keep a map's top k per cent, for the k with the best ROAD."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_vtcav.model.maps import unit_range
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.road import threshold_figure
from captum_vtcav.results import Displayed, long_frame
from captum_vtcav.road.masks import check_shares, keep_top
from captum_vtcav.road.probe import Probe, combined

if TYPE_CHECKING:
    import pandas as pd

TopK = float | Sequence[float] | None

DEFAULT_TOP_K = (*range(10, 46), 100)


def check_top_k(top_k: TopK) -> tuple[float, ...]:
    if top_k is None:
        return DEFAULT_TOP_K
    return check_shares(top_k, "top_k", allow_all=True)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, repr=False)
class Thresholded(Displayed):
    maps: Tensor
    """(N, 1, *size) in [0, 1], cut at the chosen k."""
    k: Tensor
    """(N,)"""
    top_k: tuple[float, ...]
    curves: Tensor
    """(N, len(top_k)): ROAD with `ties="together"`, by which k was chosen."""
    score: Tensor
    """(N,): ROAD of `maps` with `ties="random"`, which thresholding cannot flatter."""

    @property
    def score_together(self) -> Tensor:
        return self.curves.amax(1)

    def plot(self, index: int = 0) -> Plot:
        return threshold_figure(self.top_k, {"map": self.curves[index].numpy()})

    def to_frame(self) -> pd.DataFrame:
        return long_frame(
            {"image": range(len(self.k))},
            k=self.k,
            road_random_ties=self.score,
            road_together=self.score_together,
        )

    def _headline(self) -> str:
        return f"Adaptive thresholding over {len(self.top_k)} value(s) of k"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index("image")


def sweep(probe: Probe, maps: Tensor, top_k: Sequence[float], images: Tensor) -> Tensor:
    """(M, len(top_k)): ROAD of each map, (M, *size) in [0, 1], at each threshold."""
    step = max(1, probe.maps_at_once // len(top_k))
    curves = [
        probe.confidences(
            keep_top(part, top_k).flatten(0, 1), "together", owners.repeat_interleave(len(top_k))
        )
        for part, owners in zip(maps.split(step), images.split(step), strict=True)
    ]
    return combined(torch.cat(curves)).view(len(maps), -1)


def cut_at_best(maps: Tensor, curves: Tensor, top_k: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The thresholded maps and their k."""
    chosen = [top_k[index] for index in curves.argmax(1).tolist()]
    return keep_top(maps, [[k] for k in chosen])[:, 0], torch.tensor(chosen)


def threshold(
    probe: Probe, maps: Tensor, top_k: Sequence[float], images: Tensor | None = None
) -> Thresholded:
    images = torch.arange(len(maps)) if images is None else images
    maps = unit_range(maps, 1)
    curves = sweep(probe, maps, top_k, images)
    cut, k = cut_at_best(maps, curves, top_k)
    score = combined(probe.confidences(cut, "random", images))
    return Thresholded(cut[:, None].cpu(), k, tuple(top_k), curves, score)
