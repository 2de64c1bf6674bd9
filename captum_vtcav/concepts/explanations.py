"""The results of `VisualTCAV`, for N images, L layers, K concepts and T classes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.images.sources import Transform
from captum_vtcav.plots import pictures
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.concepts import global_figure, local_figure
from captum_vtcav.results import Displayed, long_frame, mean_and_interval

if TYPE_CHECKING:
    import pandas as pd

REASONS = (
    "the layer does not separate the concept from its negatives",
    "the concept is absent",
    "the concept is present, but does not raise this class",
)


@dataclass(frozen=True, eq=False, repr=False)
class LocalExplanation(Displayed):
    scores: Tensor
    """(N, L, K, T)"""
    maps: dict[str, Tensor]
    """By layer, (N, K, *grid) in [0, 1]."""
    attributions: dict[str, Tensor]
    """By layer, (N, K, T, *grid): the summands of the scores."""
    targets: Tensor
    """(N, T) class indices."""
    probabilities: Tensor
    """(N, T)"""
    class_names: list[list[str]]
    """(N, T)"""
    layers: list[str]
    concepts: list[str]
    separated: Tensor
    """(L, K): whether the layer tells the concept from its negatives."""
    images: Tensor
    transform: Transform | None = None

    @property
    def presence(self) -> Tensor:
        """(N, L, K): the peak of each concept map."""
        return torch.stack([maps.flatten(2).amax(2) for maps in self.maps.values()], 1)

    @property
    def notes(self) -> np.ndarray:
        """(N, L, K, T): why a score is zero, or an empty string."""
        conditions = ~self.separated[..., None], self.presence[..., None] == 0, self.scores == 0
        return np.select([condition.numpy() for condition in conditions], REASONS, "")

    def plot(self, index: int = 0, opacity: float = pictures.OPACITY) -> Plot:
        """Each concept's map across the layers, with its attribution to each class beneath."""
        image = self.images[index]
        base = pictures.picture(image, self.transform)
        overlays = [
            [pictures.overlay(base, m, image.shape[1:], opacity) for m in maps[index]]
            for maps in self.maps.values()
        ]
        chances = zip(self.class_names[index], self.probabilities[index].tolist(), strict=True)
        classes = [f"{name.split(',')[0][:19]} ({chance:.0%})" for name, chance in chances]
        scores = self.scores[index].numpy()
        return local_figure(base, overlays, scores, self.layers, self.concepts, classes)

    def to_frame(self) -> pd.DataFrame:
        count, _, _, ranks = self.scores.shape
        per_class = np.s_[:, None, None]
        return long_frame(
            {"image": range(count), "layer": self.layers, "concept": self.concepts}
            | {"rank": range(ranks)},
            target=self.targets[per_class],
            class_name=np.array(self.class_names)[per_class],
            probability=self.probabilities[per_class],
            presence=self.presence[..., None],
            score=self.scores,
            note=self.notes,
        )

    def _headline(self) -> str:
        return f"Concept attributions for {len(self.scores)} image(s)"

    def _table(self) -> pd.DataFrame:
        rows = ["image", "class_name", "concept"]
        table = self.to_frame().sort_values(["image", "rank"], kind="stable")
        return table.pivot_table("score", rows, "layer", sort=False)


@dataclass(frozen=True, eq=False, repr=False)
class GlobalExplanation(Displayed):
    scores: Tensor
    """(N, L, K), for every image, also those that `kept` leaves out."""
    presence: Tensor
    """(N, L, K): the peak of each concept map."""
    kept: Tensor
    """(N, K): the images that count towards each concept's mean."""
    predictions: Tensor
    """(N,): the model's top class for each image."""
    names: list[str]
    target: int
    class_name: str
    layers: list[str]
    concepts: list[str]

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        return mean_and_interval(self.scores, (0, 1), self.kept[:, None])

    @property
    def mean(self) -> Tensor:
        """(L, K); zero for a concept with no image kept."""
        return self._statistics[0]

    @property
    def interval(self) -> Tensor:
        """(L, K, 2): the 95% confidence interval of the mean; 0 to 1 with under two images."""
        return self._statistics[1]

    @property
    def counts(self) -> Tensor:
        """(K,): the number of images behind each concept's mean."""
        return self.kept.sum(0)

    def plot(self) -> Plot:
        """The mean attribution of each concept at each layer, with its interval."""
        counts = self.counts.tolist()
        labels = [
            name if self.kept.all() else f"{name} (n = {count})"
            for name, count in zip(self.concepts, counts, strict=True)
        ]
        interval = self.interval * (self.counts > 0)[:, None]
        return global_figure(
            self.mean.numpy(), interval.numpy(), self.layers, labels, self._headline()
        )

    def to_frame(self, *, per_image: bool = False) -> pd.DataFrame:
        axes = {"layer": self.layers, "concept": self.concepts}
        if per_image:
            return long_frame(
                {"image": self.names} | axes,
                score=self.scores,
                presence=self.presence,
                kept=self.kept[:, None],
            )
        low, high = self.interval.unbind(2)
        return long_frame(axes, mean=self.mean, low=low, high=high, images=self.counts)

    def _headline(self) -> str:
        return f"{self.class_name}: {len(self.scores)} image(s), 95% intervals"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["layer", "concept"])
