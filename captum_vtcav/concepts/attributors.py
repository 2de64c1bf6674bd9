"""Visual-TCAV's two outputs as Captum layer attributions."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from captum.attr import LayerAttribution
from torch import Tensor

from captum_vtcav.concepts.baselines import Baseline, Integration
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.scoring import Scorer, require_cavset
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, like_inputs
from captum_vtcav.model.outputs import Target
from captum_vtcav.model.twin import Layer, Model, Twin
from captum_vtcav.plugin import captum_method


class _ConceptMethod(LayerAttribution):
    def __init__(self, forward_func: Model, layer: Layer, cavs: CAVSet) -> None:
        twin = Twin(forward_func)
        module, names = twin.find(layer), []
        for name in require_cavset(cavs).layers:
            with suppress(ValueError):  # the set may cover layers that this model has lost
                names += [name] * (twin.find(name) is module)
        if not names:
            raise ValueError(
                f"There are no CAVs for layer {twin.names[module]!r}. "
                f"They were fitted at: {', '.join(cavs.layers)}."
            )
        super().__init__(forward_func, twin.original(layer))
        self.layer_name = names[0]
        self.cavs = cavs.select(layers=names[:1])


class ConceptMap(_ConceptMethod):
    """Where a layer sees each concept: Eqs. 1 and 2 of Visual-TCAV (De Santis et al.).

    The map is ReLU(sum_i p_i F_i) for the pooled CAV p, scaled so that 0 is the level of the
    negatives and 1 that of the examples. It does not depend on a class.

    Example:
        >>> maps = ConceptMap(model, "layer4.1", cavs).attribute(x)  # (N, K, h, w)
    """

    @captum_method
    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> TensorOrTuple:
        """(N, K, *grid) in [0, 1]. `target` is accepted for Captum's wrappers, and ignored."""
        scorer = Scorer(self.forward_func, self.cavs, internal_batch_size)
        passes = scorer.passes(Inputs.of(inputs, additional_forward_args), "features")
        maps = [scorer.maps(result, self.layer_name) for _, result in passes]
        return like_inputs(inputs, torch.cat(maps))

    @property
    def multiplies_by_inputs(self) -> bool:
        return False


class ConceptAttribution(_ConceptMethod):
    """How much each concept drives a class: Eqs. 3 to 6 of Visual-TCAV (De Santis et al.).

    Integrated Gradients in the layer's feature space, normalised, weighted by the CAV over
    channels and masked by the concept map. Scores lie in [0, 1] and do not add up over concepts.

    Args:
        reduced_precision: Integrate in bfloat16 where the hardware is quicker at it and the
            image's logits bear it. `None` does so on a GPU, unless `n_steps` is given.

    Example:
        >>> scores = ConceptAttribution(model, "layer4.1", cavs).score(x, target=340)  # (N, K)
    """

    def __init__(
        self,
        forward_func: Model,
        layer: Layer,
        cavs: CAVSet,
        *,
        reduced_precision: bool | None = None,
    ) -> None:
        super().__init__(forward_func, layer, cavs)
        self.reduced_precision = reduced_precision

    @captum_method
    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        n_steps: int | None = None,
        *,
        layer_baselines: Baseline = "zero",
        internal_batch_size: int | None = None,
        return_convergence_delta: bool = False,
        seed: int = 0,
    ) -> TensorOrTuple | tuple[TensorOrTuple, Tensor]:
        """(N, K, *grid): the summand of Eq. 6.

        Args:
            n_steps: Equal intervals of the trapezoid rule. `None` adapts to the model and image.
            layer_baselines: "zero", "mean", "random" (drawn with `seed`), a number, or a tensor
                shaped like the layer's features, (C, *grid) or (N, C, *grid).
            return_convergence_delta: Also return, per image, how far the feature-space
                Integrated Gradients are from adding up to the change of the logit.
        """
        integration = Integration(n_steps, layer_baselines, seed, self.reduced_precision)
        scorer = Scorer(self.forward_func, self.cavs, internal_batch_size, integration)
        batch = Inputs.of(inputs, additional_forward_args)
        classes = scorer.program(batch).head.classes(target, len(batch))[:, None]
        parts = [
            scorer.attribute(
                result,
                self.layer_name,
                classes[rows],
                (rows, len(batch)),
                with_delta=return_convergence_delta,
            )
            for rows, result in scorer.passes(batch)
        ]
        found = like_inputs(inputs, torch.cat([part.attributions[:, :, 0] for part in parts]))
        if return_convergence_delta:
            return found, torch.cat([part.delta[:, 0] for part in parts]).to(batch.images.device)
        return found

    def score(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        n_steps: int | None = None,
        *,
        layer_baselines: Baseline = "zero",
        internal_batch_size: int | None = None,
        seed: int = 0,
    ) -> Tensor:
        """(N, K): the spatial sum of `attribute`, which is Eq. 6."""
        found = self.attribute(
            inputs,
            target,
            additional_forward_args,
            n_steps,
            layer_baselines=layer_baselines,
            internal_batch_size=internal_batch_size,
            seed=seed,
        )
        summands = found if isinstance(found, Tensor) else found[0]
        return torch.as_tensor(summands).flatten(2).sum(2)

    def has_convergence_delta(self) -> bool:
        return True

    @property
    def multiplies_by_inputs(self) -> bool:
        return True
