"""One CAM method as a Captum layer attribution."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from captum.attr import LayerAttribution

from captum_vtcav.cams.formulas import check_method, class_activation_maps, graph_for
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, like_inputs, require_finite
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.network import Network
from captum_vtcav.model.outputs import Target
from captum_vtcav.model.twin import Layer, Model, Twin
from captum_vtcav.plugin import captum_method

_CLASS_BLIND = "eigencam", "randomcam"


class CAMMethod(LayerAttribution):
    """Holds a model and its layer. `layer=None` stands for the last default layer."""

    def __init__(self, forward_func: Model, layer: Layer | None, layout: Layout | None) -> None:
        twin = Twin(forward_func)
        super().__init__(forward_func, None if layer is None else twin.original(layer))
        self.layer_name = None if layer is None else twin.names[twin.find(layer)]
        self.layout = layout

    def _network(
        self, methods: Container[object], batch_size: int | None, multi_label: bool | None = None
    ) -> Network:
        return Network(
            self.forward_func,
            None if self.layer_name is None else [self.layer_name],
            self.layout,
            batch_size,
            n_default=1,
            multi_label=multi_label,
            graph=graph_for(methods),
        )

    @property
    def multiplies_by_inputs(self) -> bool:
        return False


class ClassActivationMap(CAMMethod):
    """Where a layer finds evidence for a class, by one of twelve methods.

    Args:
        method: gradcam, gradcam++, xgradcam, hirescam, gradcam_elementwise, layercam, eigencam,
            eigengradcam, scorecam, ablationcam, fullgrad or randomcam. Their formulas and papers
            are in `captum_vtcav.cams.formulas`.
        seed: For randomcam.

    Example:
        >>> ClassActivationMap(model, "layer4", "layercam").attribute(x, target=281)
    """

    def __init__(
        self,
        forward_func: Model,
        layer: Layer | None = None,
        method: str = "gradcam",
        *,
        seed: int = 0,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(forward_func, layer, layout)
        self.method, self.seed = check_method(method), seed

    @captum_method
    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> TensorOrTuple:
        """(N, 1, *size) in [0, 1]. All zero where the method finds no evidence for the class."""
        network = self._network([self.method], internal_batch_size)
        batch = Inputs.of(inputs, additional_forward_args)
        target = 0 if target is None and self.method in _CLASS_BLIND else target
        classes = network.program(batch).head.classes(target, len(batch))
        maps = class_activation_maps(network, batch, classes, [self.method], self.seed)[self.method]
        require_finite(maps, lambda row: f"The {self.method} map in row {row}")
        return like_inputs(inputs, maps[:, None])
