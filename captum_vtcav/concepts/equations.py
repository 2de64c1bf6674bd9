"""Visual-TCAV's equations on features (N, C, *grid), with K concepts and T classes.

1  M = ReLU(sum_i p_i F_i)
2  M^ = (clip(M, lower, upper) - lower) / (upper - lower)
4  dz^ = ReLU(dz) / max ReLU(dz), with dz = z(F) - z(F0)
5  IG^ = dz^_k ReLU(IG) / sum ReLU(IG);  p^ = ReLU(p) / max p
6  a = sum over positions of M^ sum_i p^_i IG^_i
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from captum_vtcav.concepts.cav import CAV, Normalisation
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.maps import ratio, unit_range


def directions_of(cavs: Sequence[CAV], like: Tensor) -> Tensor:
    return torch.stack([cav.direction for cav in cavs]).to(like)


def raw_maps(features: Tensor, directions: Tensor) -> Tensor:
    """Eq. 1: (N, K, positions)."""
    features = precise(features)
    return (directions.to(features) @ features.flatten(2)).relu_()


def map_level(raw: Tensor, normalisation: Normalisation, region: Tensor | None = None) -> Tensor:
    """The statistic of each raw map whose medians are Eq. 2's bounds: (N, K).

    A `region`, (N, 1, *grid), weighs the positions.
    """
    weights = torch.ones_like(raw[:, :1]) if region is None else region.flatten(2)
    if normalisation == "max":
        return (raw * (weights > 0)).amax(2)
    if normalisation == "mean":
        return (raw * weights).sum(2) / weights.sum(2)
    return ratio((raw.square() * weights).sum(2), (raw * weights).sum(2))


def concept_maps(features: Tensor, cavs: Sequence[CAV]) -> Tensor:
    """Eq. 2: (N, K, *grid) in [0, 1]."""
    raw = raw_maps(features, directions_of(cavs, precise(features[:1, :1])))
    if not raw.isfinite().all():
        raise ValueError(f"The layer's output contains NaN or infinity ({features.dtype}).")
    lower, upper = raw.new_tensor([[cav.lower, cav.upper] for cav in cavs]).T[..., None]
    maps = ratio(raw - lower, upper - lower).clamp_(0, 1)
    per_image = [index for index, cav in enumerate(cavs) if cav.normalisation == "minmax"]
    if per_image:
        maps[:, per_image] = unit_range(raw[:, per_image], 2)
    return torch.unflatten(maps, 2, features.shape[2:])


def negative_level(direction: Tensor, negative_mean: Tensor) -> float:
    """Beta of Eq. 8, from the negatives' mean pooled features."""
    return float(ratio(negative_mean.to(direction) @ direction, direction @ direction))


def class_shares(change: Tensor, classes: Tensor) -> Tensor:
    """Eq. 4 for the chosen `classes`, (N, T), from the `change` of all logits."""
    gains = change.relu()
    return ratio(gains.gather(1, classes), gains.amax(1, keepdim=True))


def normalised_gradients(integrated: Tensor, shares: Tensor | None) -> Tensor:
    """Eq. 5a on (N, T, C, *grid). A one-logit model has no `shares`: it has no rival classes."""
    flat = integrated.flatten(2)
    positive = flat.relu()
    total = positive.sum(2)
    if shares is None:
        scale = ratio(torch.ones_like(total), torch.maximum(total, (-flat).relu_().sum(2)))
    else:
        scale = ratio(shares, total)
    return positive.mul_(scale[..., None]).view_as(integrated)


def channel_weights(features: Tensor, maps: Tensor, cavs: Sequence[CAV]) -> Tensor:
    """Eq. 5b: (N, K, C). A channel that is negative under the concept counts by its negation."""
    under_concept = maps.flatten(2) @ precise(features).flatten(2).mT
    directions = directions_of(cavs, under_concept)
    aligned = torch.where(under_concept < 0, -directions, directions).relu_()
    return ratio(aligned, aligned.amax(2, keepdim=True))


def concept_attributions(maps: Tensor, weights: Tensor, gradients: Tensor) -> Tensor:
    """The summand of Eq. 6: (N, K, T, *grid)."""
    weighted = (weights[:, None] @ gradients.flatten(3)).transpose(1, 2)
    return torch.unflatten(weighted, 3, maps.shape[2:]) * maps[:, :, None]
