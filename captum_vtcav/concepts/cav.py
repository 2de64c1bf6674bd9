"""One concept at one layer, and what is kept about the layer itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from captum_vtcav.model.layout import Layout

Normalisation = Literal["chmean", "max", "mean", "minmax"]

SIGNIFICANCE = 0.05
WEAK_AUC = 0.8


@dataclass(frozen=True, eq=False)
class CAV:
    """A pooled concept activation vector with the calibration of Eq. 2."""

    direction: Tensor
    """(C,): the mean pooled features of the examples less those of the negatives."""
    lower: float
    upper: float
    auc: float | None
    """How well held-out examples separate from held-out negatives; None if there are too few."""
    p_value: float | None
    """The chance of so long a direction with shuffled labels; None if there are too few."""
    normalisation: Normalisation
    negative_level: float
    """The negatives' mean projection coefficient on the direction: beta of Eq. 8."""
    n_examples: int
    n_negatives: int

    @property
    def separates(self) -> bool:
        """If not, the concept's map at this layer is zero."""
        return self.upper > self.lower or self.normalisation == "minmax"

    @property
    def weakness(self) -> str:
        """Why to doubt this CAV, or an empty string."""
        if not self.separates:
            return "not separated"
        if self.auc is None or self.p_value is None:
            return "too few images to test"
        if self.p_value > SIGNIFICANCE:
            return "not significant"
        return "weak" if self.auc < WEAK_AUC else ""


@dataclass(frozen=True, eq=False)
class LayerRecord:
    fingerprint: Tensor
    """Of the model's weights up to the layer."""
    layout: Layout
    mean: Tensor
    """(C, *grid) over the negatives, for the baselines of Appendix I."""
    deviation: Tensor
    """(C,): the negatives' standard deviation over images and positions."""
    non_negative: bool
