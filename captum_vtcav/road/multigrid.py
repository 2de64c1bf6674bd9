"""The imputation's linear system, and an approximate inverse of it on ever coarser grids.

A vector has shape (1, channels, *size), and each channel is a system of its own. With S the
binomial kernel and n = S 1, the operator is (n + pull) u - S u. On the pixels there is no pull,
and errors are zero where a pixel is kept. On a coarse grid every cell is unknown, and the kept
pixels in or beside it pull it toward zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

_COARSE_GAIN = 4  # the stencil scales with the square of the cell size
_RESISTANCE = 0.3  # of the way from a cell's edge to what pulls inside it, found by trial
_DIRECT_CELLS = 64


class _Level:
    def __init__(self, like: Tensor, pull: Tensor | None) -> None:
        channels, size = like.shape[1], like.shape[2:]
        self._kernel, weight = _stencil(size, like.dtype, like.device)
        self._kernel = self._kernel.expand(channels, 1, *self._kernel.shape).contiguous()
        self._window = tuple(min(2, length) for length in size)
        self.diagonal = weight if pull is None else pull + weight

    def blur(self, vector: Tensor) -> Tensor:
        convolve = functional.conv2d if vector.ndim == 4 else functional.conv3d
        return convolve(vector, self._kernel, padding=1, groups=vector.shape[1])

    def shrink(self, vector: Tensor) -> Tensor:
        pool = functional.avg_pool2d if vector.ndim == 4 else functional.avg_pool3d
        return pool(vector, self._window, ceil_mode=True, divisor_override=math.prod(self._window))

    def grow(self, coarse: Tensor, like: Tensor) -> Tensor:
        grown = functional.interpolate(coarse, scale_factor=self._window)
        return grown[_part(map(slice, like.shape[2:]))]


class Pixels(_Level):
    def __init__(self, unknown: Tensor) -> None:
        super().__init__(unknown, None)
        self.unknown = unknown
        self._gain = unknown / self.diagonal
        self._work = torch.empty_like(unknown)  # fresh memory costs more than the arithmetic
        self._coarser = _Cells(self.shrink(self.blur(1 - unknown).mul_(unknown)))

    def response(self, vector: Tensor) -> Tensor:
        """The operator, negated. Like any residual, it means nothing where pixels are kept."""
        return self.blur(vector).addcmul_(self.diagonal, vector, value=-1)

    def residual(self, solution: Tensor) -> Tensor:
        """`response`, summed from differences between neighbours, which round far less."""
        total, rank = torch.zeros_like(solution), solution.ndim - 2
        parts = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}
        for offset in product(parts, repeat=rank):
            if offset > (0,) * rank:
                here, there = (_part(parts[sign * step] for step in offset) for sign in (1, -1))
                difference = torch.sub(solution[there], solution[here], out=self._work[here])
                weight = 0.5 ** (rank + sum(map(abs, offset)))
                total[here].add_(difference, alpha=weight)
                total[there].sub_(difference, alpha=weight)
        return total

    def estimate(self, residual: Tensor) -> Tensor:
        """One V-cycle: smooth, correct on the coarser grid, smooth again."""
        error = torch.mul(residual, self._gain, out=self._work)
        correction = self._coarser.estimate(self.shrink(self.blur(error).mul_(self.unknown)))
        error.addcmul_(self.grow(correction, error), self.unknown, value=_COARSE_GAIN)
        return self.blur(error).add_(residual).mul_(self._gain)


class _Cells(_Level):
    def __init__(self, finer_pull: Tensor) -> None:
        pull = finer_pull / (1 / _COARSE_GAIN + _RESISTANCE * finer_pull)
        super().__init__(pull, pull)
        self._coarser = None
        if pull[0, 0].numel() > _DIRECT_CELLS:
            self._coarser = _Cells(self.shrink(pull))
        else:
            blur = reduce(torch.kron, (_band(length, pull) for length in pull.shape[2:]))
            self._inverse = torch.linalg.inv_ex(self.diagonal[0].flatten(1).diag_embed() - blur)[0]

    def estimate(self, residual: Tensor) -> Tensor:
        if self._coarser is None:
            solved = (self._inverse @ residual[0].flatten(1)[..., None]).view(residual.shape)
            return torch.empty_like(residual).copy_(solved)
        error = residual / self.diagonal
        correction = self._coarser.estimate(self.shrink(self.blur(error)))
        error.add_(self.grow(correction, error), alpha=_COARSE_GAIN)
        return self.blur(error).add_(residual).div_(self.diagonal)


@lru_cache(maxsize=32)
def _stencil(size: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """S and n."""
    kernel = weight = torch.ones((), dtype=dtype)
    for length in size:
        sums = torch.ones(length, dtype=dtype)
        sums[0] -= 0.25
        sums[-1] -= 0.25
        kernel = kernel[..., None] * kernel.new_tensor([0.25, 0.5, 0.25])
        weight = weight[..., None] * sums
    return kernel.to(device), weight.to(device)


def _band(length: int, like: Tensor) -> Tensor:
    """S along one axis, as a matrix."""
    index = torch.arange(length, dtype=like.dtype, device=like.device)
    return (2 - (index[:, None] - index).abs()).relu() / 4


def _part(spatial: Iterable[slice]) -> tuple[slice, ...]:
    return slice(None), slice(None), *spatial
