"""The CAVs of some concepts at some layers of one model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from captum_vtcav.concepts import storage
from captum_vtcav.concepts.cav import CAV, LayerRecord
from captum_vtcav.model.fingerprint import same_weights
from captum_vtcav.results import Displayed, frame

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")

_DUPLICATE_COSINE = 0.9


class CAVSet(Displayed):
    """Made by `fit_cavs` or `load`. Index it as `cavs[layer, concept]`. It never changes."""

    def __init__(
        self,
        cavs: Mapping[tuple[str, str], CAV],
        records: Mapping[str, LayerRecord],
        examples: Mapping[str, Tensor],
    ) -> None:
        self._cavs = dict(cavs)
        self.records = dict(records)
        self.examples = dict(examples)
        """A few thumbnails of each concept, (n, height, width, 3) in uint8."""

    @property
    def layers(self) -> list[str]:
        return list(self.records)

    @property
    def concepts(self) -> list[str]:
        return list(self.examples)

    def __getitem__(self, key: tuple[str, str]) -> CAV:
        if key not in self._cavs:
            raise KeyError(
                f"No CAV for {key!r}. Use cavs[layer, concept], with a layer of {self.layers} "
                f"and a concept of {self.concepts}."
            )
        return self._cavs[key]

    def at(self, layer: str) -> list[CAV]:
        return [self[layer, concept] for concept in self.concepts]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. If that fails, an earlier file of this name stays whole."""
        storage.save(Path(path).expanduser(), self._cavs, self.records, self.examples)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> CAVSet:
        return cls(*storage.load(Path(path).expanduser()))

    def select(
        self, layers: Sequence[str] | None = None, concepts: Sequence[str] | None = None
    ) -> CAVSet:
        """Only these layers and concepts, in the order given."""
        records = _pick(self.records, layers, "layer")
        examples = _pick(self.examples, concepts, "concept")
        cavs = {(layer, name): self[layer, name] for layer in records for name in examples}
        return CAVSet(cavs, records, examples)

    def rename(self, names: Mapping[str, str]) -> CAVSet:
        """The same CAVs, with concepts renamed from each key to its value."""
        _pick(self.examples, list(names) or None, "concept")
        new = {old: names.get(old, old) for old in self.concepts}
        check_concept_names(list(new.values()))
        cavs = {(layer, new[old]): cav for (layer, old), cav in self._cavs.items()}
        return CAVSet(cavs, self.records, {new[old]: self.examples[old] for old in new})

    def merge(self, other: CAVSet) -> CAVSet:
        """The concepts of both sets. The mean and random baselines stay those of this one."""
        if set(self.layers) != set(other.layers):
            raise ValueError(
                f"Only sets with the same layers merge, not {self.layers} and {other.layers}. "
                "Narrow one with select(layers=...)."
            )
        for layer, record in self.records.items():
            if not same_weights(record.fingerprint, other.records[layer].fingerprint):
                raise ValueError(f"The two sets were fitted on other weights up to {layer!r}.")
        check_concept_names(self.concepts + other.concepts)
        return CAVSet(self._cavs | other._cavs, self.records, self.examples | other.examples)

    def require_weights(self, fingerprints: Mapping[str, Tensor]) -> None:
        for layer, current in fingerprints.items():
            if not same_weights(self.records[layer].fingerprint, current):
                raise ValueError(
                    f"These CAVs were fitted on a model with other weights up to layer {layer!r}. "
                    "Fit them again on this model."
                )

    def near_duplicates(self, layer: str) -> list[tuple[str, str, float]]:
        """The pairs of concepts that this layer hardly tells apart, with their cosine."""
        unit = torch.nn.functional.normalize(torch.stack([c.direction for c in self.at(layer)]))
        cosines, names = (unit @ unit.T).tolist(), self.concepts
        pairs = combinations(range(len(names)), 2)
        similar = ((names[i], names[j], cosines[i][j]) for i, j in pairs)
        return [pair for pair in similar if pair[2] > _DUPLICATE_COSINE]

    def flags(self, layer: str) -> dict[str, str]:
        """For each concept, the reasons to doubt it at this layer, or an empty string."""
        found = {concept: [self[layer, concept].weakness] for concept in self.concepts}
        for first, second, _ in self.near_duplicates(layer):
            found[first].append(f"near-duplicate of {second}")
            found[second].append(f"near-duplicate of {first}")
        return {concept: "; ".join(filter(None, reasons)) for concept, reasons in found.items()}

    def to_frame(self) -> pd.DataFrame:
        fields = "lower", "upper", "auc", "p_value", "n_examples", "n_negatives"
        return frame(
            [
                {"layer": layer, "concept": concept}
                | {name: getattr(self[layer, concept], name) for name in fields}
                | {"flag": flag}
                for layer in self.layers
                for concept, flag in self.flags(layer).items()
            ]
        )

    def _headline(self) -> str:
        return f"CAVSet: {len(self.concepts)} concept(s) at {len(self.layers)} layer(s)"

    def _table(self) -> pd.DataFrame:
        return self.to_frame().set_index(["layer", "concept"])


def check_concept_names(names: Sequence[object]) -> None:
    if not names:
        raise ValueError("Give at least one concept.")
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"A concept's name is a non-empty string, not {name!r}.")
        if name in names[:index]:
            raise ValueError(f"The concept name {name!r} is used twice.")


def _pick(items: Mapping[str, T], names: Sequence[str] | None, kind: str) -> dict[str, T]:
    if names is None:
        return dict(items)
    names = [names] if isinstance(names, str) else names
    unknown = [name for name in names if name not in items]
    if unknown or not names:
        problem = f"no {kind} {unknown[0]!r}" if unknown else f"to keep at least one {kind}"
        raise ValueError(f"The CAVs have {problem}. They have: {', '.join(items)}.")
    return {name: items[name] for name in names}
