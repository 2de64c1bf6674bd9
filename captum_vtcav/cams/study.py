"""The combination study: every ensemble of some groups, and each group's effect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_vtcav.cams.members import PAPER_GROUPS, Member, Methods, add_member, name_members
from captum_vtcav.plots.cams import force_figure, winning_k_figure
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.results import Displayed, long_frame

if TYPE_CHECKING:
    import pandas as pd

MAX_GROUPS = 12


def name_groups(
    groups: Mapping[str, Methods] | None,
) -> tuple[dict[str, list[str]], dict[str, Member]]:
    """Each group's member names, and all members by name."""
    groups = PAPER_GROUPS if groups is None else groups
    if not isinstance(groups, Mapping) or not 1 <= len(groups) <= MAX_GROUPS:
        raise ValueError(f"groups maps 1 to {MAX_GROUPS} names to lists of members.")
    members: dict[str, Member] = {}
    names = {
        str(group): [add_member(members, member) for member in name_members(methods).values()]
        for group, methods in groups.items()
    }
    return names, members


@dataclass(frozen=True, eq=False, repr=False)
class Study(Displayed):
    """Results for N images and C combinations. Add two studies to pool their images."""

    groups: dict[str, list[str]]
    members: dict[str, Member]
    top_k: tuple[float, ...]
    settings: str
    """What else two studies must share to be pooled or resumed."""
    subjects: list[tuple[int, int]]
    """A digest of each image, with its class."""
    finished: Tensor
    """(N, C): false where an interruption came first. The other tensors are zero there."""
    scores: Tensor
    """(N, C): ROAD with `ties="together"` at the best k, as the paper ranks them."""
    scores_random_ties: Tensor
    """(N, C): ROAD of the same maps with `ties="random"`."""
    k: Tensor
    """(N, C)"""
    control: Tensor
    """(N, 2): both scores of a random map that is tuned in the same way."""

    @property
    def combinations(self) -> list[tuple[str, ...]]:
        sizes = range(1, len(self.groups) + 1)
        return [chosen for size in sizes for chosen in combinations(self.groups, size)]

    @property
    def complete(self) -> bool:
        return bool(self.finished.all())

    @property
    def best(self) -> tuple[str, ...]:
        """The finished combination with the highest mean score."""
        if not self.finished.any():
            raise ValueError(
                "No combination was finished. Continue with search(..., resume=study)."
            )
        means = self._mean(self.scores).nan_to_num(-torch.inf)
        return self.combinations[int(means.argmax())]

    @property
    def best_methods(self) -> dict[str, Member]:
        """The best ensemble, for `MetaCAMEnsemble(model, layer, methods=...)`."""
        return {name: self.members[name] for name in self.member_names(self.best)}

    @property
    def cre(self) -> dict[str, float]:
        """Cumulative Residual Effect: over the combinations with a group, score less median."""
        if not self.complete:
            raise ValueError(
                "The CRE needs every combination: continue with search(..., resume=study)."
            )
        residuals = (self.scores - self.scores.quantile(0.5, 1, keepdim=True)).sum(0)
        return {
            group: float(residuals[[group in chosen for chosen in self.combinations]].sum())
            for group in self.groups
        }

    def member_names(self, combination: tuple[str, ...]) -> list[str]:
        return list({name: None for group in combination for name in self.groups[group]})

    def require_alike(self, other: Study) -> None:
        if (self.groups, self.top_k, self.settings) != (other.groups, other.top_k, other.settings):
            raise ValueError("The two studies differ in their groups, top_k or other settings.")

    def __add__(self, other: Study) -> Study:
        self.require_alike(other)
        names = "finished", "scores", "scores_random_ties", "k", "control"
        pooled = {name: torch.cat([getattr(self, name), getattr(other, name)]) for name in names}
        return replace(self, subjects=self.subjects + other.subjects, **pooled)  # type: ignore[arg-type]

    def __radd__(self, other: int) -> Study:
        return self if other == 0 else NotImplemented  # lets sum() start

    def plot(self) -> Plot:
        """The CRE as a force plot (Fig. 4 of the MetaCAM paper)."""
        labels = [f"{group}: {', '.join(names)}" for group, names in self.groups.items()]
        return force_figure(list(self.groups), labels, list(self.cre.values()))

    def plot_winning_k(self) -> Plot:
        """How often each k gave the best score (Fig. 3)."""
        chosen = self.k[self.finished]
        return winning_k_figure(self.top_k, [int((chosen == k).sum()) for k in self.top_k])

    def to_frame(self) -> pd.DataFrame:
        """The ranking of the finished combinations, by their mean over the images."""
        table = long_frame(
            {"combination": ["+".join(chosen) for chosen in self.combinations]},
            road_together=self._mean(self.scores),
            road_random_ties=self._mean(self.scores_random_ties),
            k=self._mean(self.k),
            images=self.finished.sum(0),
        )
        ranked = table.dropna().sort_values("road_together", ascending=False, kind="stable")
        return ranked.reset_index(drop=True)

    def _mean(self, values: Tensor) -> Tensor:
        return values.sum(0) / self.finished.sum(0)

    def _headline(self) -> str:
        together, random = self.control.sum(0) / self.finished[:, 0].sum().clamp_min(1)
        return (
            f"{int(self.finished.sum())} of {self.finished.numel()} ensembles scored. The random "
            f"control has {together:.3f} with ties together and {random:.3f} with random ties."
        )

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index("combination").head(10)
