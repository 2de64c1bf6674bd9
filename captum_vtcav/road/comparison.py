"""Several methods over a data set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.images.sources import Images
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from captum_vtcav.road.explainers import explain_with, split_options
from captum_vtcav.road.masks import Ties, as_maps, random_map
from captum_vtcav.road.probe import Probe, Removal
from captum_vtcav.road.results import CONTROL, Order, ROADComparison
from captum_vtcav.streaming import Stream

# Other explainers keep the graph of a whole batch in memory.
_CPU_IMAGES, _GPU_IMAGES = 4, 32


class Comparison:
    def __init__(
        self,
        network: Network,
        source: Images,
        methods: Mapping[str, Any],
        target: Any,
        removal: Removal,
    ) -> None:
        if not isinstance(methods, Mapping) or not methods or CONTROL in methods:
            raise ValueError(f"methods maps names other than {CONTROL!r} to explainers or maps.")
        self._network, self._source, self._removal = network, source, removal
        self._methods = {
            name: method if isinstance(method, Tensor | np.ndarray) else split_options(method)
            for name, method in methods.items()
        }
        self._target = target.tolist() if isinstance(target, Tensor | np.ndarray) else target
        self._lengths = {
            f"maps for {name!r}": len(method)
            for name, method in self._methods.items()
            if not isinstance(method, tuple)
        }
        if isinstance(self._target, list):
            self._lengths["targets"] = len(self._target)
        if self._lengths and source.shuffled:
            raise ValueError("A shuffled loader does not line up with per-image targets or maps.")
        if source.count is not None:
            self._require_lengths(source.count)

    def run(self, stream: Stream, ties: Ties, order: Order) -> ROADComparison:
        scores: dict[int, list[float]] = {}
        for batch, inputs in stream(self._source):
            self._require_lengths(batch.positions[-1] + 1, at_least=True)
            on_cpu = self._network.program(inputs).device.type == "cpu"
            for rows in torch.arange(len(inputs)).split(_CPU_IMAGES if on_cpu else _GPU_IMAGES):
                positions = [batch.positions[row] for row in rows]
                probe = self._probe(inputs[rows], positions)
                columns = [probe.curves(m, ties).score(order) for m in self._maps(probe, positions)]
                scores.update(zip(positions, torch.stack(columns, 1).tolist(), strict=True))
        merged = sorted(row for part in stream.shard.gather(scores) for row in part.items())
        self._require_lengths(len(merged))
        names = [self._source.name(position) for position, _ in merged]
        table = torch.tensor([row for _, row in merged])
        return ROADComparison(table, [*self._methods, CONTROL], names, ties)

    def _probe(self, inputs: Inputs, positions: list[int]) -> Probe:
        target = self._target
        if isinstance(target, list):
            target = [target[position] for position in positions]
        elif target == "top":
            target = self._network.logits(inputs).argmax(1)
        return Probe.of(self._network, inputs, target, self._removal)

    def _maps(self, probe: Probe, positions: list[int]) -> list[Tensor]:
        images = probe.inputs.images
        maps = [
            explain_with(method, probe)
            if isinstance(method, tuple)
            else as_maps(
                method[positions], images, f"Among images {positions}, the map of {name!r}"
            )
            for name, method in self._methods.items()
        ]
        controls = [random_map(images.shape[2:], self._removal.seed + p) for p in positions]
        return [*maps, torch.stack(controls)]

    def _require_lengths(self, n_images: int, *, at_least: bool = False) -> None:
        for what, length in self._lengths.items():
            if length < n_images or (length > n_images and not at_least):
                raise ValueError(
                    f"Got {length} {what} for {'at least ' * at_least}{n_images} images."
                )
