"""One interface over folders, lists, tensors, data sets, loaders and generators."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from captum_vtcav.images.files import as_displayed, list_images, read_image

ImageSource = str | os.PathLike[str] | Tensor | Image.Image | Dataset[Any] | Iterable[Any]
Transform = Callable[[Image.Image], Any]

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x")
_BATCH_BYTES = 256 * 2**20
_CPU_ROWS, _GPU_ROWS = 20, 256


@dataclass(frozen=True)
class Reader:
    """Turns one item of a source into model input."""

    transform: Transform | None
    channels: int = 3
    rank: int = 2
    """The number of spatial axes, which tells one image from a batch."""
    threads: int = 0
    batch_rows: int = _CPU_ROWS

    @classmethod
    def for_model(
        cls, stem: nn.Conv1d | nn.Conv2d | nn.Conv3d | None, transform: Transform | None
    ) -> Reader:
        if stem is None:
            return cls(transform)
        reader = cls(transform, stem.in_channels, len(stem.kernel_size))
        if stem.weight.device.type == "cpu":  # decoding threads would take cores from the model
            return reader
        return replace(reader, threads=min(16, os.cpu_count() or 1), batch_rows=_GPU_ROWS)

    def __call__(self, item: Any, name: str, is_batch: bool | None = None) -> Tensor:
        """A batch, of one image unless the item held several."""
        picture = self.decode(item)
        if picture is not None:
            return self.prepare(picture, name)
        return self._as_batch(_image_of(item), name, is_batch)

    def decode(self, item: Any) -> Image.Image | None:
        """The picture of a file or PIL image; None for what is a tensor already."""
        item = _image_of(item)
        if isinstance(item, Image.Image):
            return as_displayed(item, self.channels)
        is_file = isinstance(item, str | os.PathLike)
        return read_image(Path(item), str(item), self.channels) if is_file else None

    def prepare(self, picture: Image.Image, name: str) -> Tensor:
        if self.transform is None:
            raise ValueError(
                f"{name} needs a `transform` that turns a PIL image into the model's input. "
                "Preprocessing is never guessed."
            )
        return self._as_batch(_image_of(self.transform(picture)), name, None)

    def _as_batch(self, item: Any, name: str, is_batch: bool | None) -> Tensor:
        if isinstance(item, np.ndarray):
            item = torch.tensor(np.ascontiguousarray(item))
        if not isinstance(item, Tensor) or not item.is_floating_point():
            kind = f"{item.dtype} values" if isinstance(item, Tensor) else type(item).__name__
            raise TypeError(f"{name} must become a preprocessed float tensor, but gives {kind}.")
        is_batch = item.ndim > self.rank + 1 if is_batch is None else is_batch
        return item.detach() if is_batch else item.detach()[None]


@dataclass(frozen=True)
class ImageBatch:
    images: Tensor
    positions: list[int]
    """Of each image in its source."""
    masks: Tensor | None = None
    """(N, 1, *size) in [0, 1], where only regions of the images count."""


class Images:
    """An opened source. Nothing is decoded until it is read."""

    def __init__(self, source: ImageSource, reader: Reader, label: str = "the images") -> None:
        self.reader, self.label = reader, label
        self._root: Path | None = None
        self._is_batch: bool | None = None
        items: Any = source
        if isinstance(source, str | os.PathLike):
            self._root = Path(source).expanduser()
            items = list_images(self._root)
        elif isinstance(source, Image.Image):
            items = [source]
        elif isinstance(source, DataLoader):
            self._is_batch = source.batch_sampler is not None or None
        elif isinstance(source, Tensor | np.ndarray | Dataset):
            self._is_batch = None if isinstance(source, IterableDataset) else False
        elif isinstance(source, set | frozenset):
            items = sorted(source)
        elif not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
            raise TypeError(
                f"{label.capitalize()} must be a folder, a list of paths or PIL images, a tensor, "
                f"a Dataset or a DataLoader, not {type(source).__name__}."
            )
        if isinstance(items, Sequence) and any(self._is_tensor_batch(item) for item in items):
            items = [row for item in items for row in reader(item, label)]
        self.items = items
        self.indexable = (
            isinstance(items, Sized)
            and isinstance(items, Sequence | Tensor | np.ndarray | Dataset)
            and not isinstance(items, IterableDataset)
        )
        self.count: int | None = len(items) if self.indexable else None
        self.repeatable = not isinstance(items, Iterator)
        self.shuffled = isinstance(getattr(items, "sampler", None), RandomSampler)
        if self.count == 0:
            raise self._empty()

    @property
    def is_folder(self) -> bool:
        return self._root is not None and self._root.is_dir()

    def name(self, index: int) -> str:
        item = self.items[index] if isinstance(self.items, Sequence) else None
        if not isinstance(item, str | os.PathLike):
            return f"image {index}"
        if self._root is None or not self.is_folder:
            return os.fspath(item)
        return Path(item).relative_to(self._root).as_posix()

    def read(self, index: int) -> Tensor:
        """One image of an indexable source, as a batch of one."""
        return self._read(index, self.items[index])

    def batches(self, keep: Callable[[int], bool] | None = None) -> Iterator[ImageBatch]:
        """Batches of equally sized images, in order. `keep` chooses by position."""
        # Every loader draws from the global generator, which is the user's.
        with torch.random.fork_rng(devices=[], enabled=isinstance(self.items, DataLoader)):
            rows = self._rows(keep or (lambda _: True))
            for _, run in groupby(rows, lambda row: row[1].shape):
                for first in run:
                    room = max(
                        1, min(self.reader.batch_rows, _BATCH_BYTES // max(first[1].nbytes, 1))
                    )
                    positions, images = zip(first, *islice(run, room - 1), strict=True)  # noqa: B031
                    yield ImageBatch(torch.stack(images), list(positions))

    def _rows(self, keep: Callable[[int], bool]) -> Iterator[tuple[int, Tensor]]:
        if self.count is not None:
            indices = [index for index in range(self.count) if keep(index)]
            for index, batch in zip(indices, self._read_ahead(indices), strict=True):
                yield index, batch[0]
            return
        position = 0
        for item in self.items:
            for image in self._read(position, item):
                if keep(position):
                    yield position, image
                position += 1
        if position == 0:
            raise self._empty()

    def _read_ahead(self, indices: list[int]) -> Iterator[Tensor]:
        if not self.reader.threads or not isinstance(self.items, Sequence):
            yield from map(self.read, indices)
            return
        with ThreadPoolExecutor(self.reader.threads) as pool:
            ready: Iterator[Tensor] = iter(())
            for start in range(0, len(indices), self.reader.batch_rows):
                upcoming = pool.map(self.read, indices[start : start + self.reader.batch_rows])
                yield from ready
                ready = upcoming
            yield from ready

    def _read(self, index: int, item: Any) -> Tensor:
        return self.reader(item, f"{self.name(index)} of {self.label}", self._is_batch)

    def _is_tensor_batch(self, item: Any) -> bool:
        image = _image_of(item)
        return isinstance(image, Tensor | np.ndarray) and image.ndim > self.reader.rank + 1

    def _empty(self) -> ValueError:
        return ValueError(f"There are no images in {self.label}.")


def digest(image: Tensor) -> int:
    """Tells images apart by their values."""
    data = image.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    middle = len(data) // 2
    return zlib.crc32(data[:middle]) << 32 | zlib.crc32(data[middle:], 1)


def _image_of(item: Any) -> Any:
    """The image in an `(image, label)` pair or a dict."""
    if isinstance(item, Mapping):
        keys = [key for key in _IMAGE_KEYS if key in item] or [
            key
            for key, value in item.items()
            if isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 3
        ]
        if not keys or (len(keys) > 1 and keys[0] not in _IMAGE_KEYS):
            raise ValueError(f"Cannot tell which of {list(item)} is the image: call it 'image'.")
        return _image_of(item[keys[0]])
    return _image_of(item[0]) if isinstance(item, tuple | list) and item else item
