"""ROAD as a Captum attribution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from captum.attr import PerturbationAttribution
from torch import Tensor

from captum_vtcav.images.sources import Images, ImageSource, Reader, Transform
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, isolated, like_inputs
from captum_vtcav.model.network import Network
from captum_vtcav.model.outputs import Target
from captum_vtcav.model.twin import Model
from captum_vtcav.plugin import captum_method
from captum_vtcav.road.comparison import Comparison
from captum_vtcav.road.explainers import Explainer, explain_with, split_options
from captum_vtcav.road.imputation import TOLERANCE
from captum_vtcav.road.masks import Ties, as_maps
from captum_vtcav.road.probe import PERCENTILES, Probe, Removal, check_ties
from captum_vtcav.road.results import Order, ROADComparison, ROADCurves
from captum_vtcav.road.thresholding import Thresholded, TopK, check_top_k, threshold
from captum_vtcav.streaming import Shard, Stream

Maps = Tensor | np.ndarray | tuple[Tensor, ...]


class ROADMetric(PerturbationAttribution):
    """Remove and Debias (Rong et al., 2022): does a map point at the pixels that the model uses?

    With C the probability of the target after noisy linear imputation of p per cent of pixels:
    ROAD = mean over p of (C(least relevant removed) - C(most relevant removed)) / 2.
    Higher is better, and a map that knows nothing scores about 0.

    Args:
        explainer: Any Captum attribution object. Only `attribute` needs one.
        order: "combined"; "most", the drop in C; or "least", the rise in C.
        ties: "random" removes exactly p per cent. "together" removes every pixel at or beyond
            the percentile, as pytorch-grad-cam does, which can flatter sparse maps.
        noise: The standard deviation of the noise on imputed pixels.
        tolerance: The imputation's largest estimated error.
        multi_label: Use a sigmoid per class in place of the softmax. `None` does so for one
            logit, a final sigmoid, or a Hugging Face model that says it is multi-label.

    Example:
        >>> ROADMetric(model, Saliency(model)).attribute(x, target=281)  # (N,)
        >>> ROADMetric(model).score(x, maps, target=281)
    """

    def __init__(
        self,
        forward_func: Model,
        explainer: Explainer = None,
        *,
        order: Order = "combined",
        percentiles: Sequence[float] = PERCENTILES,
        ties: Ties = "random",
        noise: float = 0.01,
        seed: int = 0,
        tolerance: float = TOLERANCE,
        multi_label: bool | None = None,
    ) -> None:
        super().__init__(forward_func)
        if order not in get_args(Order):
            raise ValueError(f"order is one of {get_args(Order)}, not {order!r}.")
        self.explainer = None if explainer is None else split_options(explainer)
        self.order, self.ties, self.multi_label = order, check_ties(ties), multi_label
        self.removal = Removal(percentiles, noise, seed, tolerance)

    @captum_method
    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
        **explainer_options: Any,
    ) -> TensorOrTuple:
        """(N,): explain, then score. Further keyword arguments go to the explainer."""
        if self.explainer is None:
            raise ValueError("attribute needs ROADMetric(model, explainer). For maps, use score.")
        probe = self._probe(inputs, target, additional_forward_args, internal_batch_size)
        method, options = self.explainer
        maps = explain_with((method, {**options, **explainer_options}), probe)
        return like_inputs(inputs, probe.curves(maps, self.ties).score(self.order))

    @isolated
    def score(
        self,
        inputs: TensorOrTuple,
        maps: Maps,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> Tensor:
        """(N,) for ready-made maps, pixel-sized or layer-sized. Channels are summed."""
        curves = self.curves(
            inputs, maps, target, additional_forward_args, internal_batch_size=internal_batch_size
        )
        return curves.score(self.order).to(inputs[0].device)

    @isolated
    def curves(
        self,
        inputs: TensorOrTuple,
        maps: Maps,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        return_images: bool = False,
        internal_batch_size: int | None = None,
    ) -> ROADCurves:
        """The probabilities behind the score and, on request, the imputed images behind those."""
        probe = self._probe(inputs, target, additional_forward_args, internal_batch_size)
        return probe.curves(as_maps(maps, probe.inputs.images), self.ties, return_images)

    @isolated
    def threshold(
        self,
        inputs: TensorOrTuple,
        maps: Maps,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        top_k: TopK = None,
        internal_batch_size: int | None = None,
    ) -> Thresholded:
        """MetaCAM's adaptive thresholding for any map. By default k is 10 to 45, or 100."""
        candidates = check_top_k(top_k)
        probe = self._probe(inputs, target, additional_forward_args, internal_batch_size)
        return threshold(probe, as_maps(maps, probe.inputs.images), candidates)

    @isolated
    def compare(
        self,
        methods: Mapping[str, Explainer | Maps],
        images: ImageSource,
        target: Target | str = None,
        transform: Transform | None = None,
        *,
        additional_forward_args: Any = None,
        internal_batch_size: int | None = None,
        progress: bool = True,
        distributed: bool = False,
    ) -> ROADComparison:
        """Score explainers, or maps with a row per image, over a data set, beside a random control.

        Args:
            target: One class, a class per image, or "top" for each image's predicted class.
            distributed: Share the images out among the processes of `torch.distributed`.
        """
        network = self._network(internal_batch_size)
        source = Images(images, Reader.for_model(network.twin.stem, transform))
        stream = Stream(additional_forward_args, progress, Shard.of(distributed))
        comparison = Comparison(network, source, methods, target, self.removal)
        return comparison.run(stream, self.ties, self.order)

    @classmethod
    def get_name(cls) -> str:
        return "ROAD Metric"

    @property
    def multiplies_by_inputs(self) -> bool:
        return False

    def _network(self, batch_size: int | None) -> Network:
        return Network(self.forward_func, batch_size=batch_size, multi_label=self.multi_label)

    def _probe(self, inputs: TensorOrTuple, target: Target, extra: Any, size: int | None) -> Probe:
        return Probe.of(self._network(size), Inputs.of(inputs, extra), target, self.removal)
