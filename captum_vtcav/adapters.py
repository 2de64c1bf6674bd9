"""Our attributions inside other libraries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from captum_vtcav.road.masks import as_maps


def quantus_explain_func(build: Callable[[nn.Module], Any]) -> Callable[..., np.ndarray]:
    """An `explain_func` for Quantus that returns maps of shape (N, 1, *size).

    Quantus passes its own copies of the model, some with randomised weights, so `build` has to
    make the attribution object anew from the model it is given. Name layers by string.

    Example:
        >>> explain = quantus_explain_func(lambda model: ClassActivationMap(model, "layer4"))
    """

    def explain(model: nn.Module, inputs: np.ndarray, targets: np.ndarray, **_: Any) -> np.ndarray:
        images = torch.as_tensor(inputs)
        found = build(model).attribute(images, target=torch.as_tensor(targets))
        return as_maps(found, images)[:, None].cpu().numpy()

    return explain
