"""Recognise a model's weights, whatever their device, dtype or parameter names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

_PROJECTIONS = 3
_MIN_ROWS = 8
_BLOCKS, _THREADED_ELEMENTS = 8, 2**16
_SUMMATION_ERROR = 2e-5


def fingerprint(weights: Sequence[Tensor]) -> Tensor:
    """One row per tensor: a few fixed projections, then how far rounding can have moved them."""
    if not weights:
        return torch.zeros(0, _PROJECTIONS + 1)
    parts = [_row_sums(weight) for weight in weights]
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    values = torch.cat(parts).float().cpu().double()
    lengths = tuple(map(Tensor.numel, parts))
    # The norm of the row sums estimates the tensor's, without reading it a second time.
    terms = torch.cat([_patterns(lengths), values[None]]).mul_(values)
    counts = torch.tensor(lengths).repeat(len(terms), 1)
    sums = torch.segment_reduce(terms, "sum", lengths=counts, axis=1).T
    sums[:, -1] = _rounding(max(weights, key=Tensor.numel)) * sums[:, -1].sqrt()
    return sums.float().contiguous()


def _row_sums(weight: Tensor) -> Tensor:
    if weight.ndim < 2 or weight.shape[0] < _MIN_ROWS:
        return weight if weight.ndim == 1 else weight.flatten()
    matrix = weight.flatten(1).float()
    pattern = _pattern(matrix.shape[1], matrix.device)[0]
    if matrix.numel() < _THREADED_ELEMENTS or len(matrix) % _BLOCKS or not _exact_bmm(matrix):
        return matrix @ pattern
    blocks = matrix.unflatten(0, (_BLOCKS, -1))  # one matrix would get one thread
    return torch.bmm(pattern.expand(_BLOCKS, 1, -1), blocks.mT).view(-1)


def _exact_bmm(matrix: Tensor) -> bool:
    """torch can be set to round the factors of a matrix product, though not those of a vector's."""
    setting = getattr(torch.backends.mkldnn, "matmul", None)
    return matrix.is_cpu and getattr(setting, "fp32_precision", None) in ("ieee", "none")


@lru_cache(maxsize=4)
def _patterns(lengths: tuple[int, ...]) -> Tensor:
    """A pattern of each length, end to end."""
    longest = _pattern(max(lengths), torch.device("cpu"))
    return torch.cat([longest[:, :length] for length in lengths], 1).double()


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
def _pattern(length: int, device: torch.device) -> Tensor:
    """Chirps: as good as random here, and the same in every version of torch."""
    index = torch.arange(1, length + 1, dtype=torch.int64)
    rates = torch.tensor([[40503], [27145], [48013]])
    phase = (index * index % 65537) * rates % 65537
    return (2**0.5 * torch.cos(2 * torch.pi * phase.double() / 65537)).to(device, torch.float32)
