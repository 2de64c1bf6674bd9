"""One set of images as the model sees it: the sums and samples that CAVs are made of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from captum_vtcav.concepts import equations
from captum_vtcav.concepts.activations import ActivationStore, Features
from captum_vtcav.concepts.cav import Normalisation
from captum_vtcav.images.sources import ImageBatch, Images, digest
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.maps import resize
from captum_vtcav.model.network import Network
from captum_vtcav.plots.pictures import picture, thumbnail
from captum_vtcav.streaming import Stream

SAMPLE_SIZE = 500
THUMBNAILS, THUMBNAIL_SIDE = 4, 64

IMAGES = "the images"
MASK = "mask of "  # marks a layer's region weights among its features


@dataclass
class Moments:
    """Of whole feature maps at one layer, summed over images."""

    maps: Tensor
    squares: Tensor
    non_negative: bool

    def __add__(self, other: Moments) -> Moments:
        maps = self.maps + resize(other.maps[None], self.maps.shape[1:])[0]
        return Moments(maps, self.squares + other.squares, self.non_negative and other.non_negative)

    def cpu(self) -> Moments:
        return Moments(self.maps.cpu(), self.squares.cpu(), self.non_negative)


@dataclass
class Summary:
    """Adds up across batches and processes, and does not depend on the order of the images."""

    digests: list[int] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    fingerprints: dict[str, Tensor] = field(default_factory=dict)
    sample: dict[int, Features] = field(default_factory=dict)
    """Pooled features of the distinct images with the smallest digests: a fair, bounded draw."""
    thumbnails: dict[int, Tensor] = field(default_factory=dict)

    def __iadd__(self, other: Summary) -> Summary:
        self.digests += other.digests
        for layer, total in other.sums.items():
            self.sums[layer] = self.sums[layer] + total if layer in self.sums else total
        for layer, more in other.moments.items():
            self.moments[layer] = self.moments[layer] + more if layer in self.moments else more
        self.fingerprints = self.fingerprints or other.fingerprints
        self.sample = dict(sorted((self.sample | other.sample).items())[:SAMPLE_SIZE])
        self.thumbnails = dict(sorted((self.thumbnails | other.thumbnails).items())[:THUMBNAILS])
        return self

    @property
    def count(self) -> int:
        return len(self.digests)

    def mean(self, layer: str) -> Tensor:
        return self.sums[layer] / self.count

    def pooled(self, layer: str) -> Tensor:
        return torch.stack([features[layer] for features in self.sample.values()])


class Population:
    """Reads the images once on creation. Close it to free their features.

    Args:
        negative: Also collect what the baselines and the fingerprint need.
        keep: What `features` must give again in the same order, however much room it takes.
    """

    def __init__(
        self,
        network: Network,
        images: Images,
        stream: Stream,
        *,
        negative: bool,
        keep: Literal["features", "images"] | None = None,
    ) -> None:
        self._network, self._images, self._stream = network, images, stream
        self._negative = negative
        self._store = ActivationStore(may_give_up=images.repeatable and keep is None)
        own = Summary()
        try:
            for batch, features in self._run():
                if self._store.complete:
                    self._store.add(features | ({IMAGES: batch.images} if keep == "images" else {}))
                own += self._summarise(batch, features)
        except BaseException:
            self.close()
            raise
        own.moments = {layer: moments.cpu() for layer, moments in own.moments.items()}
        own.fingerprints = self._program.fingerprints() if negative and own.count else {}
        self.summary = reduce(Summary.__iadd__, stream.shard.gather(own), Summary())

    def levels(self, directions: Features, normalisation: Normalisation) -> Features:
        """Eq. 2's statistic of each image, (N, K), for each of a layer's directions, (K, C)."""
        levels: dict[str, list[Tensor]] = {layer: [] for layer in directions}
        for features in self.features():
            for layer, rows in levels.items():
                raw = equations.raw_maps(features[layer], directions[layer])
                weights = features.get(MASK + layer)
                rows.append(equations.map_level(raw, normalisation, weights).cpu())
        parts = self._stream.shard.gather(levels)
        return {k: torch.cat([rows for part in parts for rows in part[k]]) for k in directions}

    def median_levels(self, directions: Features, normalisation: Normalisation) -> Features:
        return {k: v.quantile(0.5, 0) for k, v in self.levels(directions, normalisation).items()}

    def pooled(self, layer: str) -> Tensor:
        """(N, C) for all images, in order."""
        return torch.cat(
            [pool(precise(f[layer]), f.get(MASK + layer)).cpu() for f in self.features()]
        )

    def features(self) -> Iterator[Features]:
        return iter(self._store) if self._store.complete else (f for _, f in self._run())

    def close(self) -> None:
        self._store.close()

    def _run(self) -> Iterator[tuple[ImageBatch, Features]]:
        for batch, inputs in self._stream(self._images):
            self._program = self._network.program(inputs)
            for rows, result in self._network.passes(inputs, "features"):
                features = {layer: result.features(layer) for layer in self._network.layers}
                masks = None if batch.masks is None else batch.masks[rows]
                if masks is not None:
                    features |= {MASK + k: cell_weights(masks, v) for k, v in features.items()}
                yield ImageBatch(batch.images[rows], batch.positions[rows], masks), features

    def _summarise(self, batch: ImageBatch, features: Features) -> Summary:
        part = Summary(digests=[digest(image) for image in batch.images.cpu()])
        pooled = {}
        for layer in self._network.layers:
            maps = precise(features[layer])
            pooled[layer] = pool(maps, features.get(MASK + layer)).cpu()
            if not pooled[layer].isfinite().all():
                raise ValueError(
                    f"Layer {layer!r} gives NaN or infinity for {self._images.label} "
                    f"({features[layer].dtype})."
                )
            part.sums[layer] = pooled[layer].double().sum(0)
            if self._negative:
                cells = maps.movedim(1, -1)
                squares = cells.square().flatten(0, -2).sum(0) / maps[0, 0].numel()
                total = cells.sum(0).movedim(-1, 0)
                part.moments[layer] = Moments(total, squares, bool(cells.amin() >= 0))
        for row, key in enumerate(part.digests):
            part.sample[key] = {layer: rows[row].clone() for layer, rows in pooled.items()}
        for position, image in zip(batch.positions, batch.images, strict=True):
            if position < THUMBNAILS and not self._negative:
                pixels = thumbnail(picture(image, self._images.reader.transform), THUMBNAIL_SIDE)
                part.thumbnails[position] = torch.from_numpy(pixels)
        return part


def pool(features: Tensor, weights: Tensor | None = None) -> Tensor:
    """(N, C): the mean over positions, or over a region given as `weights`, (N, 1, *grid)."""
    if weights is None:
        return features.movedim(1, -1).flatten(1, -2).mean(1)
    return (features.flatten(2) @ weights.flatten(2).mT)[..., 0] / weights.flatten(1).sum(1)[
        :, None
    ]


def cell_weights(masks: Tensor, features: Tensor) -> Tensor:
    """The share of each cell that a mask covers."""
    return functional.interpolate(
        masks.to(precise(features[:1, :1])), features.shape[2:], mode="area"
    )
