"""Feature-space baselines for Integrated Gradients (Appendix I)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from captum_vtcav.concepts.cav import LayerRecord
from captum_vtcav.model.inputs import require_finite
from captum_vtcav.model.maps import resize

Baseline = Literal["zero", "mean", "random"] | float | Tensor | None
LayerBaselines = Baseline | Mapping[str, Baseline]


@dataclass(frozen=True)
class Integration:
    """The user's choices for Eq. 3."""

    n_steps: int | None = None
    baselines: LayerBaselines = "zero"
    seed: int = 0
    reduced_precision: bool | None = None

    def __post_init__(self) -> None:
        steps = self.n_steps
        if steps is not None and (not hasattr(steps, "__index__") or steps < 1):
            raise ValueError(f"n_steps is a positive integer or None, not {steps!r}.")

    def may_reduce(self, device: torch.device) -> bool:
        """On a CPU, rounding to bfloat16 would be all that makes a score depend on its batch."""
        by_default = device.type != "cpu" and self.n_steps is None
        return by_default if self.reduced_precision is None else self.reduced_precision

    def baseline(self, layer: str, record: LayerRecord, shape: torch.Size, total: int) -> Tensor:
        """For features of `shape` (C, *grid): one row, or one for each of `total` images."""
        choice = self.baselines
        if isinstance(choice, Mapping):
            if layer not in choice:
                raise ValueError(f"layer_baselines has nothing for layer {layer!r}.")
            choice = choice[layer]
        if isinstance(choice, Tensor | int | float):
            return _given(torch.as_tensor(choice).detach(), shape, total)
        if choice in (None, "zero"):
            return torch.zeros(()).expand(1, *shape)
        if choice not in ("mean", "random"):
            raise ValueError(
                f"layer_baselines is 'zero', 'mean', 'random' or a tensor, not {choice!r}."
            )
        mean = resize(record.mean[None], shape[1:])
        if choice == "mean":
            return mean
        # One draw serves all images, so that no row depends on its place in the batch.
        noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(self.seed))
        noisy = mean + noise * record.deviation.view(-1, *[1] * (len(shape) - 1))
        return noisy.relu() if record.non_negative else noisy


def _given(baseline: Tensor, shape: torch.Size, total: int) -> Tensor:
    rows = baseline[(None,) * max(len(shape) + 1 - baseline.ndim, 0)]
    sizes = zip(rows.shape, (total, *shape), strict=False)
    if baseline.ndim not in (0, len(shape), len(shape) + 1) or any(
        size not in (1, full) for size, full in sizes
    ):
        raise ValueError(
            f"layer_baselines has shape {tuple(baseline.shape)}, but the layer's features have "
            f"shape {(total, *shape)}. Baselines are in feature space, not input space."
        )
    require_finite(rows, "Row {} of layer_baselines".format)
    return rows.expand(len(rows), *shape)
