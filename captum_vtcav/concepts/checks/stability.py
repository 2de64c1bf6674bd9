"""Do I have enough examples? (Appendix G of the Visual-TCAV paper.)"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_vtcav.concepts.cav import CAV, Normalisation
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.fitting import Source, check_normalisation, layer_records, open_source
from captum_vtcav.concepts.population import Population
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.inputs import isolated
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.network import Network
from captum_vtcav.model.twin import Layer, Model
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.plots.checks import stability_figure
from captum_vtcav.results import Displayed, frame
from captum_vtcav.streaming import Stream

if TYPE_CHECKING:
    import pandas as pd

TOLERANCE = 0.01
_MIN_EXAMPLES = 6


@dataclass(frozen=True, eq=False)
class Trials:
    counts: list[int]
    cosine: Tensor
    """(counts, repeats), with the CAV of all examples."""
    attribution: Tensor
    """(counts, repeats), the mean over the explained images."""


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Displayed):
    reference: float
    """The attribution with all examples."""
    n_examples: int
    fewer: Trials
    """With random subsets of the examples."""
    noisier: Trials
    """With all examples, and some negatives added to them."""

    @property
    def error(self) -> Tensor:
        """For each subset size, the mean absolute difference from `reference`."""
        return (self.fewer.attribution - self.reference).abs().mean(1)

    @property
    def expected_error(self) -> float:
        """How far `reference` is likely to be from the attribution with unlimited examples.

        A subset of n among N differs from the whole by c sqrt(1/n - 1/N), and the whole from the
        limit by c sqrt(1/N). c is taken from the larger half of the subset sizes.
        """
        sizes = torch.tensor(self.fewer.counts)
        constants = self.error / (1 / sizes - 1 / self.n_examples).sqrt()
        return float(constants[len(sizes) // 2 :].mean() / self.n_examples**0.5)

    @property
    def verdict(self) -> str:
        error = self.expected_error
        needed = round(self.n_examples * (error / TOLERANCE) ** 2)
        advice = "enough" if error <= TOLERANCE else f"about {needed} would do"
        return (
            f"With {self.n_examples} examples the attribution is {self.reference:.3f} "
            f"± {error:.3f}: {advice} for ± {TOLERANCE}."
        )

    def plot(self) -> Plot:
        panels = {
            label: (trials.counts, trials.cosine.numpy(), trials.attribution.numpy())
            for label, trials in (
                ("examples used", self.fewer),
                ("random images added", self.noisier),
            )
        }
        return stability_figure(panels, self.reference, TOLERANCE, self.verdict)

    def to_frame(self) -> pd.DataFrame:
        return frame(
            [
                {
                    "change": change,
                    "images": count,
                    "cosine": float(cosine.mean()),
                    "attribution": float(attribution.mean()),
                    "error": float((attribution - self.reference).abs().mean()),
                }
                for change, t in (("examples used", self.fewer), ("random added", self.noisier))
                for count, cosine, attribution in zip(
                    t.counts, t.cosine, t.attribution, strict=True
                )
            ]
        )

    def _headline(self) -> str:
        return self.verdict

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["change", "images"])


@isolated
def concept_stability(
    model: Model,
    layer: Layer,
    examples: Source,
    negatives: Source,
    images: ImageSource,
    target: Any = None,
    transform: Transform | None = None,
    *,
    sizes: Sequence[int] | None = None,
    added: Sequence[int] | None = None,
    repeats: int = 50,
    normalisation: Normalisation = "chmean",
    seed: int = 0,
    additional_forward_args: Any = None,
    layout: Layout | None = None,
    progress: bool = True,
) -> Stability:
    """Refit one concept many times, and compare its CAV and its attribution over `images`.

    All refits share one pass over each source.

    Args:
        sizes: Numbers of examples to draw. By default up to five, from a tenth to three quarters.
        added: Numbers of negatives to mix in. By default up to as many as there are examples.
    """
    check_normalisation(normalisation)
    network, stream = Network(model, [layer], layout), Stream(additional_forward_args, progress)
    reader, (name,) = Reader.for_model(network.twin.stem, transform), network.layers
    own, other = (
        open_source(examples, reader, "the examples"),
        open_source(negatives, reader, "the negatives"),
    )
    explained = Images(images, reader)
    with (
        closing(Population(network, other, stream, negative=True, keep="features")) as background,
        closing(Population(network, own, stream, negative=False, keep="features")) as positives,
    ):
        counts = positives.summary.count, background.summary.count
        sizes, added = _counts(sizes, added, repeats, *counts)
        members = _memberships(sizes, added, repeats, seed, *counts)
        trials = _refit(positives, background, name, members, normalisation)
    names = [str(index) for index in range(len(trials))]
    cavs = CAVSet(
        {(name, trial): cav for trial, cav in zip(names, trials, strict=True)},
        layer_records(network, [background.summary]),
        dict.fromkeys(names, torch.empty(0)),
    )
    scorer = Scorer(model, cavs)
    passes = scorer.stream(stream, explained, target)
    scores = torch.cat([scorer.attribute(r, name, classes).scores[..., 0] for r, classes in passes])
    attribution = scores.mean(0).cpu()
    directions = torch.stack([cav.direction for cav in trials])
    cosine = torch.cosine_similarity(directions, directions[:1])
    tables = [
        v[1:].view(-1, repeats).split([len(sizes), len(added)]) for v in (cosine, attribution)
    ]
    fewer, noisier = (
        Trials(list(c), *rest) for c, *rest in zip((sizes, added), *tables, strict=True)
    )
    return Stability(float(attribution[0]), counts[0], fewer, noisier)


def _counts(
    sizes: Sequence[int] | None, added: Sequence[int] | None, repeats: int, own: int, other: int
) -> tuple[list[int], list[int]]:
    if own < _MIN_EXAMPLES or repeats < 2:
        raise ValueError(
            f"A stability check needs at least {_MIN_EXAMPLES} examples and 2 repeats, "
            f"not {own} and {repeats}."
        )
    sizes = sizes or [max(2, round(own * share)) for share in (1 / 12, 1 / 6, 1 / 3, 1 / 2, 3 / 4)]
    added = added or [min(other, round(own * share)) for share in (1 / 6, 1 / 3, 2 / 3, 1)]
    if not all(0 < size < own for size in sizes) or not all(0 < more <= other for more in added):
        raise ValueError(f"sizes must lie from 1 to {own - 1}, and added from 1 to {other}.")
    return sorted(set(sizes)), sorted(set(added))


def _memberships(
    sizes: list[int], added: list[int], repeats: int, seed: int, own: int, other: int
) -> Tensor:
    """(trials, examples + negatives): the images that count as examples. The first is the whole."""
    generator = torch.Generator().manual_seed(seed)
    plan = [(own, 0), *((s, 0) for s in sizes for _ in range(repeats))]
    plan += [(own, more) for more in added for _ in range(repeats)]

    def draw(count: int, total: int) -> Tensor:
        return torch.randperm(total, generator=generator) < count

    return torch.stack([torch.cat([draw(size, own), draw(more, other)]) for size, more in plan])


def _refit(
    examples: Population,
    negatives: Population,
    layer: str,
    members: Tensor,
    statistic: Normalisation,
) -> list[CAV]:
    pooled = torch.cat([examples.pooled(layer), negatives.pooled(layer)]).float()
    means = members.float() @ pooled / members.sum(1, keepdim=True)
    directions = means - negatives.summary.mean(layer).float()
    own, other = (p.levels({layer: directions}, statistic)[layer] for p in (examples, negatives))
    upper = torch.cat([own, other]).where(members.T, torch.nan).nanquantile(0.5, 0)
    bounds = zip(other.quantile(0.5, 0).tolist(), upper.tolist(), strict=True)
    return [
        CAV(direction, *bound, None, None, statistic, 0.0, int(row.sum()), len(other))
        for direction, bound, row in zip(directions, bounds, members, strict=True)
    ]
