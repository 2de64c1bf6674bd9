"""Ask a model about images with pixels removed. No mask is imputed or classified twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import torch
from torch import Tensor

from captum_vtcav.model.batching import in_chunks
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from captum_vtcav.model.outputs import Target
from captum_vtcav.road.imputation import TOLERANCE, impute
from captum_vtcav.road.masks import Ties, check_shares, removal_masks
from captum_vtcav.road.results import ROADCurves

PERCENTILES = 20, 40, 60, 80

_CPU_PIXELS, _GPU_PIXELS = 2**21, 2**26


@dataclass(frozen=True)
class Removal:
    """How pixels are removed and filled in."""

    percentiles: Sequence[float] = PERCENTILES
    noise: float = 0.01
    seed: int = 0
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        shares = check_shares(self.percentiles, "percentiles", allow_all=False)
        object.__setattr__(self, "percentiles", shares)
        if not 0 <= self.noise < torch.inf:
            raise ValueError(f"noise is a standard deviation of 0 or more, not {self.noise}.")
        if not self.tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {self.tolerance}.")


def check_ties(ties: Ties) -> Ties:
    if ties not in get_args(Ties):
        raise ValueError(f"ties is 'random' or 'together', not {ties!r}.")
    return ties


def combined(confidences: Tensor) -> Tensor:
    """ROAD from (..., 2, percentiles)."""
    return (confidences[..., 1, :] - confidences[..., 0, :]).mean(-1) / 2


class Probe:
    """Some images, each with its class. One draw of noise and of tie order serves them all, so
    that maps are compared on equal terms and no row depends on its place in the batch."""

    def __init__(self, network: Network, inputs: Inputs, classes: Tensor, removal: Removal) -> None:
        self.network, self.classes, self.removal = network, classes, removal
        self.head = network.program(inputs).head
        self.inputs = network.place(inputs)
        self._known: dict[tuple[int, int], float] = {}
        images = self.inputs.images
        generator = torch.Generator().manual_seed(removal.seed)
        noise = removal.noise * torch.randn(images.shape[1:], generator=generator)
        self._noise = noise.to(images.device)
        self._keys = torch.randint(2**40, (images[0, 0].numel(),), generator=generator)
        self._keys = self._keys.to(images.device)
        pixels = _CPU_PIXELS if images.device.type == "cpu" else _GPU_PIXELS
        self.maps_at_once = max(1, pixels // len(self._keys))

    @classmethod
    def of(cls, network: Network, inputs: Inputs, target: Target, removal: Removal) -> Probe:
        classes = network.program(inputs).head.classes(target, len(inputs))
        return cls(network, inputs, classes, removal)

    @cached_property
    def untouched(self) -> Tensor:
        """(N,): the confidence with nothing removed."""
        return self._confidence(self.inputs, self.classes)

    def confidences(self, maps: Tensor, ties: Ties, images: Tensor | None = None) -> Tensor:
        """(M, 2, percentiles) for maps (M, *size) of the `images`; by default one map of each."""
        owners = torch.arange(len(maps)) if images is None else images
        chunks = in_chunks(
            len(maps),
            self.maps_at_once,
            lambda rows: self._look_up(self.masks(maps[rows], ties), owners[rows]),
        )
        return torch.cat([found for _, found in chunks])

    def curves(self, maps: Tensor, ties: Ties, return_images: bool = False) -> ROADCurves:
        """For one map of each image."""
        untouched, imputed = self.untouched, None
        most, least = self.confidences(maps, ties).unbind(1)
        if return_images:
            masks = self.masks(maps, ties)
            owners = torch.arange(len(maps)).repeat_interleave(2 * most.shape[1])
            imputed = self.imputed(masks.flatten(0, 2), owners).unflatten(0, masks.shape[:3]).cpu()
        return ROADCurves(self.removal.percentiles, untouched, most, least, imputed)

    def masks(self, maps: Tensor, ties: Ties) -> Tensor:
        removal = self.removal
        return removal_masks(maps.to(self._keys.device), removal.percentiles, ties, removal.seed)

    def imputed(self, masks: Tensor, images: Tensor) -> Tensor:
        """(M, C, *size) for masks (M, *size)."""
        filled = impute(self.inputs.images[images], masks, self.removal.tolerance)
        return filled.addcmul_(masks[:, None].to(filled.dtype), self._noise)

    def _look_up(self, masks: Tensor, images: Tensor) -> Tensor:
        flat = masks.flatten(0, 2)
        owners = images.repeat_interleave(len(flat) // len(images))
        step = max(1, self.maps_at_once // 8)
        sums = torch.cat([(part * self._keys).sum(1) for part in flat.flatten(1).split(step)])
        keys = list(zip(owners.tolist(), sums.tolist(), strict=True))
        new = {key: row for row, key in enumerate(keys) if key not in self._known}
        todo = torch.tensor(list(new.values()), dtype=torch.long)

        def classify(rows: slice) -> Tensor:
            chosen = owners[todo[rows]]
            filled = self.imputed(flat[todo[rows]], chosen)
            return self._confidence(self.inputs[chosen].with_images(filled), self.classes[chosen])

        for rows, found in in_chunks(len(todo), self.maps_at_once, classify):
            self._known.update(zip(list(new)[rows], found.tolist(), strict=True))
        return torch.tensor([self._known[key] for key in keys]).view(masks.shape[:3])

    def _confidence(self, inputs: Inputs, classes: Tensor) -> Tensor:
        probabilities = self.head.probabilities(self.network.logits(inputs)).cpu()
        return probabilities.gather(1, classes[:, None])[:, 0].float()
