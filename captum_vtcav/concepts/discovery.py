"""Concepts found in the images of a class, with no examples collected."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.concepts import equations
from captum_vtcav.concepts.cav import CAV
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.factors import typical_features
from captum_vtcav.concepts.fitting import Source, layer_records, open_source
from captum_vtcav.concepts.population import IMAGES, SAMPLE_SIZE, THUMBNAIL_SIDE, Population
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.concepts.separation import MIN_IMAGES, held_out_separation
from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.inputs import Inputs, isolated, precise
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.maps import ratio
from captum_vtcav.model.network import Network
from captum_vtcav.model.twin import Layer, Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import crops_figure
from captum_vtcav.plots.pictures import picture, thumbnail
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd

_POSITIONS = 4096
_RANKING_IMAGES = 16
_CROPS, _CROP_SHARE = 8, 0.4
_MIN_IMAGES = 4


class DiscoveredConcepts(CAVSet):
    """A `CAVSet`, ranked by attribution, whose `examples` are each concept's best crops."""

    def __init__(self, cavs: CAVSet, attribution: Tensor, coverage: float, target: int) -> None:
        super().__init__(cavs._cavs, cavs.records, cavs.examples)
        self.attribution = attribution
        """(K,): the mean over held-out images."""
        self.coverage = coverage
        """The share of the class's positive attribution that at least one concept claims."""
        self.target = target

    def plot(self) -> Plot:
        scores = zip(self.concepts, self.attribution.tolist(), strict=True)
        labels = [f"{name}\n{score:.3f}" for name, score in scores]
        return crops_figure([c.numpy() for c in self.examples.values()], labels, self._headline())

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(attribution=self.attribution.numpy())

    def _headline(self) -> str:
        return (
            f"{len(self.concepts)} concept(s) at {self.layers[0]} cover {self.coverage:.0%} of the "
            f"positive attribution to class {self.target}"
        )


@isolated
def discover_concepts(
    model: Model,
    layer: Layer | None,
    images: ImageSource,
    negatives: Source,
    n_concepts: int = 8,
    target: Any = None,
    transform: Transform | None = None,
    *,
    seed: int = 0,
    additional_forward_args: Any = None,
    layout: Layout | None = None,
    progress: bool = True,
) -> DiscoveredConcepts:
    """Factorise the feature maps of a class's images, and make each factor a calibrated CAV.

    Three quarters of the images and negatives choose the concepts. The rest are held out, and give
    their `auc`, `p_value`, attribution and coverage.

    Args:
        target: The class to rank by. By default the one that the model predicts most often.

    Example:
        >>> found = discover_concepts(model, "layer3.1", "data/zebra", "data/random", transform=tf)
        >>> found.plot()
    """
    if not isinstance(n_concepts, int) or n_concepts < 1:
        raise ValueError(f"n_concepts is a positive integer, not {n_concepts!r}.")
    network = Network(model, None if layer is None else [layer], layout, n_default=1)
    reader = Reader.for_model(network.twin.stem, transform)
    stream = Stream(additional_forward_args, progress)
    own, other = Images(images, reader), open_source(negatives, reader, "the negatives")
    with (
        closing(Population(network, other, stream, negative=True, keep="features")) as background,
        closing(Population(network, own, stream, negative=False, keep="images")) as population,
    ):
        (name,) = network.layers
        subject, rest = _Split(population, name, seed), _Split(background, name, seed)
        typical = typical_features(subject.sample_positions(), n_concepts, seed)
        found, peaks = _calibrate(typical, subject, rest)
        crops = subject.crops(found, peaks, transform)
        held_out = subject.held_out_images()
    names = [f"concept {index + 1}" for index in range(len(found))]
    records = layer_records(network, [background.summary])

    def as_set(order: list[int]) -> CAVSet:
        ranked = dict(zip(names, order, strict=True))
        cavs = {(name, concept): found[index] for concept, index in ranked.items()}
        return CAVSet(cavs, records, {concept: crops[index] for concept, index in ranked.items()})

    inputs = [Inputs.of(b.images, stream.extra) for b in Images(held_out, reader).batches()]
    scores, coverage, chosen = _rank(Scorer(model, as_set(list(range(len(found))))), inputs, target)
    ranked = scores.sort(descending=True, stable=True)
    return DiscoveredConcepts(as_set(ranked.indices.tolist()), ranked.values, coverage, chosen)


class _Split:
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
                yield (
                    start + row,
                    precise(features),
                    chunk[IMAGES][row] if IMAGES in chunk else None,
                )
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


def _calibrate(typical: Tensor, subject: _Split, rest: _Split) -> tuple[list[CAV], Tensor]:
    """The CAVs, and each image's level of each, (N, K)."""
    layer = subject.layer
    negative_mean = rest.population.pooled(layer)[rest.choosing].mean(0).float()
    directions = typical - negative_mean
    own, other = (
        h.population.levels({layer: directions}, "chmean")[layer] for h in (subject, rest)
    )
    # A concept need not be in every image: its examples are the half that shows it most.
    upper = own[subject.choosing].quantile(0.75, 0)
    cavs = [
        CAV(
            direction,
            float(other[:, index].quantile(0.5)),
            float(upper[index]),
            *held_out_separation(own[subject.held_out, index], other[rest.held_out, index]),
            normalisation="chmean",
            negative_level=equations.negative_level(direction, negative_mean),
            n_examples=int(subject.choosing.sum()),
            n_negatives=len(other),
        )
        for index, direction in enumerate(directions)
    ]
    return cavs, own


def _rank(scorer: Scorer, batches: list[Inputs], target: Any) -> tuple[Tensor, float, int]:
    (layer,) = scorer.cavs.layers
    passes = [result for inputs in batches for _, result in scorer.passes(inputs)]
    if target is None:
        target = int(torch.cat([result.logits.argmax(1) for result in passes]).mode().values)
    target = passes[0].program.head.index(target)
    scores, claimed, total = [], torch.zeros(()), torch.zeros(())
    for result in passes:
        maps = scorer.maps(result, layer)
        gradients, _ = scorer.gradients(result, layer, torch.full((len(maps), 1), target))
        weights = equations.channel_weights(result.features(layer), maps, scorer.cavs.at(layer))
        scores.append(equations.concept_attributions(maps, weights, gradients).flatten(2).sum(2))
        # Concepts overlap, so each unit counts once, for the concept that claims most of it.
        claims = torch.zeros_like(gradients[:, 0].flatten(2))
        for weight, mask in zip(weights.unbind(1), maps.flatten(2).unbind(1), strict=True):
            claims = torch.maximum(claims, weight[..., None] * mask[:, None])
        claimed += (claims * gradients[:, 0].flatten(2)).sum().cpu()
        total += gradients.sum().cpu()
    return torch.cat(scores).mean(0).cpu(), float(ratio(claimed, total)), target
