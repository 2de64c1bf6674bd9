"""The dashboard's images: those it was given, read on demand, and those uploaded."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, default_collate

from captum_vtcav.images.files import read_image
from captum_vtcav.images.sources import Images, ImageSource, Reader

Labels = Sequence[Any] | Mapping[str, Any] | Tensor | np.ndarray | None

MAX_STREAMED = 1000


class Gallery:
    def __init__(self, source: ImageSource, reader: Reader, labels: Labels) -> None:
        self._reader = reader
        self._uploads: list[tuple[str, Tensor]] = []
        self._images: Images | None = None
        self.problem = ""
        """Why there are no images, if there are none."""
        try:
            self._images = _indexable(source, reader)
        except (ValueError, OSError) as error:
            self.problem = f"{error} Upload one to begin."
        self._given = (self._images.count or 0) if self._images else 0
        self.labels = self._per_image(labels) if self._given else None

    def __len__(self) -> int:
        return self._given + len(self._uploads)

    def name(self, index: int) -> str:
        if self._images is None or index >= self._given:
            return self._uploads[index - self._given][0]
        return self._images.name(index)

    def short_name(self, index: int) -> str:
        return PurePath(self.name(index)).name

    def read(self, index: int) -> Tensor:
        """A batch of one."""
        if self._images is None or index >= self._given:
            return self._uploads[index - self._given][1]
        return self._images.read(index)

    def label(self, index: int) -> Any:
        return self.labels[index] if self.labels and index < self._given else None

    def upload(self, name: str, content: bytes) -> int:
        picture = read_image(io.BytesIO(content), name, self._reader.channels)
        self._uploads.append((name, self._reader.prepare(picture, name)))
        self.problem = ""
        return len(self) - 1

    def _per_image(self, labels: Labels) -> list[Any] | None:
        if labels is None:
            return None
        if isinstance(labels, Mapping):
            names = [self.name(index) for index in range(self._given)]
            if unknown := set(labels) - set(names):
                raise ValueError(
                    f"labels names {min(unknown)!r}, but images are named like {names[0]!r}."
                )
            return [labels.get(name) for name in names]
        if len(labels) != self._given:
            raise ValueError(f"Got {len(labels)} labels for {self._given} images.")
        return labels.tolist() if isinstance(labels, Tensor | np.ndarray) else list(labels)


def _indexable(source: ImageSource, reader: Reader) -> Images:
    if (
        isinstance(source, DataLoader)
        and isinstance(source.sampler, SequentialSampler | RandomSampler)
        and source.collate_fn is default_collate
        and source.batch_size is not None
    ):
        source = source.dataset
    images = Images(source, reader, "the dashboard's source")
    if images.indexable:
        return images
    rows = list(islice((row for b in images.batches() for row in b.images), MAX_STREAMED + 1))
    if len(rows) > MAX_STREAMED:
        raise ValueError(
            f"A stream is held in memory, up to {MAX_STREAMED} images. "
            "For more, give a folder, a list or a Dataset."
        )
    return Images(rows, reader)
