"""What the CAM formulas read. Each part is computed once, and only if some formula asks."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from captum_vtcav.model.backward import class_gradients
from captum_vtcav.model.batching import in_chunks
from captum_vtcav.model.biases import biased_outputs
from captum_vtcav.model.inputs import Inputs, precise
from captum_vtcav.model.maps import resize, unit_range
from captum_vtcav.model.network import Network, Pass
from captum_vtcav.model.tail import Tail

# Keeps a channel whose term is only rounding noise from being stretched to count in full.
_FULLGRAD_FLOOR = 1e-7


class Evidence:
    """A few images with their classes, at one layer."""

    def __init__(
        self, network: Network, result: Pass, inputs: Inputs, classes: Tensor, seed: int
    ) -> None:
        self._network, self._result, self._inputs = network, result, inputs
        (self._layer,) = network.layers
        self._classes = classes.to(result.program.device)
        self._gradient: Tensor | None = None
        self.size = inputs.images.shape[2:]
        self.seed = seed

    @cached_property
    def features(self) -> Tensor:
        return precise(self._result.features(self._layer))

    @property
    def gradient(self) -> Tensor:
        """Of the class's logit, at the features."""
        tail = self._tail  # says so if no gradient can reach the layer
        if self._gradient is None:
            self._gradient = tail.gradient(self._classes)
        return self._gradient

    @cached_property
    def bias_terms(self) -> Tensor:
        """FullGrad's sum, (N, *size). Its backward pass also yields `gradient`."""
        tape, site = self._result.program.tape, self._result.program.sites[self._layer]
        image, biases = tape.inputs[0], dict(biased_outputs(tape))
        terms, at_features = [], []
        chunks = class_gradients(self._result, self._classes, [image, site.value, *biases])
        for rows, (at_image, at_layer, *at_biases) in chunks:
            products = (at_image * self._result.values[image][rows])[:, 0]
            by_grid = {self.size: _scaled_sum(products, products.new_ones(1))}
            for bias, gradient in zip(biases.values(), at_biases, strict=True):
                grid = gradient.shape[3:]
                by_grid[grid] = _scaled_sum(gradient[:, 0], bias) + by_grid.get(grid, 0)
            # Resizing is linear, so it can wait until all channels of a grid are summed.
            terms.append(torch.cat([resize(m, self.size) for m in by_grid.values()], 1).sum(1))
            at_features.append(site.grid.features(at_layer))
        self._gradient = torch.cat(at_features)
        return torch.cat(terms)

    def ablation_drops(self) -> Tensor:
        """(N, C): how far the logit falls when a channel is zeroed."""
        tail = self._tail
        if tail.is_affine:
            return (self.gradient * self.features).flatten(2).sum(2)
        drops = self.features.new_zeros(self.features.shape[:2])
        images, channels = self.features.flatten(2).any(2).nonzero().T
        logits = tail(tail.features, torch.arange(len(drops))).gather(1, self._classes[:, None])

        def work(rows: slice) -> Tensor:
            features = tail.features[images[rows]]
            features[torch.arange(len(features)), channels[rows]] = 0
            return tail(features, images[rows]).gather(1, self._classes[images[rows], None])

        for rows, ablated in in_chunks(len(images), tail.rows_at_once, work):
            drops[images[rows], channels[rows]] = (logits[images[rows]] - ablated)[:, 0]
        return drops

    def masked_logits(self) -> Tensor:
        """(N, C): the logit of the image under each channel as a mask."""
        flat = self.features.flatten(2)
        # Constant channels all make the same blank image, so one of them stands for the rest.
        blank = flat.amax(2) == flat.amin(2)
        first_blank = blank & (blank.cumsum(1) == 1)
        images, channels = (~blank | first_blank).nonzero().T
        logits, placed = flat.new_zeros(blank.shape), self._network.place(self._inputs)

        def work(rows: slice) -> Tensor:
            chosen = self.features[images[rows], channels[rows], None]
            masks = unit_range(resize(chosen, self.size, align_corners=True), 2)
            masks *= ~blank[images[rows], channels[rows]].view(-1, *[1] * (masks.ndim - 1))
            inputs = placed[images[rows]]
            found = self._network.logits(inputs.with_images(inputs.images * masks))
            return found.gather(1, self._classes[images[rows], None])[:, 0]

        for rows, found in in_chunks(len(images), self._result.program.rows_at_once, work):
            logits[images[rows], channels[rows]] = found
        return torch.where(blank, (logits * first_blank).sum(1, keepdim=True), logits)

    @cached_property
    def _tail(self) -> Tail:
        return self._result.tail(self._layer)


def _scaled_sum(gradient: Tensor, bias: Tensor) -> Tensor:
    """(N, 1, *grid): the sum over channels of |bias * gradient|, each scaled to [0, 1]."""
    magnitude, weight = gradient.abs().flatten(2), bias.to(gradient).abs()
    low, high = magnitude.amin(2), magnitude.amax(2)
    scale = weight / (weight * (high - low) + _FULLGRAD_FLOOR)
    return torch.unflatten((scale[:, None] @ magnitude.sub_(low[..., None])), 2, gradient.shape[2:])
