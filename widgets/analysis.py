"""The model behind the dashboard: what can be computed, and what is at hand. No controls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from captum_vtcav.cams.formulas import class_activation_maps, graph_for
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.concepts.visual_tcav import VisualTCAV
from captum_vtcav.images.sources import Transform
from captum_vtcav.model.classes import Classes, ClassNames
from captum_vtcav.model.inputs import Inputs, isolated
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.network import Network
from captum_vtcav.model.twin import Model
from captum_vtcav.plots import pictures
from captum_vtcav.widgets.cache import Cache
from captum_vtcav.widgets.gallery import Gallery
from captum_vtcav.widgets.markup import png
from captum_vtcav.widgets.worker import Task

T = TypeVar("T")

THUMBNAIL_SIDE = 72


@dataclass(frozen=True)
class Result(Generic[T]):
    """Something that is in the cache, or else can be computed."""

    cache: Cache
    key: Hashable
    label: str
    compute: Callable[[], T]

    @property
    def value(self) -> T | None:
        found: T | None = self.cache.get(self.key)
        return found

    def task(self, progress: float = 0.0) -> Task:
        return Task(
            self.key, self.label, lambda: self.cache.put(self.key, self.compute()), progress
        )


def first_missing(results: Sequence[Result[Any]]) -> Task | None:
    missing = [result for result in results if result.value is None]
    return missing[0].task(1 - len(missing) / len(results)) if missing else None


@dataclass(frozen=True)
class Look:
    """One forward pass on one image."""

    image: Tensor
    """A batch of one."""
    picture: pictures.Pixels
    probabilities: Tensor
    ranking: list[int]
    """The likeliest classes, in order."""
    maps: dict[str, Tensor]
    """By layer, (K, *grid)."""

    def overlay(self, values: Tensor, opacity: float) -> pictures.Pixels:
        return pictures.overlay(self.picture, values, self.image.shape[2:], opacity)


class Analysis:
    def __init__(
        self,
        model: Model,
        cavs: CAVSet | None,
        gallery: Gallery,
        transform: Transform | None,
        class_names: ClassNames,
        layers: list[str] | None,
        extra: Any,
        layout: Layout | None,
        multi_label: bool | None,
        cache_bytes: int,
    ) -> None:
        self.model, self.cavs, self.gallery = model, cavs, gallery
        self.transform, self.class_names, self.extra = transform, class_names, extra
        self.layers = layers or []
        self.classes: Classes | None = None
        """Known, like the default layers, once the model has seen an image."""
        self._layout, self.multi_label = layout, multi_label
        self.cache = Cache(cache_bytes, in_view=64 + 2 * len(self.layers))

    def result(self, key: Hashable, label: str, compute: Callable[[], T]) -> Result[T]:
        return Result(self.cache, key, label, isolated(compute))

    def layout(self, layer: str) -> Layout | None:
        return self.cavs.records[layer].layout if self.cavs else self._layout

    def thumbnail(self, index: int) -> Result[bytes]:
        def compute() -> bytes:
            try:
                pixels = pictures.picture(self.gallery.read(index)[0], self.transform)
            except (ValueError, OSError):  # choosing the image tells why
                return b""
            return png(pictures.thumbnail(pixels, THUMBNAIL_SIDE))

        return self.result(("thumbnail", index), "Reading images", compute)

    def look(self, index: int) -> Result[Look]:
        def compute() -> Look:
            image = self.gallery.read(index)
            inputs, scorer = (
                Inputs.of(image, self.extra),
                self.cavs and Scorer(self.model, self.cavs, multi_label=self.multi_label),
            )
            network = (
                scorer.network
                if scorer
                else Network(
                    self.model, self.layers or None, self._layout, multi_label=self.multi_label
                )
            )
            ((_, result),) = (scorer or network).passes(inputs, "everything")
            head = result.program.head
            self.layers, self.classes = network.layers, Classes(head, self.class_names)
            return Look(
                image,
                pictures.picture(image[0], self.transform),
                head.probabilities(result.logits)[0].cpu(),
                result.logits[0].topk(min(5, head.n_classes)).indices.tolist(),
                {layer: scorer.maps(result, layer)[0].cpu() for layer in self.layers}
                if scorer
                else {},
            )

        return self.result(("look", index), "Running the model", compute)

    def attribution(self, index: int, look: Look, layer: str, target: int) -> Result[Tensor]:
        """(K, 1)"""

        def compute() -> Tensor:
            assert self.cavs is not None
            vtcav = VisualTCAV(self.model, self.cavs)
            return vtcav.explain(look.image, [target], self.extra, layers=[layer]).scores[0, 0]

        key = "attribution", index, layer, target
        return self.result(key, f"Attributing at {layer}", compute)

    def cams(
        self, index: int, look: Look, layer: str, target: int, methods: Sequence[str]
    ) -> Result[dict[str, Tensor]]:
        def compute() -> dict[str, Tensor]:
            network = Network(self.model, [layer], self.layout(layer), graph=graph_for(methods))
            inputs, classes = Inputs.of(look.image, self.extra), torch.tensor([target])
            maps = class_activation_maps(network, inputs, classes, methods, seed=0)
            return {name: values.cpu() for name, values in maps.items()}

        key = "cams", index, layer, target, tuple(methods)
        return self.result(key, f"Computing {methods[0] if len(methods) == 1 else 'CAMs'}", compute)

    def label_of(self, index: int) -> int | None:
        label = self.gallery.label(index)
        return None if label is None or self.classes is None else self.classes.index(label)

    def class_name(self, index: int) -> str:
        return self.classes.names[index] if self.classes else f"class {index}"
