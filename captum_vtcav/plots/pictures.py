"""Model inputs and maps as pixels. Signals are drawn as traces, and volumes as slices."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

Pixels = NDArray[np.uint8]

COLOUR_MAP = "turbo"
OPACITY = 0.55

_STANDARDISATIONS = (
    ((0.0,), (1.0,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.5,), (0.5,)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.0,), (1 / 255,)),
)
_SIGNAL_CANVAS = 224, 336
_SLICES = 4
_SAMPLED_PIXELS = 4000
_CLEARLY_BETTER = 0.05


def picture(image: Tensor, transform: Any = None, original: Tensor | None = None) -> Pixels:
    """(H, W, 3) in natural colours, showing exactly the pixels of `image`, (C, *size).

    An image that was altered or cropped takes its colours from the `original`.
    """
    image = image.detach().float().cpu()
    if image.ndim == 2:
        return _traces(image)
    mean, std = _standardisation(_colours(image if original is None else original), transform)
    image = (_colours(image) * std + mean).clamp(0, 1)
    flat = _montage(image) if image.ndim == 4 else image
    return (flat.expand(3, -1, -1).permute(1, 2, 0) * 255).round().byte().contiguous().numpy()


def overlay(
    base: Pixels, values: Tensor, size: tuple[int, ...], opacity: float = OPACITY
) -> Pixels:
    """Colour the `picture` of an image of spatial `size` by a map, on a fixed scale of 0 to 1."""
    colours = colormaps[COLOUR_MAP](np.clip(_heat(values, size), 0, 1), bytes=True)[..., :3]
    return np.asarray(Image.blend(Image.fromarray(base), Image.fromarray(colours), opacity))


def thumbnail(pixels: Pixels, side: int) -> Pixels:
    image = Image.fromarray(pixels)
    edge = min(image.size)
    left, top = (image.width - edge) / 2, (image.height - edge) / 2
    return np.array(image.resize((side, side), box=(left, top, left + edge, top + edge)))


def _heat(values: Tensor, size: tuple[int, ...]) -> NDArray[np.float32]:
    """A map on any grid, stretched over the picture of an image of spatial `size`."""
    size = _SIGNAL_CANVAS[1:] if len(size) == 1 else size
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    mode = "area" if values.shape[-1] > size[-1] else mode  # a long signal on its canvas
    resized = functional.interpolate(values.detach().float().cpu()[None, None], size, mode=mode)[0]
    if len(size) == 1:
        return resized.expand(_SIGNAL_CANVAS).numpy()
    return (_montage(resized) if len(size) == 3 else resized)[0].numpy()


def _colours(image: Tensor) -> Tensor:
    image = image.detach().float().cpu()
    return image[:3] if len(image) >= 3 else image.mean(0, keepdim=True)


def _standardisation(image: Tensor, transform: Any) -> tuple[Tensor, Tensor]:
    """The transform's, or the usual one that brings back 8-bit values, or else the full range."""
    declared = [
        (step.mean, step.std)
        for step in getattr(transform, "transforms", [transform])
        if hasattr(step, "mean") and hasattr(step, "std")
    ]
    flat, shape = image.flatten(1), (-1, *[1] * (image.ndim - 1))
    extremes = torch.stack([flat.amin(1), flat.amax(1)], 1)
    sample = torch.cat([extremes, flat[:, :: 1 + flat.shape[1] // _SAMPLED_PIXELS]], 1)
    stretch = 1 / (extremes.max() - extremes.min()).clamp_min(1e-12)
    best, best_misfit = (-extremes.min() * stretch, stretch), float("inf")
    for mean, std in [*declared, *_STANDARDISATIONS]:
        mean, std = (torch.as_tensor(part).float().view(-1, 1) for part in (mean, std))
        if len(mean) not in (1, len(image)):
            continue
        restored = sample * std + mean
        if restored.min() < -0.02 or restored.max() > 1.02 or restored.max() < 0.04:
            continue
        misfit = float(((restored * 255 + 0.5).frac() - 0.5).abs().mean())
        if misfit < best_misfit - _CLEARLY_BETTER:
            best, best_misfit = (mean.view(shape), std.view(shape)), misfit
        if best_misfit <= _CLEARLY_BETTER:
            break
    return best


def _montage(volume: Tensor) -> Tensor:
    """Four evenly spaced slices of (C, D, H, W), in reading order."""
    depths = ((torch.arange(_SLICES) + 0.5) * volume.shape[1] / _SLICES).long()
    slices = functional.pad(volume[:, depths], (1, 1, 1, 1)).unbind(1)  # a gap between them
    return torch.cat([torch.cat(slices[:2], 2), torch.cat(slices[2:], 2)], 1)


def _traces(signal: Tensor) -> Pixels:
    height, width = _SIGNAL_CANVAS
    canvas = Image.new("RGB", (2 * width, 2 * height), (24, 24, 24))
    lane = canvas.height / len(signal)
    across = (torch.arange(signal.shape[1]) + 0.5) * canvas.width / signal.shape[1]
    for index, channel in enumerate(signal):
        level = (channel - channel.min()) / (channel.max() - channel.min()).clamp_min(1e-12)
        points = torch.stack([across, lane * (index + 0.9 - 0.8 * level)], 1)
        ImageDraw.Draw(canvas).line(points.flatten().tolist(), fill="white", width=2)
    return np.array(canvas.reduce(2))
