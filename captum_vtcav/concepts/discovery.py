"""Concepts found in the images of a class, with no examples collected."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_vtcav.concepts import equations
from captum_vtcav.concepts.cav import CAV
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.factors import typical_features
from captum_vtcav.concepts.fitting import Source, layer_records, open_source
from captum_vtcav.concepts.population import Population
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.concepts.separation import held_out_separation
from captum_vtcav.concepts.split import Split
from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.inputs import Inputs, isolated
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.maps import ratio
from captum_vtcav.model.network import Network
from captum_vtcav.model.twin import Layer, Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import crops_figure
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd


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
        subject, rest = Split(population, name, seed), Split(background, name, seed)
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


def _calibrate(typical: Tensor, subject: Split, rest: Split) -> tuple[list[CAV], Tensor]:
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
