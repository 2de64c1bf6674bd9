"""The biases that FullGrad reads: those of convolutions and batch norms on a grid."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from captum_vtcav.model import operations
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.tape import Tape, Value

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def biased_outputs(tape: Tape) -> Iterator[tuple[Value, Tensor]]:
    assert tape.has_all_calls, "The network was not told to keep its graph from the image on."
    rank = len(tape.inputs[0].shape)
    for module, calls in tape.calls.items():
        bias = _bias(module)
        for call in calls if bias is not None else ():
            value = call.output
            # Some norm modules end in an activation, which is not part of their bias.
            for op in tape.ops[call.first_op : call.end_op] if not tape.obstacle else ():
                if op.name in operations.CONVOLUTIONS or op.name == "batch_norm":
                    value = op.outputs[0]
            shape = value.shape if value else ()
            on_grid = len(shape) == rank and shape[0] == 1 and math.prod(shape[2:]) > 1
            if bias is not None and value and on_grid:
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
