"""What `ROADMetric` reports beyond a bare score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.road import interval_figure, removal_figure
from captum_vtcav.results import Displayed, long_frame, mean_and_interval

if TYPE_CHECKING:
    import pandas as pd

Order = Literal["combined", "most", "least"]

CONTROL = "random control"


@dataclass(frozen=True, eq=False, repr=False)
class ROADCurves(Displayed):
    """The target's probability as pixels go. For all three scores, higher is better."""

    percentiles: Sequence[float]
    untouched: Tensor
    """(N,)"""
    most: Tensor
    """(N, percentiles), with the most relevant pixels removed."""
    least: Tensor
    """(N, percentiles), with the least relevant pixels removed."""
    imputed: Tensor | None = None
    """(N, 2, percentiles, C, *size): what the model saw, most relevant first and then least."""

    def score(self, order: Order = "combined") -> Tensor:
        """(N,): the drop for "most", the rise for "least", and their mean for "combined"."""
        drop, rise = self.untouched - self.most.mean(1), self.least.mean(1) - self.untouched
        return {"most": drop, "least": rise, "combined": (drop + rise) / 2}[order]

    def plot(self, index: int = 0) -> Plot:
        start = self.untouched[index, None]
        most, least = (torch.cat([start, c[index]]).numpy() for c in (self.most, self.least))
        return removal_figure([0, *self.percentiles], most, least, float(self.score()[index]))

    def to_frame(self) -> pd.DataFrame:
        return long_frame(
            {"image": range(len(self.most)), "removed": self.percentiles},
            untouched=self.untouched[:, None],
            most_relevant_first=self.most,
            least_relevant_first=self.least,
        )

    def _headline(self) -> str:
        return f"ROAD {self.score().mean():.3f} over {len(self.most)} image(s)"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["image", "removed"])


@dataclass(frozen=True, eq=False, repr=False)
class ROADComparison(Displayed):
    scores: Tensor
    """(N, methods). The last method is the random control."""
    methods: list[str]
    names: list[str]
    ties: str

    @property
    def mean(self) -> Tensor:
        return self.scores.mean(0)

    @property
    def interval(self) -> Tensor:
        """(methods, 2): the 95% confidence interval of the mean."""
        return mean_and_interval(self.scores, (-1, 1))[1]

    def plot(self) -> Plot:
        label = f"mean ROAD over {len(self.scores)} image(s), ties={self.ties}"
        return interval_figure(self.methods, self.mean.numpy(), self.interval.numpy(), label)

    def to_frame(self, *, per_image: bool = False) -> pd.DataFrame:
        if per_image:
            return long_frame({"image": self.names, "method": self.methods}, road=self.scores)
        gain, gain_interval = mean_and_interval(self.scores - self.scores[:, -1:], (-2, 2))
        return long_frame(
            {"method": self.methods},
            mean=self.mean,
            low=self.interval[:, 0],
            high=self.interval[:, 1],
            over_control=gain,
            beats_control=gain_interval[:, 0] > 0,
        )

    def _headline(self) -> str:
        return f"ROAD over {len(self.scores)} image(s), ties={self.ties}, 95% intervals"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index("method").sort_values("mean", ascending=False)
