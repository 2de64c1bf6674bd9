"""C-Deletion and C-Insertion (Appendix K of the Visual-TCAV paper).

7   alpha = F . p / |p|^2 at each position
8   D = ReLU(alpha - beta) p, where beta is the negatives' mean alpha
9   deletion F - t D, insertion F - (1 - t) D, for t = 0, 0.1, ..., 1
10  the areas under the deletion curve, and under the insertion curve's gain
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.equations import directions_of
from captum_vtcav.concepts.scoring import Scorer, require_cavset
from captum_vtcav.images.sources import Images, ImageSource, Transform
from captum_vtcav.model.batching import in_chunks
from captum_vtcav.model.inputs import isolated, precise
from captum_vtcav.model.maps import ratio
from captum_vtcav.model.network import Pass
from captum_vtcav.model.twin import Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import deletion_figure
from captum_vtcav.results import Displayed, long_frame
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd

LEVELS = torch.linspace(0, 1, 11)
_MIN_CONCEPTS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Deletion(Displayed):
    logits: Tensor
    """(N, K, 11): the class's logit as each concept is deleted."""
    attributions: Tensor
    """(N, K)"""
    layer: str
    concepts: list[str]

    @property
    def deletion(self) -> Tensor:
        """(K, 11): the mean curve."""
        return self.logits.mean(0)

    @property
    def insertion(self) -> Tensor:
        return self.deletion.flip(1)

    @property
    def deletion_area(self) -> Tensor:
        """(K,): lower for a concept that matters more."""
        return torch.trapezoid(self.deletion, LEVELS)

    @property
    def insertion_area(self) -> Tensor:
        """(K,): higher for a concept that matters more."""
        return torch.trapezoid(self.insertion - self.insertion[:, :1], LEVELS)

    @property
    def rank_agreement(self) -> float:
        """Spearman's rho between the concepts' attributions and the harm of deleting them."""
        from scipy.stats import spearmanr

        columns = self.attributions.mean(0), -self.deletion_area
        if len(self.concepts) < _MIN_CONCEPTS or any(len(c.unique()) < 2 for c in columns):
            raise ValueError(
                f"A rank agreement needs {_MIN_CONCEPTS} concepts whose scores differ."
            )
        return float(spearmanr(*columns).statistic)

    def plot(self) -> Plot:
        return deletion_figure(LEVELS.numpy(), self.deletion.numpy(), self.concepts, self.layer)

    def to_frame(self) -> pd.DataFrame:
        return long_frame(
            {"concept": self.concepts},
            attribution=self.attributions.mean(0),
            deletion_area=self.deletion_area,
            insertion_area=self.insertion_area,
        )

    def _headline(self) -> str:
        try:
            agreement = f"Rank agreement with the attributions: {self.rank_agreement:.2f}."
        except ValueError as reason:
            agreement = str(reason)
        return f"C-Deletion at {self.layer} over {len(self.logits)} image(s). {agreement}"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index("concept")


@isolated
def concept_deletion(
    model: Model,
    cavs: CAVSet,
    images: ImageSource,
    target: Any = None,
    transform: Transform | None = None,
    *,
    layer: str | None = None,
    additional_forward_args: Any = None,
    progress: bool = True,
) -> Deletion:
    """Remove each concept from a layer, by default the set's last, and watch the class's logit.

    Example:
        >>> concept_deletion(model, cavs, "data/zebra", 340, transform).rank_agreement
    """
    layer = layer or require_cavset(cavs).layers[-1]
    scorer = Scorer(model, cavs.select([layer]))
    source, stream = (
        Images(images, scorer.reader(transform)),
        Stream(additional_forward_args, progress),
    )
    logits, scores = [], []
    for result, classes in scorer.stream(stream, source, target):
        logits.append(_deletion_logits(result, layer, scorer.cavs, int(classes[0])).cpu())
        scores.append(scorer.attribute(result, layer, classes).scores[..., 0].cpu())
    return Deletion(torch.cat(logits).float(), torch.cat(scores), layer, cavs.concepts)


def _deletion_logits(result: Pass, layer: str, cavs: CAVSet, target: int) -> Tensor:
    tail = result.tail(layer)
    features = precise(tail.features).flatten(2)
    directions = directions_of(cavs.at(layer), features)
    beta = features.new_tensor([cav.negative_level for cav in cavs.at(layer)])
    alpha = ratio(directions @ features, directions.square().sum(1, keepdim=True))
    excess, levels = (alpha - beta[:, None]).relu(), LEVELS.to(features)
    shape = len(features), len(directions), len(levels)
    cases = torch.cartesian_prod(*map(torch.arange, shape))

    def work(rows: slice) -> Tensor:
        image, concept, step = cases[rows].T
        removed = levels[step, None] * excess[image, concept]
        changed = features[image] - directions[concept, :, None] * removed[:, None]
        changed = changed.relu() if cavs.records[layer].non_negative else changed
        return tail(changed.unflatten(2, tail.features.shape[2:]), image)[:, target]

    return torch.cat([part for _, part in in_chunks(len(cases), tail.rows_at_once, work)]).view(
        shape
    )
