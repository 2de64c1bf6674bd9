"""Where the positions and channels lie in a layer's output."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from captum_vtcav.model.tape import Op, Value


@dataclass(frozen=True)
class Layout:
    """Settles what cannot be inferred about a layer's output. Whatever is left out is inferred.

    Args:
        grid: The positions that a sequence of tokens stands for, such as `(14, 14)`.
        channels_last: Whether the channels are the last axis, or the one after the batch.
        first_token: The index of the first patch token, after any class and register tokens.
    """

    grid: tuple[int, ...] | None = None
    channels_last: bool | None = None
    first_token: int | None = None


class NoGridError(ValueError):
    """Its message continues a sentence that begins with the layer's name."""


@dataclass(frozen=True)
class Grid:
    """Converts between a layer's own output and features of shape (N, C, *shape)."""

    channels: int
    shape: tuple[int, ...]
    channels_last: bool
    first_token: int = 0
    other_tokens: int = 0

    def features(self, output: Tensor) -> Tensor:
        patches = self._positions(output).narrow(2, self.first_token, math.prod(self.shape))
        return torch.unflatten(patches, 2, self.shape)

    def output(self, features: Tensor, shape: Sequence[int], original: Tensor | None) -> Tensor:
        """The inverse of `features`. Tokens that are not patches come from `original`."""
        positions = features.flatten(2)
        if original is not None:
            tokens = self._positions(original)
            end = self.first_token + positions.shape[2]
            positions = torch.cat(
                [tokens[..., : self.first_token], positions, tokens[..., end:]], 2
            )
        return (positions.mT if self.channels_last else positions).reshape(len(features), *shape)

    def _positions(self, output: Tensor) -> Tensor:
        if self.channels_last:
            return output.reshape(len(output), -1, self.channels).mT
        return output.reshape(len(output), self.channels, -1)


def infer_grid(value: Value, earlier: Sequence[Op], image: tuple[int, ...], hint: Layout) -> Grid:
    """`value` was recorded for one image of spatial size `image`, after the `earlier` ops."""
    shape, axis = value.shape, value.channel_axis
    if len(shape) == 3 and shape[0] > 1 and shape[1] == 1:  # tokens first, then the batch
        shape, axis = (1, shape[0], shape[2]), 2
    seen = f"has output shape {('N', *shape[1:])}".replace("'", "")
    if len(shape) < 3 or shape[0] != 1 or not value.dtype.is_floating_point:
        raise NoGridError(f"{seen}, with no grid of positions per image")
    if len(shape) - 2 not in (1, len(image)):
        raise NoGridError(f"{seen}, which does not line up with inputs of size {image}")

    def attempt(channels_last: bool) -> Grid | None:
        channels, positions = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
        if len(positions) > 1:
            return Grid(channels, positions, channels_last)
        before, after = _other_tokens(positions[0], earlier, channels_last)
        if hint.first_token is not None:
            before = hint.first_token
        grid = hint.grid or _token_grid(positions[0] - before - after, earlier, image)
        if grid is None or len(grid) != len(image):
            return None
        others = positions[0] - math.prod(grid)
        if hint.first_token is None and before + after != others:
            before = others
        fits = 0 <= before <= others
        return Grid(channels, tuple(grid), channels_last, before, others) if fits else None

    if hint.channels_last is not None:
        options = [attempt(hint.channels_last)]
    elif axis in (1, len(shape) - 1):
        options = [attempt(axis != 1)]
    else:
        options = [g for g in (attempt(False), attempt(True)) if g and _scaled(g.shape, image)]
    if len(options) > 1 or (not options and len(shape) - 2 == len(image)):
        raise NoGridError(
            f"{seen}, and its channels could be first or last: "
            "pass layout=Layout(channels_last=True) or False"
        )
    if not options or options[0] is None:
        raise NoGridError(
            f"{seen}, and its tokens do not fit {hint.grid or 'an evident grid'} over inputs of "
            f"size {image}: pass layout=Layout(grid=..., first_token=...)"
        )
    return options[0]


def _scaled(grid: Sequence[int], image: Sequence[int]) -> bool:
    """Whether the grid could be the image, shrunk about equally along each axis."""
    strides = [size / cells for size, cells in zip(image, grid, strict=True)]
    return min(strides) >= 1 and max(strides) < 1.4 * min(strides)


def _other_tokens(count: int, earlier: Sequence[Op], channels_last: bool) -> tuple[int, int]:
    """How many tokens the model concatenated before and after the patches."""
    before = after = 0
    for op in reversed(earlier if channels_last else ()):
        if op.name not in ("cat", "concat") or len(op.outputs[0].shape) != 3:
            continue
        axis = op.argument(1, "dim", 0) % 3
        if axis < 2 and op.outputs[0].shape[axis] == count:
            lengths = [part.shape[axis] for part in op.argument(0, "tensors")]
            count, patches = max((length, index) for index, length in enumerate(lengths))
            before, after = before + sum(lengths[:patches]), after + sum(lengths[patches + 1 :])
    return before, after


def _token_grid(
    count: int, earlier: Sequence[Op], image: tuple[int, ...]
) -> tuple[int, ...] | None:
    if len(image) == 1:
        return (count,)
    return next((grid for grid in _candidates(earlier, image) if math.prod(grid) == count), None)


def _candidates(earlier: Sequence[Op], image: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The grids of earlier convolutions, as patch merging halves them; then square patches."""
    for op in reversed(earlier):
        if op.name.startswith("conv") and len(op.outputs[0].shape) == len(image) + 2:
            for halvings in range(5):
                yield tuple(math.ceil(size / 2**halvings) for size in op.outputs[0].shape[2:])
    for patch in range(1, min(image) + 1):
        if all(size % patch == 0 for size in image):
            yield tuple(size // patch for size in image)
