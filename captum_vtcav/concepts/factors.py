"""Recurring patterns in a layer's features, by non-negative matrix factorisation."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

_ITERATIONS = 120
_STRONGEST = 0.25


def typical_features(positions: Tensor, count: int, seed: int) -> Tensor:
    """(count, C) from feature vectors (P, C): each factor's mean where it is strongest.

    A signed layer is factorised as its positive and negative parts side by side. A factor that
    explains nothing is left out.
    """
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning

    parts = torch.cat([positions.relu(), (-positions).relu()], 1)
    parts = parts[:, parts.any(0)]
    if count > min(parts.shape):
        raise ValueError(
            f"Cannot find {count} concepts among {len(parts)} positions and {parts.shape[1]} "
            "active channels. Ask for fewer, or give more images."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # only the ranking of positions counts
        factorisation = NMF(count, init="nndsvd", max_iter=_ITERATIONS, random_state=seed)
        strengths = torch.from_numpy(factorisation.fit_transform(parts.numpy()))
    strengths = strengths[:, strengths.any(0)]
    strongest = strengths.topk(max(1, round(_STRONGEST * len(parts))), 0).values[-1]
    weights = strengths * (strengths >= strongest)
    return (weights / weights.sum(0)).T @ positions
