"""Concept examples that are only parts of images."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from captum_vtcav.images.files import FileIndex, read_with
from captum_vtcav.images.sources import ImageBatch, Images, ImageSource, Reader

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Regions:
    """Images with the parts that show a concept. Features are pooled only inside them.

    Regions refer to the upright image before the transform, which is then applied to them too.

    Args:
        images: A folder, a list, a tensor or a `Dataset`.
        masks: One per image, of its size, non-zero inside: paths, PIL images, arrays or tensors.
            For images that are files, also a folder of masks with the same names.
        boxes: For each image, `(left, top, right, bottom)` in pixels, or a list of such boxes.
            For signals `(start, end)`, and for volumes the three lower and three upper bounds.
    """

    images: ImageSource
    masks: Any = None
    boxes: Any = None

    def __post_init__(self) -> None:
        if (self.masks is None) == (self.boxes is None):
            raise ValueError("Regions takes either `masks` or `boxes`.")


class RegionImages(Images):
    """While it is read, each image carries its mask as one more channel."""

    def __init__(self, regions: Regions, reader: Reader, label: str) -> None:
        super().__init__(regions.images, reader, label)
        if self.count is None:
            raise TypeError(f"The images of {label} must be a folder, list, tensor or Dataset.")
        self._boxed = regions.masks is None
        self._regions = regions.boxes if self._boxed else regions.masks
        if isinstance(self._regions, str | os.PathLike):
            index = FileIndex(Path(self._regions).expanduser())
            self._regions = [index.find(self.name(i), "mask") for i in range(self.count)]
        if len(self._regions) != self.count:
            raise ValueError(
                f"Got {len(self._regions)} regions for the {self.count} images of {label}."
            )

    def batches(self, keep: Callable[[int], bool] | None = None) -> Iterator[ImageBatch]:
        for batch in super().batches(keep):
            yield ImageBatch(batch.images[:, :-1], batch.positions, batch.images[:, -1:].float())

    def read(self, index: int) -> Tensor:
        name = f"{self.name(index)} of {self.label}"
        picture = self.reader.decode(self.items[index])
        image = super().read(index) if picture is None else self.reader.prepare(picture, name)
        size = tuple(image.shape[2:]) if picture is None else picture.size[::-1]
        region = self._regions[index]
        mask = _from_boxes(region, size, name) if self._boxed else _from_mask(region, size, name)
        if not mask.any():
            raise ValueError(f"The region of {name} is empty.")
        weights = torch.tensor(mask) if picture is None else self._follow(mask, picture.mode, name)
        if not weights.any():
            raise ValueError(f"The region of {name} lies outside what the transform keeps.")
        return torch.cat([image, weights.to(image)[None, None]], 1)

    def _follow(self, mask: Mask, mode: str, name: str) -> Tensor:
        """Put the mask through the transform as a picture, and undo what that does to colours."""

        def transformed(pixels: Mask) -> Tensor:
            return self.reader.prepare(Image.fromarray(pixels).convert(mode), name)[0]

        shown, hidden = transformed(mask), transformed(~mask)
        if not torch.equal(shown, transformed(mask)):
            raise ValueError(f"Regions cannot follow a random transform ({name}).")
        black = transformed(np.zeros_like(mask))
        inside, outside = (shown - black)[:3].sum(0), (hidden - black)[:3].sum(0)
        share = (inside / (inside + outside)).nan_to_num(0, 0, 0).clamp(0, 1)
        return share * (share > 0.02)


def _from_boxes(boxes: Any, size: Sequence[int], name: str) -> Mask:
    corners = np.asarray(boxes, dtype=float)
    if corners.shape[-1:] != (2 * len(size),) or not np.isfinite(corners).all():
        raise ValueError(f"A box of {name} needs {2 * len(size)} numbers, but got {boxes!r}.")
    if 0 < corners.max() <= 1 and (corners % 1).any():
        raise ValueError(f"The box {boxes!r} of {name} looks like fractions; boxes are in pixels.")
    mask = np.zeros(size, dtype=bool)
    for low, high in corners.reshape(-1, 2, len(size))[..., ::-1].round().astype(int):
        if (high <= low).any() or (low >= size).any() or (high <= 0).any():
            raise ValueError(
                f"The box {boxes!r} of {name} is empty or outside the image. "
                "A box is (left, top, right, bottom)."
            )
        mask[tuple(map(slice, low.clip(0), high))] = True
    return mask


def _from_mask(mask: Any, size: tuple[int, ...], name: str) -> Mask:
    if isinstance(mask, str | os.PathLike):
        name = f"{name} ({os.fspath(mask)})"
        mask = read_with(_marked_pixels, Path(mask), os.fspath(mask))
    elif isinstance(mask, Image.Image):
        mask = _marked_pixels(mask)
    values = np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask)
    if values.shape not in (size, (1, *size)):
        raise ValueError(f"The mask of {name} has size {values.shape}, but the image has {size}.")
    if not np.isfinite(values).all():
        raise ValueError(f"The mask of {name} contains NaN or infinity.")
    floor = values.max() / 2 if values.dtype.kind == "f" else 0
    return np.asarray(values > max(floor, 0)).reshape(size)


def _marked_pixels(image: Image.Image) -> Mask:
    lossy = image.format in ("JPEG", "WEBP", "AVIF")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() < alpha.max():
            return np.asarray(alpha > alpha.max() / 2)
    plain = image.mode in ("1", "L", "F") or image.mode.startswith("I")
    values = np.asarray(image) if plain else np.asarray(image.convert("RGB")).max(2)
    return np.asarray(values > (values.max() / 2 if lossy else 0))
