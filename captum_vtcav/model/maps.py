"""Arithmetic on maps that stays finite, for any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Zero where the denominator is not positive."""
    return numerator / denominator.where(denominator > 0, torch.inf)


def unit_range(maps: Tensor, first_axis: int) -> Tensor:
    """Min-max scaling over the axes from `first_axis` on. A constant map becomes zero."""
    flat = maps.flatten(first_axis)
    low, high = flat.amin(-1, keepdim=True), flat.amax(-1, keepdim=True)
    return ratio(flat - low, high - low).view(maps.shape)


def resize(maps: Tensor, size: Sequence[int], *, align_corners: bool = False) -> Tensor:
    """Linear interpolation of (N, C, *grid) to (N, C, *size)."""
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return functional.interpolate(maps, tuple(size), mode=mode, align_corners=align_corners)
