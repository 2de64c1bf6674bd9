"""Concept maps against masks (Appendix H of the Visual-TCAV paper)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.population import cell_weights
from captum_vtcav.concepts.scoring import Scorer, require_cavset
from captum_vtcav.images.regions import RegionImages, Regions
from captum_vtcav.images.sources import Images, ImageSource, Transform
from captum_vtcav.model.inputs import isolated
from captum_vtcav.model.maps import ratio
from captum_vtcav.model.twin import Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import paired_figure
from captum_vtcav.results import Displayed, long_frame
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Localisation(Displayed):
    """Means over the images, (L,) each, with the masks averaged down to each layer's grid."""

    balanced_mse: Tensor
    """The squared error inside the mask and outside it, weighted equally. Lower is better."""
    soft_iou: Tensor
    inside: Tensor
    outside: Tensor
    on_negatives: Tensor | None
    """The mean of the map on images without the concept. Lower is better."""
    layers: list[str]
    concept: str

    def plot(self) -> Plot:
        panels = {name: values[:, None].numpy() for name, values in self._columns().items()}
        return paired_figure(panels, self.layers, [self.concept])

    def to_frame(self) -> pd.DataFrame:
        columns = self._columns() | {"inside": self.inside, "outside": self.outside}
        return long_frame({"layer": self.layers}, **columns)

    def _columns(self) -> dict[str, Tensor]:
        columns = {"balanced_mse": self.balanced_mse, "soft_iou": self.soft_iou}
        return columns | ({} if self.on_negatives is None else {"on_negatives": self.on_negatives})

    def _headline(self) -> str:
        return f"Localisation of {self.concept}"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index("layer")


@isolated
def concept_localisation(
    model: Model,
    cavs: CAVSet,
    concept: str,
    regions: Regions,
    negatives: ImageSource | None = None,
    transform: Transform | None = None,
    *,
    additional_forward_args: Any = None,
    progress: bool = True,
) -> Localisation:
    """How well a concept's maps match known `regions`, and how quiet they are on `negatives`.

    Use images that the CAV was not fitted on.
    """
    if not isinstance(regions, Regions):
        raise TypeError("regions must be Regions(images, masks=...) or Regions(images, boxes=...).")
    scorer = Scorer(model, require_cavset(cavs).select(concepts=[concept]))
    reader, stream = scorer.reader(transform), Stream(additional_forward_args, progress)
    marked = RegionImages(regions, reader, "the regions")
    blank = None if negatives is None else Images(negatives, reader, "the negatives")

    def maps_of(source: Images) -> Iterator[tuple[list[Tensor], Tensor]]:
        for batch, inputs in stream(source):
            for rows, result in scorer.passes(inputs, "features"):
                maps = [scorer.maps(result, layer).cpu() for layer in cavs.layers]
                yield maps, torch.empty(0) if batch.masks is None else batch.masks[rows]

    measured = [torch.stack([_measure(m, masks) for m in maps]) for maps, masks in maps_of(marked)]
    balanced_mse, soft_iou, inside, outside = torch.cat(measured, 2).mean(2).T
    quiet = None
    if blank is not None:
        means = [torch.stack([m.flatten(1).mean(1) for m in maps]) for maps, _ in maps_of(blank)]
        quiet = torch.cat(means, 1).mean(1)
    return Localisation(balanced_mse, soft_iou, inside, outside, quiet, cavs.layers, concept)


def _measure(maps: Tensor, masks: Tensor) -> Tensor:
    """(4, N)"""
    truth, found = cell_weights(masks, maps).flatten(1), maps.flatten(1)

    def mean(values: Tensor, weights: Tensor) -> Tensor:
        return ratio((values * weights).sum(1), weights.sum(1))

    error = (mean((1 - found) ** 2, truth) + mean(found**2, 1 - truth)) / 2
    overlap = ratio((found * truth).sum(1), (found + truth - found * truth).sum(1))
    return torch.stack([error, overlap, mean(found, truth), mean(found, 1 - truth)])
