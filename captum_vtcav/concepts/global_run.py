"""Scoring a stream of images for one class."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.explanations import GlobalExplanation
from captum_vtcav.concepts.journal import Entry, Journal
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.images.sources import ImageBatch, Images, digest
from captum_vtcav.model.classes import Classes, ClassNames
from captum_vtcav.model.fingerprint import fingerprint
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Program
from captum_vtcav.model.tape import substitute


class GlobalRun:
    """Scores batches for one class, and skips what a checkpoint already holds."""

    def __init__(
        self,
        scorer: Scorer,
        first: Inputs,
        target: Any,
        class_names: ClassNames,
        checkpoint: str | os.PathLike[str] | None = None,
        extra: Any = None,
    ) -> None:
        self._scorer = scorer
        program = scorer.program(first)
        classes = Classes(program.head, class_names)
        self._target = classes.index(target)
        depths = [site.call.end_op for site in program.sites.values()]
        self.description = self._target, classes.names[self._target], depths.index(max(depths))
        self._journal = None if checkpoint is None else self._open(checkpoint, program, extra)

    def score(self, batch: ImageBatch, inputs: Inputs, source: Images) -> Iterator[list[Entry]]:
        journal, scorer = self._journal, self._scorer
        pixels = batch.images.cpu() if journal else batch.images
        todo = [
            (row, position, digest(pixels[row]) if journal else 0)
            for row, position in enumerate(batch.positions)
        ]
        if journal:
            done = {p for _, p, key in todo if journal.has(p, key, source.name(p))}
            yield [journal.entries[position] for position in done]
            todo = [item for item in todo if item[1] not in done]
            if not todo:
                return
            inputs = inputs[torch.tensor([row for row, _, _ in todo])]
        for rows, result in scorer.passes(inputs):
            classes = torch.full((len(result.logits), 1), self._target)
            parts = [scorer.attribute(result, layer, classes) for layer in scorer.cavs.layers]
            columns = (
                result.logits.argmax(1).tolist(),
                torch.stack([part.scores[..., 0] for part in parts], 1).tolist(),
                torch.stack([part.maps.flatten(2).amax(2) for part in parts], 1).tolist(),
            )
            entries = [
                Entry(*item[1:], *rest) for item, *rest in zip(todo[rows], *columns, strict=True)
            ]
            if journal:
                journal.append(entries)
            yield entries

    def _open(self, folder: str | os.PathLike[str], program: Program, extra: Any) -> Journal:
        cavs, integration = self._scorer.cavs, self._scorer.integration
        baselines = [
            integration.baseline(
                k, cavs.records[k], torch.Size((s.grid.channels, *s.grid.shape)), 1
            )
            for k, s in program.sites.items()
        ]
        settings = {
            "target": self._target,
            "layers": cavs.layers,
            "concepts": cavs.concepts,
            "CAVs": [
                [digest(cav.direction), cav.lower, cav.upper, cav.normalisation]
                for layer in cavs.layers
                for cav in cavs.at(layer)
            ],
            "n_steps": integration.n_steps and int(integration.n_steps),
            "layer_baselines": [digest(baseline) for baseline in baselines],
            "additional_forward_args": repr(substitute(extra, Tensor, digest)),
        }
        return Journal(Path(folder).expanduser(), fingerprint(program.tape.weights), settings)


def summarise(
    entries: Sequence[Entry],
    source: Images,
    cavs: CAVSet,
    description: tuple[int, str, int],
    min_presence: float | None,
) -> GlobalExplanation:
    target, class_name, deepest = description
    presence = torch.tensor([entry.presence for entry in entries])
    return GlobalExplanation(
        scores=torch.tensor([entry.scores for entry in entries]),
        presence=presence,
        kept=presence[:, deepest] >= (min_presence or 0),
        predictions=torch.tensor([entry.prediction for entry in entries]),
        names=[source.name(entry.position) for entry in entries],
        target=target,
        class_name=class_name,
        layers=cavs.layers,
        concepts=cavs.concepts,
    )
