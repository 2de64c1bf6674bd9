"""Per-image scores on disk as they come, so that a long global run can resume."""

from __future__ import annotations

import json
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from captum_vtcav.model.fingerprint import same_weights
from captum_vtcav.writing import write_atomically

FORMAT, VERSION = "captum-vtcav-scores", 1


@dataclass(frozen=True)
class Entry:
    position: int
    digest: int
    prediction: int
    scores: list[list[float]]
    presence: list[list[float]]


class Journal:
    """A folder of JSON Lines files: one per process and run, so none is ever written twice."""

    def __init__(self, folder: Path, weights: Tensor, settings: dict[str, Any]) -> None:
        self.entries: dict[int, Entry] = {}
        self._folder = folder
        for file in sorted(folder.glob("scores-*.jsonl")):
            self._read(file, weights, settings)
        header = {"format": FORMAT, "version": VERSION, "weights": weights.tolist()}
        self._header = json.dumps(header | {"settings": settings}) + "\n"
        self._file = folder / f"scores-{uuid.uuid4().hex}.jsonl"

    def has(self, position: int, digest: int, name: str) -> bool:
        entry = self.entries.get(position)
        if entry is not None and entry.digest != digest:
            raise self._refusal(f"other images or another transform ({name} differs)")
        return entry is not None

    def append(self, entries: list[Entry]) -> None:
        if not self._file.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file, self._header.encode())
        with self._file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(asdict(entry)) + "\n" for entry in entries)

    def _read(self, file: Path, weights: Tensor, settings: dict[str, Any]) -> None:
        # What follows the last line break is a write that was cut short.
        lines = file.read_bytes().split(b"\n")[:-1]
        try:
            header, *rows = map(json.loads, lines)
            kind, stored = (header["format"], header["version"]), header["settings"]
            entries = [Entry(**row) for row in rows] if kind == (FORMAT, VERSION) else []
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"The checkpoint file {file} is damaged: {error}") from error
        if kind != (FORMAT, VERSION):
            raise self._refusal(f"another format, {kind}")
        if not same_weights(torch.tensor(header["weights"]).view(-1, weights.shape[1]), weights):
            raise self._refusal("another model")
        if changed := [name for name, value in settings.items() if stored.get(name) != value]:
            raise self._refusal(f"other {' and '.join(changed)}")
        self.entries |= {entry.position: entry for entry in entries}

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"The checkpoint {self._folder} is of a run with {cause}.")
