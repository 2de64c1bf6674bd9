"""Which pixels a map asks to remove."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.model.inputs import precise, require_finite
from captum_vtcav.model.maps import resize, unit_range

Ties = Literal["random", "together"]

_CONTROL_CELLS = 7


def removal_masks(maps: Tensor, percentiles: Sequence[float], ties: Ties, seed: int) -> Tensor:
    """(M, 2, percentiles, *size) for maps (M, *size): most relevant first, then least."""
    flat = maps.flatten(1)
    if ties == "together":
        ordered = flat.sort(1).values
        counts = [_count_at_or_beyond(share, flat.shape[1]) for share in percentiles]
        most = flat[:, None] >= ordered[:, [-count for count in counts], None]
        least = flat[:, None] <= ordered[:, [count - 1 for count in counts], None]
        return torch.unflatten(torch.stack([most, least], 1), 3, maps.shape[1:])
    shuffle = torch.randperm(flat.shape[1], generator=torch.Generator().manual_seed(seed))
    shuffle = shuffle.to(flat.device)
    shuffled = flat[:, shuffle]
    order = shuffle[torch.stack([-shuffled, shuffled], 1).argsort(dim=2, stable=True)]
    places = torch.arange(flat.shape[1], device=flat.device).expand_as(order)
    ranks = torch.empty_like(order).scatter_(2, order, places)
    limits = ranks.new_tensor([round(share * flat.shape[1] / 100) for share in percentiles])
    return torch.unflatten(ranks[:, :, None] < limits[:, None], 3, maps.shape[1:])


def keep_top(maps: Tensor, top_k: Sequence[float] | Sequence[Sequence[float]]) -> Tensor:
    """(M, K, *size): maps in [0, 1], zero outside their top k per cent and its ties.

    `top_k` holds K shares for all maps, or for each.
    """
    flat = maps.flatten(1)
    counts = np.vectorize(_count_at_or_beyond)(top_k, flat.shape[1])
    places = torch.as_tensor(flat.shape[1] - counts, device=flat.device).expand(len(flat), -1)
    thresholds = flat.sort(1).values.gather(1, places)[..., None]
    return torch.unflatten(flat[:, None] * (flat[:, None] >= thresholds), 2, maps.shape[1:])


def _count_at_or_beyond(share: float, total: int) -> int:
    """Of distinct values, by the linearly interpolated percentile."""
    return math.floor(share * (total - 1) / 100 + 1e-9) + 1


def check_shares(shares: Sequence[float], name: str, *, allow_all: bool) -> tuple[float, ...]:
    values = tuple(np.ravel(shares).tolist())
    if not values or not all(
        isinstance(v, int | float) and (0 < v < 100 or (allow_all and v == 100)) for v in values
    ):
        span = "above 0 and up to 100" if allow_all else "strictly between 0 and 100"
        raise ValueError(f"{name} must be one or more percentages {span}, not {shares!r}.")
    if max(values) < 1:
        raise ValueError(f"{name} is in per cent, but {shares!r} looks like fractions.")
    return tuple(sorted(set(values)))


def as_maps(maps: Any, images: Tensor, name: str = "The map", *, check: bool = True) -> Tensor:
    """(N, *size) from a map of any grid. Channels are summed, and signs are kept."""
    if isinstance(maps, tuple):  # Captum's attribution to several inputs
        maps = maps[0]
    if isinstance(maps, list):
        maps = torch.stack([torch.as_tensor(item) for item in maps])
    given = torch.as_tensor(maps.copy() if isinstance(maps, np.ndarray) else maps).detach()
    size = tuple(images.shape[2:])
    rows = given[None] if given.ndim == len(size) and len(images) == 1 else given
    rows = rows[:, None] if rows.ndim == len(size) + 1 else rows
    if rows.ndim != images.ndim or len(rows) != len(images) or not _covers(rows.shape[2:], size):
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, which does not fit images of shape "
            f"{tuple(images.shape)}. It needs a row per image, then optionally channels, then a "
            "grid of the image's proportions and at most its size."
        )
    if check:
        require_finite(precise(rows), lambda row: f"{name} in row {row}")
    return resize(precise(rows).sum(1, keepdim=True), size)[:, 0]


def _covers(grid: Sequence[int], size: Sequence[int]) -> bool:
    if not all(0 < cells <= pixels for cells, pixels in zip(grid, size, strict=True)):
        return False
    # Strides round, and unpadded convolutions eat into the border. Depth has strides of its own.
    plane = list(zip(grid, size, strict=True))[-2:]
    return max(pixels / (cells + 1) for cells, pixels in plane) <= 1.15 * min(
        pixels / cells for cells, pixels in plane
    )


def random_map(size: Sequence[int], seed: int) -> Tensor:
    """The control: as smooth as a CAM, and blind to the image."""
    cells = [min(_CONTROL_CELLS, length) for length in size]
    noise = torch.rand(1, 1, *cells, generator=torch.Generator().manual_seed(seed))
    return unit_range(resize(noise, size), 2)[0, 0]
