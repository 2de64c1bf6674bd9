"""Maps from any Captum attribution object, as safely as from our own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from captum_vtcav.model.outputs import adapt_output
from captum_vtcav.model.twin import Twin
from captum_vtcav.road.masks import as_maps
from captum_vtcav.road.probe import Probe

Explainer = Any
"""An object with Captum's `attribute`, or a pair of one and its keyword arguments."""


def split_options(explainer: Explainer) -> tuple[Any, Mapping[str, Any]]:
    pair = isinstance(explainer, tuple) and len(explainer) == 2
    method, options = explainer if pair else (explainer, {})
    if isinstance(method, type | nn.Module) or not hasattr(method, "attribute"):
        raise TypeError(
            f"Expected a Captum attribution object such as Saliency(model), not {method!r}."
        )
    return method, options


def explainer_name(explainer: Explainer) -> str:
    method, _ = split_options(explainer)
    name = method.get_name() if hasattr(method, "get_name") else type(method).__name__
    return str(getattr(method, "method", name))


def explain_with(explainer: Explainer, probe: Probe, *, check: bool = True) -> Tensor:
    """(N, *size). Runs on a stand-in of the model, in eval mode, with seeded randomness."""
    method, options = split_options(explainer)
    inputs, classes, head = probe.inputs, probe.classes, probe.head
    innermost = method
    while hasattr(innermost, "attribution_method"):
        innermost = innermost.attribution_method
    ours = type(innermost).__module__.startswith("captum_vtcav.")
    # Captum itself cannot read logits out of an object or dict.
    unwrapped = not ours and isinstance(getattr(innermost, "forward_func", None), nn.Module)
    name = f"The attribution of {explainer_name(explainer)}"

    def run(rows: Tensor, target: Any, *, negated: bool = False) -> Tensor:
        twin = Twin(method.attribute, hookable=True)
        if negated or unwrapped:
            adapt_output(twin, unwrapped=unwrapped, negated=negated)
        part = inputs[rows].to(twin.device, twin.dtype)
        images, *extra = part.arguments([part.images.clone().requires_grad_(), *part.rows[1:]])
        more = {"additional_forward_args": tuple(extra)} if extra else {}
        devices = [images.device] if images.is_cuda else []
        with torch.enable_grad(), torch.random.fork_rng(devices):
            on_gpus = (torch.cuda.default_generators[device.index] for device in devices)
            for generator in torch.default_generator, *on_gpus:
                generator.manual_seed(probe.removal.seed)
            found = twin.call(images, target=target, **more, **options)
        return as_maps(found, part.images, name, check=check).to(inputs.images.device)

    everything = torch.arange(len(inputs))
    if ours or not head.one_logit:
        return run(everything, head.targets(classes))
    # To Captum a single logit is a single class. The other class is that of the negated model.
    sides = [(everything[classes == side], side == 0) for side in classes.unique().tolist()]
    maps = torch.cat([run(rows, None, negated=negated) for rows, negated in sides])
    return maps[torch.cat([rows for rows, _ in sides]).argsort()]
