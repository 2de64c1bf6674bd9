"""Features of a set of images, kept so that reading them again needs no second model pass."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from captum_vtcav.model.batching import memory_budget

MEMORY_BYTES = 128 * 2**20
DISK_BYTES = 8 * 2**30

Features = dict[str, Tensor]


class ActivationStore:
    """In memory, then in a temporary file. Past that it gives up, if the images can be reread."""

    def __init__(self, *, may_give_up: bool) -> None:
        self.complete = True
        self._may_give_up = may_give_up
        self._held: list[Features] = []
        self._room: int | None = None
        self._file: IO[bytes] | None = None
        self._spilled: list[dict[str, tuple[torch.Size, torch.dtype, torch.device]]] = []
        self._disk_room = min(DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)

    def add(self, features: Features) -> None:
        size = sum(tensor.nbytes for tensor in features.values())
        if self._room is None:
            device = next(iter(features.values())).device
            self._room = MEMORY_BYTES if device.type == "cpu" else memory_budget(device)
        self._room -= size
        if self._room >= 0:
            self._held.append(features)
        elif self._may_give_up and -self._room > self._disk_room:
            self.close()
        else:
            self._spill(features)

    def __iter__(self) -> Iterator[Features]:
        yield from self._held
        if self._file is None:
            return
        self._file.seek(0)
        for chunk in self._spilled:
            features = {}
            for layer, (shape, dtype, device) in chunk.items():
                tensor = torch.empty(shape, dtype=dtype)
                self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
                features[layer] = tensor.to(device).movedim(-1, 1)
            yield features

    def close(self) -> None:
        self.complete = False
        self._held.clear()
        if self._file is not None:
            self._file.close()
            self._file = None

    def _spill(self, features: Features) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        # Channels last is how they already lie in memory.
        stored = {layer: tensor.movedim(1, -1).contiguous() for layer, tensor in features.items()}
        self._spilled.append({layer: (t.shape, t.dtype, t.device) for layer, t in stored.items()})
        for tensor in stored.values():
            self._file.write(_bytes(tensor.cpu()))


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
