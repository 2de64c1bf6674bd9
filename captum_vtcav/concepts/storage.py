"""The CAV file: safetensors, with a JSON description and a checksum. See docs/file-format.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from captum_vtcav.concepts.cav import CAV, LayerRecord
from captum_vtcav.model.layout import Layout
from captum_vtcav.writing import write_atomically

FORMAT, VERSION = "captum-vtcav-cavs", 1
MAX_BYTES = 2**31

Contents = tuple[dict[tuple[str, str], CAV], dict[str, LayerRecord], dict[str, Tensor]]

_RECORD_TENSORS = "fingerprint", "mean", "deviation"


def save(
    path: Path,
    cavs: Mapping[tuple[str, str], CAV],
    records: Mapping[str, LayerRecord],
    examples: Mapping[str, Tensor],
) -> None:
    tensors = {f"examples/{index}": images for index, images in enumerate(examples.values())}
    layers = []
    for index, (layer, record) in enumerate(records.items()):
        column = [cavs[layer, concept] for concept in examples]
        tensors[f"directions/{index}"] = torch.stack([cav.direction for cav in column])
        tensors |= {f"{name}/{index}": getattr(record, name) for name in _RECORD_TENSORS}
        layers.append(
            {
                "name": layer,
                "layout": asdict(record.layout),
                "non_negative": record.non_negative,
                "cavs": [{k: v for k, v in vars(c).items() if k != "direction"} for c in column],
            }
        )
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    description = json.dumps({"concepts": list(examples), "layers": layers})
    metadata = {"format": FORMAT, "version": str(VERSION), "description": description}
    data = safetensors.torch.save(tensors, metadata | {"sha256": _checksum(description, tensors)})
    _require_size(len(data), path)
    write_atomically(path, data)


def load(path: Path) -> Contents:
    if not path.is_file():
        raise FileNotFoundError(f"No such CAV file: {path}")
    _require_size(path.stat().st_size, path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _require_format(metadata, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a CAV file: {error}") from error
    description = metadata.get("description", "")
    if metadata.get("sha256") != _checksum(description, tensors):
        raise ValueError(f"The CAV file {path} is damaged: its checksum does not match.")
    contents = json.loads(description)
    concepts = contents["concepts"]
    cavs: dict[tuple[str, str], CAV] = {}
    records = {}
    for index, layer in enumerate(contents["layers"]):
        grid = layer["layout"]["grid"]
        records[layer["name"]] = LayerRecord(
            layout=Layout(**layer["layout"] | {"grid": grid and tuple(grid)}),
            non_negative=layer["non_negative"],
            **{name: tensors[f"{name}/{index}"] for name in _RECORD_TENSORS},
        )
        column = zip(concepts, tensors[f"directions/{index}"], layer["cavs"], strict=True)
        cavs |= {(layer["name"], name): CAV(vector, **rest) for name, vector, rest in column}
    return cavs, records, {name: tensors[f"examples/{i}"] for i, name in enumerate(concepts)}


def _require_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; the limit for CAV files is {MAX_BYTES:,}.")


def _require_format(metadata: Mapping[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a CAV file.")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has CAV format version {metadata.get('version')}, and this release reads "
            f"version {VERSION}. A newer file needs a newer captum-vtcav."
        )


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
