"""Linear imputation: each removed pixel equals the weighted mean of its neighbours in the image.

The weights, 1/6 beside and 1/12 diagonal, are the binomial kernel S = [1, 2, 1] / 4 along each
axis without its centre, which also defines them for signals and volumes. With n = S 1 the system
is n u - S u = 0 on the removed pixels. It is symmetric and positive definite, and is solved by
conjugate gradients with a multigrid preconditioner. Every colour of every mask is a channel of
one tensor, and an independent system.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from captum_vtcav.model.inputs import precise
from captum_vtcav.model.maps import ratio
from captum_vtcav.road.multigrid import Pixels

TOLERANCE = 3e-4

_MAX_ITERATIONS = 300
_CACHED_ELEMENTS, _CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**23, 2**26
_LANES = 16


def impute(images: Tensor, removed: Tensor, tolerance: float = TOLERANCE) -> Tensor:
    """Fill in (M, C, *size) where `removed`, (M, *size), is true. If all of it is, with zeros.

    Iteration ends once the estimated error of every pixel is below `tolerance`, in the image's
    own units, or in standard deviations of its channel where that is stricter.
    """
    if images.ndim == 3:  # a signal is one row of pixels
        return impute(images[:, :, None], removed[:, None], tolerance)[:, :, 0]
    images = precise(images)
    result = images.masked_fill(removed[:, None], 0)
    counts, order = removed.flatten(1).sum(1).sort()  # masks that are alike take equally long
    solvable = order[(counts > 0) & (counts < removed[0].numel())]
    for rows in solvable.split(_masks_at_once(images)) if len(solvable) else ():
        result[rows] = _solve(images[rows], removed[rows], tolerance)
    return result


def _masks_at_once(images: Tensor) -> int:
    channels, pixels = images.shape[1], images[0, 0].numel()
    if not images.is_cpu:
        return max(1, _GPU_ELEMENTS // (channels * pixels))
    whole_vectors = _LANES * max(1, _CACHED_ELEMENTS // (_LANES * pixels))
    return max(1, min(whole_vectors, _CPU_ELEMENTS // pixels) // channels)


def _solve(images: Tensor, removed: Tensor, tolerance: float) -> Tensor:
    known = _packed(images)
    grid = Pixels(_packed(removed[:, None].expand_as(images)).to(images.dtype))
    work = torch.empty_like(known)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return _per_channel(torch.sum, torch.mul(first, second, out=work))

    def largest(vector: Tensor) -> Tensor:
        return _per_channel(torch.amax, torch.abs(vector, out=work))

    pixels = removed[0].numel()
    mean = _per_channel(torch.sum, known) / pixels
    solution = known - mean
    deviation = (dot(solution, solution) / pixels).sqrt().clamp_max(1)
    rounding = torch.finfo(images.dtype).eps * largest(known)
    limit = torch.maximum(tolerance * deviation, 8 * rounding)
    # The updated residual drifts from the true one by random roundings, which a hole sums up.
    may_drift = bool((rounding * max(images.shape[2:]) ** 2 / pixels**0.5 > limit).any())

    residual = grid.response(solution.addcmul_(solution, grid.unknown, value=-1))
    direction, energy, verified = solution, torch.zeros_like(mean), True
    for _ in range(_MAX_ITERATIONS):
        error = grid.estimate(residual)
        active = largest(error) > limit
        if not active.any():
            if verified:
                return known.lerp(solution.add_(mean), grid.unknown).reshape(images.shape)
            residual, verified, energy = grid.residual(solution), True, torch.zeros_like(mean)
            continue
        previous, energy, verified = energy, dot(residual, error), not may_drift
        direction = error.addcmul_(direction, ratio(energy, previous))
        response = grid.response(direction)
        # A channel that is done stays put, so that no mask depends on its company.
        step = ratio(energy, -dot(direction, response)) * active
        solution.addcmul_(direction, step)
        residual.addcmul_(response, step)
    raise RuntimeError(f"The imputation did not reach its tolerance of {tolerance}.")


def _per_channel(reduce: Callable[..., Tensor], vector: Tensor) -> Tensor:
    """One axis at a time, which is many times faster where channels are last in memory."""
    cells = vector.movedim(1, -1)
    for axis in range(1, cells.ndim - 1):
        cells = reduce(cells, axis, keepdim=True)
    return cells.movedim(-1, 1)


def _packed(images: Tensor) -> Tensor:
    """(1, M * C, *size). A CPU vectorises over channels if they are last in memory."""
    channels = images.reshape(1, -1, *images.shape[2:])
    if channels.device.type != "cpu":
        return channels.contiguous()
    return channels.movedim(1, -1).contiguous().movedim(-1, 1)
