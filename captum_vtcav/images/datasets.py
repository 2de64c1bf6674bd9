"""Ready-made concepts and negatives, through torchvision's data sets."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, Subset


def dtd_textures(
    root: str | os.PathLike[str], names: Sequence[str] | None = None, *, download: bool = False
) -> dict[str, list[Path]]:
    """The 47 concepts of the Describable Textures Dataset (Cimpoi et al., 2014), 120 images each.

    Args:
        root: Where torchvision keeps its data sets.
        names: Such as "striped" or "dotted". By default all.
        download: Fetch the data set if it is missing. It is for research use.
    """
    from torchvision.datasets import DTD

    files: dict[str, list[Path]] = {}
    for split in "train", "val", "test":
        part = DTD(root, split, download=download, loader=Path)
        for file, label in (part[index] for index in range(len(part))):
            files.setdefault(part.classes[label], []).append(file)
    names = [names] if isinstance(names, str) else sorted(files) if names is None else names
    if unknown := [name for name in names if name not in files]:
        raise ValueError(f"DTD has no texture {unknown[0]!r}. It has: {', '.join(sorted(files))}.")
    return {name: sorted(files[name]) for name in names}


def random_negatives(
    root: str | os.PathLike[str], count: int = 500, *, seed: int = 0, download: bool = False
) -> Dataset[Any]:
    """A seeded draw of photos from Caltech-256 (Griffin, Holub and Perona, 2007)."""
    from torchvision.datasets import Caltech256

    photos = Caltech256(os.fspath(root), download=download)
    if not 0 < count <= len(photos):
        raise ValueError(f"count must lie from 1 to {len(photos)}, not at {count}.")
    return Subset(photos, sorted(random.Random(seed).sample(range(len(photos)), count)))
