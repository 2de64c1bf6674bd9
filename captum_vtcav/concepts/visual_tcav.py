"""Local and global explanations over all layers and concepts of a set."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.concepts.baselines import Integration, LayerBaselines
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.explanations import GlobalExplanation, LocalExplanation
from captum_vtcav.concepts.global_run import GlobalRun, summarise
from captum_vtcav.concepts.journal import Entry
from captum_vtcav.concepts.scoring import Scorer, require_cavset
from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.classes import Classes, ClassNames
from captum_vtcav.model.inputs import Inputs, isolated
from captum_vtcav.model.twin import Model
from captum_vtcav.streaming import Shard, Stream

_TOP_CLASSES = 3


class VisualTCAV:
    """Visual-TCAV (De Santis et al.) for every layer and concept of `cavs`.

    Args:
        class_names: By class index. With them, a target may be a name.
        multi_label: As for `ROADMetric`. It changes the probabilities shown, and no score.
        reduced_precision: As for `ConceptAttribution`.

    Example:
        >>> vtcav = VisualTCAV(model, cavs, class_names=names)
        >>> vtcav.explain(x).plot()
        >>> vtcav.explain_global("data/zebra", target="zebra", transform=transform).plot()
    """

    def __init__(
        self,
        model: Model,
        cavs: CAVSet,
        class_names: ClassNames = None,
        *,
        multi_label: bool | None = None,
        reduced_precision: bool | None = None,
    ) -> None:
        self.model, self.cavs, self.class_names = model, require_cavset(cavs), class_names
        self.multi_label, self.reduced_precision = multi_label, reduced_precision

    @isolated
    def explain(
        self,
        inputs: ImageSource,
        targets: Any = None,
        additional_forward_args: Any = None,
        n_steps: int | None = None,
        *,
        transform: Transform | None = None,
        layers: Sequence[str] | None = None,
        layer_baselines: LayerBaselines = "zero",
        internal_batch_size: int | None = None,
        seed: int = 0,
    ) -> LocalExplanation:
        """Maps and attributions for a batch, or for a few equally sized images of any source.

        Args:
            targets: Class indices or names for all images, or a list of them per image.
                `None` takes each image's top three.
        """
        integration = Integration(n_steps, layer_baselines, seed, self.reduced_precision)
        scorer = Scorer(
            self.model, self.cavs.select(layers), internal_batch_size, integration, self.multi_label
        )
        cavs, reader = scorer.cavs, scorer.reader(transform)
        batch = Inputs.of(_tensors(inputs, reader), additional_forward_args)
        head = scorer.program(batch).head
        classes = Classes(head, self.class_names)
        named = None if targets is None else _named_targets(targets, classes, len(batch))
        chosen, chances, parts = [], [], []
        for rows, result in scorer.passes(batch):
            top = result.logits.topk(min(_TOP_CLASSES, head.n_classes)).indices
            chosen.append(top.cpu() if named is None else named[rows])
            chances.append(head.probabilities(result.logits).cpu().gather(1, chosen[-1]))
            place = rows, len(batch)
            parts.append([scorer.attribute(result, k, chosen[-1], place) for k in cavs.layers])
        by_layer = dict(zip(cavs.layers, zip(*parts, strict=True), strict=True))
        attributions = {
            k: torch.cat([p.attributions for p in v]).cpu() for k, v in by_layer.items()
        }
        return LocalExplanation(
            scores=torch.stack(
                [summands.flatten(3).sum(3) for summands in attributions.values()], 1
            ),
            maps={k: torch.cat([part.maps for part in v]).cpu() for k, v in by_layer.items()},
            attributions=attributions,
            targets=torch.cat(chosen),
            probabilities=torch.cat(chances),
            class_names=[[classes.names[i] for i in row] for row in torch.cat(chosen).tolist()],
            layers=cavs.layers,
            concepts=cavs.concepts,
            separated=torch.tensor([[cav.separates for cav in cavs.at(k)] for k in cavs.layers]),
            images=batch.images.clone(),
            transform=transform,
        )

    @isolated
    def explain_global(
        self,
        images: ImageSource,
        target: Any = None,
        transform: Transform | None = None,
        *,
        layers: Sequence[str] | None = None,
        min_presence: float | None = None,
        additional_forward_args: Any = None,
        n_steps: int | None = None,
        layer_baselines: LayerBaselines = "zero",
        internal_batch_size: int | None = None,
        seed: int = 0,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> GlobalExplanation:
        """Each concept's attribution to one class, for each image of a source and on average.

        Args:
            min_presence: Average a concept only over the images in which its map at the deepest
                layer peaks at this level or above, such as 0.5 (section 4.3).
            checkpoint: A folder for the scores as they come. The same call resumes from it.
            distributed: Share the images out among the processes of `torch.distributed`.
        """
        if min_presence is not None and not 0 <= min_presence <= 1:
            raise ValueError(f"min_presence lies between 0 and 1, not at {min_presence}.")
        integration = Integration(n_steps, layer_baselines, seed, self.reduced_precision)
        scorer = Scorer(
            self.model, self.cavs.select(layers), internal_batch_size, integration, self.multi_label
        )
        source = Images(images, scorer.reader(transform))
        stream = Stream(additional_forward_args, progress, Shard.of(distributed))
        entries: list[Entry] = []
        run = None
        for batch, inputs in stream(source):
            run = run or GlobalRun(
                scorer, inputs, target, self.class_names, checkpoint, stream.extra
            )
            for scored in run.score(batch, inputs, source):
                entries += scored
        parts = stream.shard.gather((entries, run and run.description))
        entries = sorted((e for part, _ in parts for e in part), key=lambda entry: entry.position)
        description = next(description for _, description in parts if description)
        return summarise(entries, source, scorer.cavs, description, min_presence)


def _tensors(inputs: ImageSource, reader: Reader) -> Tensor | tuple[Tensor, ...]:
    if isinstance(inputs, Tensor):
        return inputs
    if isinstance(inputs, tuple) and inputs and isinstance(inputs[0], Tensor):
        return inputs
    batches = [batch.images for batch in Images(inputs, reader).batches()]
    if len({batch.shape[1:] for batch in batches}) > 1:
        raise ValueError("The images differ in size. Explain them one by one, or crop them alike.")
    return torch.cat(batches)


def _named_targets(targets: Any, classes: Classes, n_images: int) -> Tensor:
    """(N, T)"""
    targets = targets.tolist() if isinstance(targets, Tensor | np.ndarray) else targets
    if isinstance(targets, str | Mapping) or not isinstance(targets, Sequence):
        targets = [targets]
    rows = targets if targets and isinstance(targets[0], list) else [targets] * n_images
    if len(rows) != n_images or len({len(row) for row in rows}) != 1 or not rows[0]:
        raise ValueError(
            f"targets is one or more classes, or an equally long list of them for each of the "
            f"{n_images} image(s)."
        )
    return torch.tensor([[classes.index(target) for target in row] for row in rows])
