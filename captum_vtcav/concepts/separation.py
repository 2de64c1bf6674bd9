"""How well pooled features tell a concept's examples from its negatives."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

MIN_IMAGES = 5
_FOLDS = 5
_SHUFFLES = 999


def separation(examples: Tensor, negatives: Tensor) -> tuple[float | None, float | None]:
    """The held-out AUC and the permutation p-value, from rows in an arbitrary order."""
    if min(len(examples), len(negatives)) < MIN_IMAGES:
        return None, None
    pooled = torch.cat([examples, negatives]).float()
    pooled = pooled - pooled.mean(0)
    gram = (pooled @ pooled.T).double()
    return _held_out_auc(gram, len(examples)), _p_value(gram, len(examples))


def held_out_separation(examples: Tensor, negatives: Tensor) -> tuple[float | None, float | None]:
    """The same two figures from one score per image, where no image helped to make the scorer."""
    if min(len(examples), len(negatives)) < MIN_IMAGES:
        return None, None
    scores = torch.cat([examples, negatives]).double()
    ranks = (scores[:, None] - scores).sign().sum(1)
    sums = _groups(len(scores), len(examples)) @ ranks
    auc = float(sums[0]) / (2 * len(examples) * len(negatives)) + 0.5
    return auc, float((sums >= sums[0]).double().mean())


def _held_out_auc(gram: Tensor, n_examples: int) -> float:
    """Each fold is projected on the difference of means of the other folds."""
    is_example = torch.arange(len(gram)) < n_examples
    fold = torch.arange(len(gram)) % _FOLDS
    wins = []
    for held_out in (fold == index for index in range(_FOLDS)):
        positive, negative = is_example & ~held_out, ~is_example & ~held_out
        scores = gram[:, positive].mean(1) - gram[:, negative].mean(1)
        margins = scores[is_example & held_out, None] - scores[~is_example & held_out]
        wins.append((margins.sign().flatten() + 1) / 2)
    return float(torch.cat(wins).mean())


def _p_value(gram: Tensor, n_examples: int) -> float:
    """For centred features, the sum over a group is proportional to the difference of means."""
    groups = _groups(len(gram), n_examples)
    lengths = ((groups @ gram) * groups).sum(1)
    return float((lengths >= lengths[0] - 1e-9 * lengths[0].abs()).double().mean())


@lru_cache(maxsize=1)
def _groups(total: int, n_examples: int) -> Tensor:
    """Membership rows: the true labels, then the shuffles."""
    keys = torch.rand(1 + _SHUFFLES, total, generator=torch.Generator().manual_seed(0))
    keys[0] = torch.arange(total)
    members = keys.topk(n_examples, largest=False, sorted=False).indices
    return torch.zeros(keys.shape, dtype=torch.float64).scatter_(1, members, 1.0)
