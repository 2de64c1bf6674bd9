"""Recognise a model's weights, whatever their device, dtype or parameter names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from captum_vtcav.model.inputs import precise

_PROJECTIONS = 3
_SUMMATION_ERROR = 2e-5


def fingerprint(weights: Sequence[Tensor]) -> Tensor:
    """One row per tensor: a few fixed projections, then how far rounding can have moved them."""
    if not weights:
        return torch.zeros(0, _PROJECTIONS + 1)
    rounding = _rounding(max(weights, key=Tensor.numel))
    rows = []
    for weight in weights:
        matrix = precise(weight).reshape(max(weight.shape[:1], default=1), -1)
        across = _pattern(matrix.shape[1], matrix.device, matrix.dtype)[0]
        row_sums = matrix @ across
        down = _pattern(len(row_sums), matrix.device, matrix.dtype)
        # The norm of the row sums estimates the tensor's, without reading it a second time.
        norm = row_sums.norm() if len(matrix) >= 8 else matrix.norm()
        rows.append(torch.cat([down @ row_sums, (rounding * norm)[None]]).float().cpu())
    return torch.stack(rows)


def same_weights(stored: Tensor, current: Tensor) -> bool:
    if stored.shape != current.shape:
        return False
    difference = (stored[:, :-1] - current[:, :-1]).abs()
    return bool((difference <= stored[:, -1:] + current[:, -1:] + 1e-12).all())


def _rounding(weight: Tensor) -> float:
    """Judged from the values, since a model that went through half precision stays rounded."""
    sample = weight[:: max(1, len(weight) // 4)].flatten()[:4096] if weight.ndim else weight
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(sample.to(dtype).to(sample.dtype), sample):
            return 3 * torch.finfo(dtype).eps
    return _SUMMATION_ERROR


@lru_cache(maxsize=128)
def _pattern(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Chirps: as good as random here, and the same in every version of torch."""
    index = torch.arange(1, length + 1, dtype=torch.int64)
    rates = torch.tensor([[40503], [27145], [48013]])
    phase = (index * index % 65537) * rates % 65537
    return (2**0.5 * torch.cos(2 * torch.pi * phase.double() / 65537)).to(device, dtype)
