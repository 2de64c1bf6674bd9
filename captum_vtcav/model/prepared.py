"""Convolutions and batch norms whose weights are rearranged once for many rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from captum_vtcav.model.inputs import precise
from captum_vtcav.model.tape import Op, leaves

Run = Callable[[Tensor], list[Tensor]]

_GPU_UNPREPARED_ROWS = 16


@dataclass(frozen=True)
class _Weights:
    factor: Tensor
    offset: Tensor | None
    sources: tuple[Op | None, ...]
    """They keep alive the tensors whose ids are the key."""


class Prepared:
    """Shared by the tapes of one call, whatever their image size."""

    def __init__(self) -> None:
        self._weights: dict[Hashable, _Weights] = {}
        self._seen: set[Hashable] = set()

    def convolution(self, op: Op, norm: Op | None) -> Run:
        """In the memory layout that is fastest, with its batch norm folded in."""
        options = {k: v for k, v in op.kwargs.items() if k not in ("input", "weight", "bias")}
        key, normalise = (_key(op), norm and _key(norm)), norm and self.norm(norm)

        def convolve(tensor: Tensor) -> list[Tensor]:
            too_few = len(tensor) <= (1 if tensor.is_cpu else _GPU_UNPREPARED_ROWS)
            is_first = key not in self._seen
            self._seen.add(key)
            if is_first and too_few:  # to repay preparing, unless more rows follow
                return normalise(*op(tensor)) if normalise else op(tensor)
            weights = self._get(key, lambda: _folded(op, norm))
            if torch.is_autocast_enabled(tensor.device.type):  # it would cast on every call
                weights = self._get((key, torch.bfloat16), lambda: _reduced(weights))
            arguments = _channels_last(tensor), weights.factor, weights.offset, *op.args[3:]
            return [op.function(*arguments, **options)]

        return convolve

    def norm(self, op: Op) -> Run:
        """A product and a sum, whose gradient costs a fraction of a batch norm's.

        torch's own also misreads the gradient of a single row in some memory layouts.
        """
        key = _key(op)

        def normalise(tensor: Tensor) -> list[Tensor]:
            if not tensor.requires_grad:
                return op(tensor)
            weights = self._get((key, tensor.dtype, tensor.ndim), lambda: _per_channel(op, tensor))
            assert weights.offset is not None
            return [torch.addcmul(weights.offset, tensor, weights.factor)]

        return normalise

    def _get(self, key: Hashable, make: Callable[[], _Weights]) -> _Weights:
        if key not in self._weights:
            self._weights[key] = make()
        return self._weights[key]


def _key(op: Op) -> Hashable:
    return tuple(map(id, leaves((op.args, op.kwargs), Tensor)))


def _folded(op: Op, norm: Op | None) -> _Weights:
    weight, bias = op.argument(1, "weight"), op.argument(2, "bias")
    if norm is None:
        return _Weights(_channels_last(weight), bias, (op,))
    scale, shift = _scale_and_shift(norm, bias)
    layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
    folded = torch.empty_like(weight, memory_format=layout)
    torch.mul(weight, scale.view(-1, *[1] * (weight.ndim - 1)), out=folded)
    return _Weights(folded, shift.to(weight.dtype), (op, norm))


def _per_channel(norm: Op, like: Tensor) -> _Weights:
    shape = -1, *[1] * (like.ndim - 2)
    scale, shift = (part.to(like.dtype).view(shape) for part in _scale_and_shift(norm, None))
    return _Weights(scale, shift, (norm,))


def _reduced(weights: _Weights) -> _Weights:
    offset = None if weights.offset is None else weights.offset.bfloat16()
    return replace(weights, factor=weights.factor.bfloat16(), offset=offset)


def _scale_and_shift(norm: Op, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    mean, variance = norm.argument(1, "running_mean"), norm.argument(2, "running_var")
    gain, offset = norm.kwargs.get("weight"), norm.kwargs.get("bias")
    scale = torch.rsqrt(precise(variance) + norm.kwargs["eps"]) * (1 if gain is None else gain)
    shift = ((0 if bias is None else bias) - precise(mean)) * scale
    return scale, shift if offset is None else shift + offset


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
