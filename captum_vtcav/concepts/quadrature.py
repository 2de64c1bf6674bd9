"""Where to sample the straight path from baseline (0) to features (1), and with what weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FIRST_PANELS = 3
MAX_SPLITS = 12

_NEAR_ZERO, _ZOOM = 0.1, 8
_EFFORT = 7
_POINTS = 4, 16  # per panel
_CHEAP_MACS = 5e8


@dataclass(frozen=True)
class Panels:
    """Stretches of many images' paths, each sampled at the midpoints of a few cells.

    Cells are even in the root of the position: a network is nearly homogeneous once features
    outweigh its biases, so most of the change in gradient happens close to the baseline.
    """

    images: Tensor
    roots: Tensor
    """(panels, 2): the square roots of each panel's two ends."""

    @classmethod
    def covering(cls, images: Tensor) -> Panels:
        edges = torch.linspace(0, 1, FIRST_PANELS + 1, dtype=torch.float64).unfold(0, 2, 1)
        return cls(images.repeat_interleave(FIRST_PANELS), edges.repeat(len(images), 1))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: slice | Tensor) -> Panels:
        return Panels(self.images[index], self.roots[index])

    def split(self) -> Panels:
        """In halves. Only a normalisation's jump lies very near 0, and is closed in on faster."""
        low, high = self.roots.T
        middle = torch.where(self._logarithmic, (low * high).sqrt(), (low + high) / 2)
        middle = torch.where((low == 0) & (high < _NEAR_ZERO), high / _ZOOM, middle)
        roots = torch.stack([low, middle, middle, high], 1).view(-1, 2)
        return Panels(self.images.repeat_interleave(2), roots)

    def cells(self, count: int) -> tuple[Tensor, Tensor]:
        """The midpoints and weights, each (panels, count)."""
        steps = torch.linspace(0, 1, count + 1, dtype=torch.float64)
        low, high = self.roots[:, :1], self.roots[:, 1:]
        edges = torch.lerp(low, high, steps).square()
        logs = 2 * torch.lerp(low.log(), high.log(), steps)
        centres, wide = ((logs[:, 1:] + logs[:, :-1]) / 2).exp(), self._logarithmic[:, None]
        midpoints = torch.where(wide, centres, (edges[:, 1:] + edges[:, :-1]) / 2)
        return midpoints, torch.where(wide, centres * logs.diff(), edges.diff())

    @property
    def _logarithmic(self) -> Tensor:
        """Past that jump the gradient falls as 1 / position, for which such cells are exact."""
        low, high = self.roots.T
        return torch.logical_and(low > 0, high > 2.5 * low)


def points_per_panel(tail_macs: int, model_macs: int) -> int:
    """A short tail gets more points: they are cheap there, and its layer's scores are larger."""
    share = max(tail_macs, 1) / max(model_macs, tail_macs, 1)
    points = max(_EFFORT / math.sqrt(share), _CHEAP_MACS / max(tail_macs, 1)) / FIRST_PANELS
    return min(max(round(points), _POINTS[0]), _POINTS[1])


def trapezoid(n_steps: int) -> tuple[Tensor, Tensor]:
    weights = torch.full((n_steps + 1,), 1 / n_steps, dtype=torch.float64)
    weights[[0, -1]] /= 2
    return torch.linspace(0, 1, n_steps + 1, dtype=torch.float64), weights


class CellRelu:
    """A ReLU whose slope is the share of each cell in which it is on, not 0 or 1 at the midpoint.

    A gradient that jumps at every ReLU makes plain sampling noisy. The change of the ReLU's input
    over a cell is estimated from the neighbouring cells, which are the neighbouring rows.
    """

    def __init__(self, midpoints: Tensor, widths: Tensor) -> None:
        index = torch.arange(midpoints.shape[1])
        after, before = (index + 1).clamp_max(index[-1]), (index - 1).clamp_min(0)
        rows = torch.eye(len(index), dtype=widths.dtype)
        rates = widths / (midpoints[:, after] - midpoints[:, before])
        self._change = rates[..., None] * (rows[after] - rows[before])

    def __call__(self, tensor: Tensor) -> Tensor:
        self._change = self._change.to(tensor)
        result: Tensor = _CellRelu.apply(tensor, self._change)
        return result


class _CellRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Tensor) -> Tensor:
        # Within a row the order of elements does not matter, so keep the one in memory.
        in_memory = tensor.movedim(1, -1) if tensor.ndim == 4 else tensor
        cells = in_memory.reshape(*change.shape[:2], -1)
        width = (change @ cells).abs_().clamp_min_(torch.finfo(tensor.dtype).tiny)
        share = torch.addcdiv(width.new_full((), 0.5), cells, width, out=width)
        slope = share.clamp_(0, 1).view(in_memory.shape)
        ctx.save_for_backward(slope.movedim(-1, 1) if tensor.ndim == 4 else slope)
        return tensor.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
