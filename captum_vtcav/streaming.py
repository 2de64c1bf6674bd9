"""Feed an image source to a model, whole or as this process's share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed

from captum_vtcav.images.sources import ImageBatch, Images
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.tape import leaves
from captum_vtcav.results import progress_bar

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """Every `size`th image from `rank` on."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool) -> Shard:
        if not distributed:
            return cls()
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            raise ValueError("distributed=True needs torch.distributed.init_process_group() first.")
        return cls(torch.distributed.get_rank(), torch.distributed.get_world_size())

    def gather(self, part: T) -> list[T]:
        """The part of each process, for all of them."""
        parts = [part] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(parts, part)
        return parts


@dataclass(frozen=True)
class Stream:
    """How one call reads its sources."""

    extra: Any = None
    """`additional_forward_args`, the same for every image."""
    progress: bool = True
    shard: Shard = Shard()

    def __post_init__(self) -> None:
        if any(t.ndim and len(t) != 1 for t in leaves(self.extra, torch.Tensor)):
            raise ValueError(
                "With an image source, every image gets the same additional_forward_args: "
                "give each tensor a first axis of length 1."
            )

    def __call__(self, images: Images) -> Iterator[tuple[ImageBatch, Inputs]]:
        shard = self.shard
        if shard.size > 1 and images.shuffled:
            raise ValueError(f"To be shared out, {images.label} must not be shuffled.")

        def keep(position: int) -> bool:
            return position % shard.size == shard.rank

        total = images.count and sum(map(keep, range(images.count)))
        with progress_bar(images.label, total, self.progress and shard.rank == 0) as bar:
            for batch in images.batches(keep):
                yield batch, Inputs.of(batch.images, self.extra, _row_names(images, batch))
                bar.update(len(batch.images))


def _row_names(images: Images, batch: ImageBatch) -> Callable[[int], str]:
    return lambda row: f"Row {batch.positions[row]} of {images.label}"
