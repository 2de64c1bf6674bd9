"""One backward pass through the whole model, to the image and to every bias of a grid."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from captum_vtcav.model import operations
from captum_vtcav.model.batching import rows_at_once
from captum_vtcav.model.gradients import gradients
from captum_vtcav.model.inputs import Inputs, precise
from captum_vtcav.model.network import Program
from captum_vtcav.model.tape import Tape, Value

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class BiasPass:
    def __init__(self, program: Program) -> None:
        self._program = program
        tape = program.tape
        self._biases = dict(_biased_outputs(tape))
        at_once = program.batch_size or rows_at_once(tape.ops, program.device, gradients=True)
        self.rows_at_once = 1 if tape.obstacle else at_once

    def __call__(
        self, inputs: Inputs, classes: Tensor, layer: str
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """The gradient at the image, that at the layer's features, and (bias, gradient) pairs."""
        program, site = self._program, self._program.sites[layer]
        images = inputs.images.clone().requires_grad_()
        with torch.enable_grad():
            rows = zip(program.tape.inputs, inputs.with_images(images).rows, strict=True)
            given = {value: tensor[:, None] for value, tensor in rows}
            wanted = [program.head.value, site.value, *self._biases]
            output, *tensors = program.engine.run_merged(given, wanted)
            logits = program.head.scores(output.reshape(len(images), -1))
            chosen = logits.gather(1, classes[:, None].to(logits.device))
        at_image, at_layer, *at_biases = gradients([chosen], [images, *tensors])
        at_features = site.grid.features(at_layer.reshape(len(images), -1))
        return at_image, at_features, list(zip(self._biases.values(), at_biases, strict=True))


def _biased_outputs(tape: Tape) -> Iterator[tuple[Value, Tensor]]:
    rank = len(tape.inputs[0].shape)
    for module, calls in tape.calls.items():
        bias = _bias(module)
        for call in calls if bias is not None else ():
            value = call.output
            # Some norm modules end in an activation, which is not part of their bias.
            for op in tape.ops[call.first_op : call.end_op] if not tape.obstacle else ():
                if op.name in operations.CONVOLUTIONS or op.name == "batch_norm":
                    value = op.outputs[0]
            if bias is not None and value and len(value.shape) == rank and value.shape[0] == 1:
                yield value, bias


def _bias(module: nn.Module) -> Tensor | None:
    if isinstance(module, _CONVOLUTIONS):
        return None if module.bias is None else precise(module.bias)
    if not isinstance(module, _NORMS) or module.bias is None:
        return None
    if module.running_mean is None or module.running_var is None:
        return precise(module.bias)
    scale = module.weight * torch.rsqrt(precise(module.running_var) + module.eps)
    return module.bias - scale * module.running_mean
