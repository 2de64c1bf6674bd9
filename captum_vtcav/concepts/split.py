"""The images of a discovery: those that choose the concepts, and those that judge them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.concepts import equations
from captum_vtcav.concepts.cav import CAV
from captum_vtcav.concepts.population import IMAGES, SAMPLE_SIZE, THUMBNAIL_SIDE, Population
from captum_vtcav.concepts.separation import MIN_IMAGES
from captum_vtcav.images.sources import Transform
from captum_vtcav.model.inputs import precise
from captum_vtcav.plots.pictures import picture, thumbnail

_POSITIONS = 4096
_RANKING_IMAGES = 16
_CROPS, _CROP_SHARE = 8, 0.4
_MIN_IMAGES = 4


class Split:
    """A population, split at random into choosing and held-out images. Copies stay together."""

    def __init__(self, population: Population, layer: str, seed: int) -> None:
        self.population, self.layer = population, layer
        digests = np.array(population.summary.digests, dtype=np.uint64)
        distinct, index = np.unique(digests, return_inverse=True)
        if len(distinct) < _MIN_IMAGES:
            raise ValueError(
                f"Discovery needs at least {_MIN_IMAGES} distinct images, and as many negatives, "
                f"but one source has {len(distinct)}."
            )
        self._generator = torch.Generator().manual_seed(seed)
        self._place = torch.randperm(len(distinct), generator=self._generator)[index]
        self.choosing = self._place >= max(len(distinct) // 4, min(MIN_IMAGES, len(distinct) // 2))
        first_copy = torch.from_numpy(np.unique(index, return_index=True)[1])
        held = first_copy[~self.choosing[first_copy]]
        self.held_out = held[self._place[held].argsort()][:SAMPLE_SIZE]

    def rows(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        """Each image's position, features and, if kept, pixels."""
        start = 0
        for chunk in self.population.features():
            for row, features in enumerate(chunk[self.layer]):
                image = chunk[IMAGES][row] if IMAGES in chunk else None
                yield start + row, precise(features), image
            start += len(chunk[self.layer])

    def sample_positions(self) -> Tensor:
        each, sample = math.ceil(_POSITIONS / int(self.choosing.sum())), []
        for position, features, _ in self.rows():
            if self.choosing[position]:
                cells = features.flatten(1).T
                sample.append(cells[torch.randperm(len(cells), generator=self._generator)[:each]])
        return torch.cat(sample).float().cpu()

    def held_out_images(self) -> list[Tensor]:
        wanted = set(self.held_out[:_RANKING_IMAGES].tolist())
        return [i.clone() for position, _, i in self.rows() if i is not None and position in wanted]

    def crops(self, cavs: list[CAV], levels: Tensor, transform: Transform | None) -> list[Tensor]:
        """Around the peak of each concept, in the images where it is strongest."""
        best = levels.topk(min(_CROPS, len(levels)), 0).indices.T.tolist()
        crops = {}
        for position, features, image in self.rows():
            for concept in (k for k, chosen in enumerate(best) if position in chosen):
                raw = equations.raw_maps(features[None], cavs[concept].direction[None])
                peak = np.unravel_index(int(raw.argmax()), features.shape[1:])
                assert image is not None
                pixels = picture(_window(image, peak, features.shape[1:]), transform, image)
                crops[concept, position] = torch.from_numpy(thumbnail(pixels, THUMBNAIL_SIDE))
        return [torch.stack([crops[k, p] for p in chosen]) for k, chosen in enumerate(best)]


def _window(image: Tensor, cell: Any, grid: torch.Size) -> Tensor:
    for axis, (index, cells) in enumerate(zip(cell, grid, strict=True), 1):
        size = image.shape[axis]
        length = max(1, round(_CROP_SHARE * size))
        start = round((index + 0.5) * size / cells - length / 2)
        image = image.narrow(axis, min(max(start, 0), size - length), length)
    return image
