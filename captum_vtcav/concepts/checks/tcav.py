"""The classic TCAV score (Kim et al., 2018), from the same pooled CAVs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.equations import directions_of
from captum_vtcav.concepts.scoring import Scorer, require_cavset
from captum_vtcav.images.sources import Images, ImageSource, Transform
from captum_vtcav.model.inputs import isolated
from captum_vtcav.model.twin import Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import paired_figure
from captum_vtcav.results import Displayed, long_frame
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class TCAVScores(Displayed):
    sensitivities: Tensor
    """(N, L, K): the derivative of the logit as the CAV is added at every position."""
    attributions: Tensor
    """(N, L, K)"""
    layers: list[str]
    concepts: list[str]

    @property
    def tcav(self) -> Tensor:
        """(L, K): the share of images with a positive derivative. It ignores size and presence."""
        return (self.sensitivities > 0).float().mean(0)

    def plot(self) -> Plot:
        panels = {"TCAV score": self.tcav, "concept attribution": self.attributions.mean(0)}
        return paired_figure({k: v.numpy() for k, v in panels.items()}, self.layers, self.concepts)

    def to_frame(self) -> pd.DataFrame:
        axes = {"layer": self.layers, "concept": self.concepts}
        return long_frame(axes, tcav=self.tcav, attribution=self.attributions.mean(0))

    def _headline(self) -> str:
        return f"TCAV beside Visual-TCAV over {len(self.attributions)} image(s)"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["layer", "concept"])


@isolated
def tcav_scores(
    model: Model,
    cavs: CAVSet,
    images: ImageSource,
    target: Any = None,
    transform: Transform | None = None,
    *,
    additional_forward_args: Any = None,
    progress: bool = True,
) -> TCAVScores:
    """The TCAV score of each layer and concept for a class, beside its mean attribution."""
    scorer = Scorer(model, require_cavset(cavs))
    source, stream = (
        Images(images, scorer.reader(transform)),
        Stream(additional_forward_args, progress),
    )
    sensitivities, attributions = [], []
    for result, classes in scorer.stream(stream, source, target):
        slopes, scores = [], []
        for layer in cavs.layers:
            gradient = result.tail(layer).gradient(classes[:, 0]).flatten(2).sum(2)
            slopes.append(gradient @ directions_of(cavs.at(layer), gradient).T)
            scores.append(scorer.attribute(result, layer, classes).scores[..., 0])
        sensitivities.append(torch.stack(slopes, 1).cpu())
        attributions.append(torch.stack(scores, 1).cpu())
    return TCAVScores(torch.cat(sensitivities), torch.cat(attributions), cavs.layers, cavs.concepts)
