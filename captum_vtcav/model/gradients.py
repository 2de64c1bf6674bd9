"""Backward passes that leave no `.grad` behind."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from captum_vtcav.model.inputs import precise


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Of the sum of `outputs` times `seeds`, in float32 or better. The graph can be used again."""
    seeds = seeds or [torch.ones_like(output) for output in outputs]
    pairs = [(o, s.to(o.dtype)) for o, s in zip(outputs, seeds, strict=True) if o.requires_grad]
    if not pairs:
        raise ValueError(
            "No gradient reaches the layer: the model detaches its output or runs under no_grad."
        )
    found = torch.autograd.grad(
        [output for output, _ in pairs],
        inputs,
        [seed for _, seed in pairs],
        retain_graph=True,
        allow_unused=True,
    )
    return [
        precise(torch.zeros_like(tensor) if gradient is None else gradient)
        for tensor, gradient in zip(inputs, found, strict=True)
    ]
