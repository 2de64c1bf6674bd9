"""Maps and attributions of a set's concepts at one layer of one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from captum_vtcav.concepts import equations
from captum_vtcav.concepts.baselines import Integration
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.integration import Path
from captum_vtcav.images.sources import Images, Reader, Transform
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network, Pass, Program, Reading
from captum_vtcav.model.twin import Model
from captum_vtcav.streaming import Stream


@dataclass(frozen=True)
class Attributed:
    maps: Tensor
    """(N, K, *grid)"""
    attributions: Tensor
    """(N, K, T, *grid)"""
    delta: Tensor
    """(N, T): the sum of the integrated gradients less the change of the logit, if asked for."""

    @property
    def scores(self) -> Tensor:
        return self.attributions.flatten(3).sum(3)


class Scorer:
    """A model and CAVs that are known to belong together, for the length of one call."""

    def __init__(
        self,
        model: Model,
        cavs: CAVSet,
        batch_size: int | None = None,
        integration: Integration | None = None,
        multi_label: bool | None = None,
    ) -> None:
        layouts = {layer: record.layout for layer, record in cavs.records.items()}
        self.network = Network(model, cavs.layers, layouts, batch_size, multi_label=multi_label)
        self.cavs = cavs
        self.integration = integration or Integration()
        self._checked: WeakSet[Program] = WeakSet()

    def program(self, inputs: Inputs) -> Program:
        program = self.network.program(inputs)
        if program not in self._checked:
            self.cavs.require_weights(program.fingerprints())
            self._checked.add(program)
        return program

    def passes(
        self, inputs: Inputs, reading: Reading = "everything"
    ) -> Iterator[tuple[slice, Pass]]:
        self.program(inputs)
        return self.network.passes(inputs, reading)

    def stream(self, stream: Stream, images: Images, target: Any) -> Iterator[tuple[Pass, Tensor]]:
        """Passes over a whole source, each with the one class for its rows, (N, 1)."""
        for _, inputs in stream(images):
            index = self.program(inputs).head.index(target)
            for rows, result in self.passes(inputs):
                yield result, torch.full((rows.stop - rows.start, 1), index)

    def reader(self, transform: Transform | None) -> Reader:
        return Reader.for_model(self.network.twin.stem, transform)

    def maps(self, result: Pass, layer: str) -> Tensor:
        return equations.concept_maps(result.features(layer), self.cavs.at(layer))

    def gradients(
        self,
        result: Pass,
        layer: str,
        classes: Tensor,
        *,
        present: Tensor | None = None,
        place: tuple[slice, int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Eq. 5a's normalised gradients, (N, T, C, *grid), and the convergence delta, (N, T).

        With `present`, which marks the images that show any concept, whatever is bound to score
        zero is not integrated. `place` is the pass's rows within the call, and the call's size.
        """
        tail, logits = result.tail(layer), result.logits
        rows, total = place or (slice(None), 1)
        record = self.cavs.records[layer]
        baseline = self.integration.baseline(layer, record, tail.features.shape[1:], total)
        baseline = baseline[rows] if len(baseline) > 1 else baseline
        classes = classes.to(logits.device)
        path = Path(tail, torch.arange(len(logits)), baseline, logits)
        shares = None if tail.head.one_logit else equations.class_shares(path.change, classes)
        wanted = torch.ones_like(classes, dtype=torch.bool)
        if present is not None:
            wanted = present[:, None] & (wanted if shares is None else shares > 0)
        may_reduce = self.integration.may_reduce(logits.device)
        integrated = path.integrate(
            classes, wanted, self.integration.n_steps, may_reduce=may_reduce
        )
        delta = integrated.flatten(2).sum(2) - path.change.gather(1, classes)
        if not delta.isfinite().all():
            raise ValueError(
                f"The gradients at {layer!r} contain NaN or infinity ({tail.features.dtype}). "
                "Try another of the layer_baselines, or the model in float32."
            )
        return equations.normalised_gradients(integrated, shares), delta

    def attribute(
        self,
        result: Pass,
        layer: str,
        classes: Tensor,
        place: tuple[slice, int] | None = None,
        *,
        with_delta: bool = False,
    ) -> Attributed:
        maps = self.maps(result, layer)
        present = None if with_delta else maps.flatten(1).any(1)
        gradients, delta = self.gradients(result, layer, classes, present=present, place=place)
        weights = equations.channel_weights(result.features(layer), maps, self.cavs.at(layer))
        return Attributed(maps, equations.concept_attributions(maps, weights, gradients), delta)


def require_cavset(cavs: object) -> CAVSet:
    if not isinstance(cavs, CAVSet):
        raise TypeError(f"cavs must come from fit_cavs or CAVSet.load, not {type(cavs).__name__}.")
    return cavs
