"""Linear imputation: each removed pixel equals the weighted mean of its neighbours in the image.

The weights, 1/6 beside and 1/12 diagonal, are the binomial kernel S = [1, 2, 1] / 4 along each
axis without its centre, which also defines them for signals and volumes. With n = S 1 the system
is n u - S u = 0 on the removed pixels. It is symmetric and positive definite, and is solved by
conjugate gradients with a multigrid preconditioner. Every colour of every mask is a channel of
one tensor, and an independent system.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from captum_vtcav.model.inputs import precise
from captum_vtcav.model.maps import ratio

TOLERANCE = 3e-4

_MAX_ITERATIONS = 300
_SPARSE = 0.02
_DAMPING = 4 / 3  # cuts every frequency that a coarser grid cannot show to a third or less
_COARSE_GAIN = 4  # the stencil scales with the square of the cell size
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**26


def impute(images: Tensor, removed: Tensor, tolerance: float = TOLERANCE) -> Tensor:
    """Fill in (M, C, *size) where `removed`, (M, *size), is true. If all of it is, with zeros.

    Iteration ends once the estimated error of every pixel is below `tolerance`, in the image's
    own units, or in standard deviations of its channel where that is stricter.
    """
    if images.ndim == 3:  # a signal is one row of pixels
        return impute(images[:, :, None], removed[:, None], tolerance)[:, :, 0]
    images = precise(images)
    result = images.masked_fill(removed[:, None], 0)
    flat = removed.flatten(1)
    solvable = (flat.any(1) & ~flat.all(1)).nonzero()[:, 0]
    budget = _CPU_ELEMENTS if images.device.type == "cpu" else _GPU_ELEMENTS
    chunks = math.ceil(len(solvable) / max(1, budget // images[0].numel()))
    for rows in solvable.chunk(chunks) if chunks else ():
        result[rows] = _solve(images[rows], removed[rows], tolerance)
    return result


def _solve(images: Tensor, removed: Tensor, tolerance: float) -> Tensor:
    known = _packed(images)
    grid = _Grid(_packed(removed[:, None].expand_as(images).to(images.dtype)))
    kept = 1 - grid.unknown
    count = _per_channel(torch.sum, kept)
    mean = _dot(known, kept) / count
    solution = torch.lerp(known, mean, grid.unknown)
    planes = images.flatten(2)
    attainable = 8 * torch.finfo(images.dtype).eps * planes.abs().amax(2)
    # Coarse grids take a lone kept pixel for a block, and so underestimate the error around it.
    caution = torch.where(count < _SPARSE * planes.shape[2], 0.1, 1).view_as(attainable)
    limit = torch.maximum(caution * tolerance * planes.std(2).clamp_max(1), attainable).view_as(
        mean
    )

    residual, verified = grid.residual(solution), True
    direction, energy = torch.zeros_like(known), torch.zeros_like(mean)
    for _ in range(_MAX_ITERATIONS):
        error = grid.estimate(residual)
        active = _per_channel(torch.amax, error.abs()) > limit
        if not active.any():
            if verified:
                return solution.reshape(images.shape)
            # The updated residual drifts from the true one where few pixels hold a large hole.
            residual, verified, energy = grid.residual(solution), True, torch.zeros_like(mean)
            continue
        previous, energy, verified = energy, _dot(residual, error), False
        direction = error.addcmul_(direction, ratio(energy, previous))
        response = grid.apply(direction)
        # A channel that is done stays put, so that no mask depends on its company.
        step = ratio(energy, _dot(direction, response)) * active
        solution.addcmul_(direction, step)
        residual.addcmul_(response, -step)
    raise RuntimeError(f"The imputation did not reach its tolerance of {tolerance}.")


def _per_channel(reduce: Callable[..., Tensor], vector: Tensor) -> Tensor:
    """One axis at a time, which is many times faster where channels are last in memory."""
    cells = vector.movedim(1, -1)
    for axis in range(1, cells.ndim - 1):
        cells = reduce(cells, axis, keepdim=True)
    return cells.movedim(-1, 1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return _per_channel(torch.sum, first * second)


def _window(spatial: Iterable[slice]) -> tuple[slice, ...]:
    return slice(None), slice(None), *spatial


def _packed(images: Tensor) -> Tensor:
    """(1, M * C, *size). A CPU vectorises over channels if they are last in memory."""
    channels = images.reshape(1, -1, *images.shape[2:])
    if channels.device.type != "cpu":
        return channels.contiguous()
    return channels.movedim(1, -1).contiguous().movedim(-1, 1)


class _Grid:
    """The system on one level of the multigrid. Its vectors are zero on the kept pixels."""

    def __init__(self, unknown: Tensor) -> None:
        self.unknown = unknown
        self._rank = rank = unknown.ndim - 2
        binomial = kernel = unknown.new_tensor([0.25, 0.5, 0.25])
        for _ in range(rank - 1):
            kernel = kernel[..., None] * binomial
        self._kernel = kernel.expand(unknown.shape[1], 1, *kernel.shape).contiguous()
        self._weight = self._blur(torch.ones_like(unknown))
        self._gain = _DAMPING * unknown / self._weight
        self._window = tuple(min(2, size) for size in unknown.shape[2:])
        self._coarser = None
        if max(unknown.shape[2:]) > 1:
            coarse = (self._shrink(1 - unknown) == 0).to(unknown.dtype)  # if all its pixels are
            self._coarser = _Grid(coarse) if coarse.any() else None

    def apply(self, vector: Tensor) -> Tensor:
        return self._blur(vector).addcmul_(self._weight, vector, value=-1).mul_(self.unknown).neg_()

    def residual(self, solution: Tensor) -> Tensor:
        """S u - n u, summed from differences between neighbours, which round far less."""
        total = torch.zeros_like(solution)
        parts = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}
        for offset in product(parts, repeat=self._rank):
            if offset > (0,) * self._rank:
                here, there = (_window(parts[sign * step] for step in offset) for sign in (1, -1))
                difference = solution[there] - solution[here]
                weight = 0.5 ** (self._rank + sum(map(abs, offset)))
                total[here].add_(difference, alpha=weight)
                total[there].sub_(difference, alpha=weight)
        return total.mul_(self.unknown)

    def estimate(self, residual: Tensor) -> Tensor:
        """One V-cycle: smooth, correct on the coarser grid, smooth again."""
        error = residual * self._gain
        if self._coarser is not None:
            left = self._shrink(self._blur(error).add_(residual, alpha=1 - _DAMPING))
            correction = self._coarser.estimate(left.mul_(self._coarser.unknown))
            grown = functional.interpolate(correction, scale_factor=self._window)
            error.add_(grown[_window(map(slice, error.shape[2:]))], alpha=_COARSE_GAIN)
        return self._blur(error).add_(residual).mul_(self._gain).add_(error, alpha=1 - _DAMPING)

    def _blur(self, vector: Tensor) -> Tensor:
        convolve = functional.conv2d if self._rank == 2 else functional.conv3d
        return convolve(vector, self._kernel, padding=1, groups=vector.shape[1])

    def _shrink(self, vector: Tensor) -> Tensor:
        pool = functional.avg_pool2d if self._rank == 2 else functional.avg_pool3d
        return pool(vector, self._window, ceil_mode=True, divisor_override=math.prod(self._window))
