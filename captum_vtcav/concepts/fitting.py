"""From example images to calibrated CAVs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import reduce
from operator import add
from typing import Any, TypeAlias, get_args

import torch
from captum.concept import Concept

from captum_vtcav.concepts.activations import Features
from captum_vtcav.concepts.cav import CAV, SIGNIFICANCE, LayerRecord, Normalisation
from captum_vtcav.concepts.cavset import CAVSet, check_concept_names
from captum_vtcav.concepts.equations import negative_level
from captum_vtcav.concepts.population import Population, Summary
from captum_vtcav.concepts.separation import MIN_IMAGES, separation
from captum_vtcav.images.regions import RegionImages, Regions
from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.inputs import isolated
from captum_vtcav.model.network import Layouts, Network
from captum_vtcav.model.twin import Layer, Model
from captum_vtcav.results import warn
from captum_vtcav.streaming import Shard, Stream

Source: TypeAlias = ImageSource | Concept | Regions

_FEW_EXAMPLES = 10


@isolated
def fit_cavs(
    model: Model,
    layers: Sequence[Layer] | Layer | None = None,
    concepts: Mapping[str, Source] | Sequence[Concept] = (),
    negatives: Source | Mapping[str, Source] | None = None,
    transform: Transform | None = None,
    *,
    normalisation: Normalisation = "chmean",
    additional_forward_args: Any = None,
    layout: Layouts = None,
    batch_size: int | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> CAVSet:
    """Fit a pooled difference-of-means CAV and Eq. 2's bounds for each layer and concept.

    Each image goes through the model once, whatever the number of layers and concepts.

    Args:
        layers: Modules or dotted names. `None` picks up to seven late layers.
        concepts: Example images or `Regions` by name, or Captum `Concept`s.
        negatives: Images without the concept: one source for all, or one per concept name.
        transform: Turns a PIL image into the model's input. Tensors are taken as they are.
        normalisation: The statistic behind the bounds (Appendix H), or "minmax" to scale each
            map by its own range.
        distributed: Share the images out among the processes of `torch.distributed`.

    Example:
        >>> cavs = fit_cavs(model, ["layer4.1"], {"striped": "data/striped"}, "data/random", tf)
    """
    check_normalisation(normalisation)
    network = Network(model, layer_list(layers), layout, batch_size)
    reader = Reader.for_model(network.twin.stem, transform)
    stream = Stream(additional_forward_args, progress, Shard.of(distributed))
    named = _by_name(concepts)
    groups = [
        (
            open_source(source, reader, "the negatives"),
            {name: open_source(named[name], reader, f"concept {name!r}") for name in names},
        )
        for source, names in _negative_groups(negatives, list(named))
    ]
    cavs: dict[tuple[str, str], CAV] = {}
    examples, backgrounds = {}, []
    for negative_images, group in groups:
        with closing(Population(network, negative_images, stream, negative=True)) as background:
            calibration = Calibration(background, normalisation)
            for name, images in group.items():
                with closing(Population(network, images, stream, negative=False)) as positives:
                    calibration.add(name, positives)
                    examples[name] = torch.stack(list(positives.summary.thumbnails.values()))
            cavs |= calibration.cavs()
            backgrounds.append(background.summary)
    fitted = CAVSet(cavs, layer_records(network, backgrounds), {k: examples[k] for k in named})
    warn_of_doubts(fitted)
    return fitted


class Calibration:
    """Concepts that share their negatives, whose features are then read once for all of them."""

    def __init__(self, negatives: Population, normalisation: Normalisation) -> None:
        self._negatives, self._normalisation = negatives, normalisation
        self._concepts: dict[str, dict[str, dict[str, Any]]] = {}

    def add(self, name: str, examples: Population) -> None:
        own, other = examples.summary, self._negatives.summary
        if shared := len(set(own.digests) & set(other.digests)):
            warn(f"{shared} image(s) of concept {name!r} are also among its negatives.")
        directions = {k: (own.mean(k) - other.mean(k)).float()[None] for k in other.sums}
        upper = examples.median_levels(directions, self._normalisation)
        self._concepts[name] = {}
        for layer, (direction,) in directions.items():
            auc, p_value = separation(own.pooled(layer), other.pooled(layer))
            self._concepts[name][layer] = {
                "direction": direction,
                "upper": float(upper[layer]),
                "auc": auc,
                "p_value": p_value,
                "negative_level": negative_level(direction, other.mean(layer)),
                "n_examples": own.count,
                "n_negatives": other.count,
            }

    def cavs(self) -> dict[tuple[str, str], CAV]:
        directions: Features = {
            layer: torch.stack([concept[layer]["direction"] for concept in self._concepts.values()])
            for layer in self._negatives.summary.sums
        }
        lower = self._negatives.median_levels(directions, self._normalisation)
        return {
            (layer, name): CAV(
                lower=float(lower[layer][index]), normalisation=self._normalisation, **fields
            )
            for index, (name, concept) in enumerate(self._concepts.items())
            for layer, fields in concept.items()
        }


def layer_records(network: Network, negatives: Sequence[Summary]) -> dict[str, LayerRecord]:
    count = sum(summary.count for summary in negatives)
    records = {}
    for layer, fingerprint in negatives[0].fingerprints.items():
        moments = reduce(add, (summary.moments[layer] for summary in negatives))
        mean = (moments.maps / count).float().contiguous()
        variance = moments.squares.float() / count - mean.flatten(1).mean(1).square()
        records[layer] = LayerRecord(
            fingerprint, network.layout(layer), mean, variance.relu().sqrt(), moments.non_negative
        )
    return records


def warn_of_doubts(cavs: CAVSet) -> None:
    for concept in cavs.concepts:
        row = {layer: cavs[layer, concept] for layer in cavs.layers}
        first = row[cavs.layers[0]]
        if min(first.n_examples, first.n_negatives) < _FEW_EXAMPLES or first.auc is None:
            untested = f" Its auc and p_value need {MIN_IMAGES} distinct images of each."
            warn(
                f"Concept {concept!r} has only {first.n_examples} example(s) and "
                f"{first.n_negatives} negative(s); 30 or more of each give stable scores."
                + untested
                * (first.auc is None)
            )
        if merged := [layer for layer, cav in row.items() if not cav.separates]:
            warn(
                f"Concept {concept!r} is not separated from its negatives at {', '.join(merged)} "
                "(upper <= lower), so its maps there are zero."
            )
        if chance := [k for k, c in row.items() if c.separates and (c.p_value or 0) > SIGNIFICANCE]:
            warn(f"Concept {concept!r} is not significant at {', '.join(chance)}.")


def check_normalisation(normalisation: str) -> None:
    if normalisation not in get_args(Normalisation):
        raise ValueError(
            f"Unknown normalisation {normalisation!r}. Choose from {get_args(Normalisation)}."
        )


def layer_list(layers: Sequence[Layer] | Layer | None) -> list[Layer] | None:
    if layers is None:
        return None
    listed = [layers] if isinstance(layers, Layer) else list(layers)
    if not listed:
        raise ValueError("Give at least one layer, or layers=None for the default ones.")
    return listed


def open_source(source: Source, reader: Reader, label: str) -> Images:
    if isinstance(source, Regions):
        return RegionImages(source, reader, label)
    if isinstance(source, Concept):
        if source.data_iter is None:
            raise ValueError(f"The Captum concept {source.name!r} has no data_iter.")
        source = source.data_iter
    return Images(source, reader, label)


def _by_name(concepts: Mapping[str, Source] | Sequence[Concept]) -> dict[str, Source]:
    if isinstance(concepts, Mapping):
        check_concept_names(list(concepts))
        return dict(concepts)
    listed = list(concepts) if isinstance(concepts, Iterable) else [concepts]
    if not all(isinstance(concept, Concept) for concept in listed):
        raise TypeError("concepts must map names to images, or be a list of Captum Concepts.")
    check_concept_names([concept.name for concept in listed])
    return {concept.name: concept for concept in listed}


def _negative_groups(
    negatives: Source | Mapping[str, Source] | None, names: list[str]
) -> list[tuple[Source, list[str]]]:
    if negatives is None:
        raise ValueError("Give `negatives`: images without the concepts, such as random photos.")
    if not isinstance(negatives, Mapping):
        return [(negatives, names)]
    if set(negatives) != set(names):
        raise ValueError(
            f"negatives has sources for {list(negatives)}, but the concepts are {names}."
        )
    groups: dict[object, tuple[Source, list[str]]] = {}
    for name in names:
        source = negatives[name]
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        groups.setdefault(key, (source, []))[1].append(name)
    return list(groups.values())
