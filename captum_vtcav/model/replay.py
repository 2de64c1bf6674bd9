"""Run any stretch of a tape on many images at once.

Tensors come and go stacked, with shape (rows, *recorded shape). Inside, the rows are merged into
the first recorded axis, which is the ordinary batch form that most operations take as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from captum_vtcav.model import operations
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.kernels import is_sliding_convolution
from captum_vtcav.model.tape import Op, Tape, Value

Relu = Callable[[Tensor], Tensor]
Kernel = tuple[Tensor, Tensor | None, tuple[Op | None, ...]]
"""A prepared weight and bias, with the operations that keep the tensors of its key alive."""
Kernels = dict[Hashable, Kernel | None]

# Their results share no memory with anything, and their gradients do not need them.
_FRESH = operations.CONVOLUTIONS | {"add", "batch_norm"}
_GPU_UNPREPARED_ROWS = 16


@dataclass(slots=True)
class _Step:
    name: str
    run: Callable[..., list[Tensor]]
    inputs: list[Value]
    outputs: list[Value]
    last_use: tuple[Value, ...] = ()


class Replay:
    def __init__(self, tape: Tape, kernels: Kernels) -> None:
        self._tape = tape
        self._kernels = kernels
        self._plans: dict[tuple[frozenset[Value], tuple[Value, ...]], list[_Step]] = {}

    def context(self, start: Value, end: Value) -> list[Value]:
        """What it takes besides `start` to compute `end`: skip connections and side branches."""
        ops = self._tape.ops_after(start, end)
        affected = {start}.union(*(op.outputs for op in ops))
        return list(dict.fromkeys(v for op in ops for v in op.inputs if v not in affected))

    def affine_reach(self, start: Value, end: Value) -> list[Value]:
        """The furthest values on the way to `end` that are affine in `start`."""
        affine, varying, reach = {start}, {start}, []
        for op in self._tape.ops_after(start, end):
            moved = varying.intersection(op.inputs)
            if moved <= affine and operations.is_affine(op, varying):
                affine.update(op.outputs)
            else:
                reach += [value for value in op.inputs if value in affine]
            varying.update(op.outputs)
        return [end] if end in affine else list(dict.fromkeys(reach))

    def run(
        self, given: Mapping[Value, Tensor], wanted: Sequence[Value], relu: Relu | None = None
    ) -> list[Tensor]:
        rows = len(next(iter(given.values())))
        merged = self.run_merged(given, wanted, relu)
        return [tensor.view(rows, *v.shape) for tensor, v in zip(merged, wanted, strict=True)]

    def run_merged(
        self, given: Mapping[Value, Tensor], wanted: Sequence[Value], relu: Relu | None = None
    ) -> list[Tensor]:
        """The very tensors that later operations read, so that they have gradients."""
        key = frozenset(given), tuple(wanted)
        if key not in self._plans:
            self._plans[key] = self._plan(*key)
        values = {value: _merge(tensor) for value, tensor in given.items()}
        for step in self._plans[key]:
            tensors = [values[value] for value in step.inputs]
            results = [relu(*tensors)] if relu and step.name == "relu" else step.run(*tensors)
            values.update(zip(step.outputs, results, strict=True))
            for value in step.last_use:
                del values[value]
        return [values[value] for value in wanted]

    def _plan(self, given: frozenset[Value], wanted: tuple[Value, ...]) -> list[_Step]:
        ops = self._tape.ops_between(given, wanted)
        uses = Counter([*wanted, *(value for op in ops for value in op.inputs)])
        steps: list[_Step] = []
        scratch: dict[Value, tuple[Op, _Step]] = {}  # results that only one operation reads
        for op in ops:
            rowwise = operations.is_rowwise(op)
            source, earlier = scratch.get(op.inputs[0], (None, None))
            step = _Step(op.name, op if rowwise else _vectorised(op), op.inputs, op.outputs)
            if rowwise and is_sliding_convolution(op):
                step.run = self._convolution(op, None)
            elif rowwise and source and earlier:
                if operations.uses_running_statistics(op) and is_sliding_convolution(source):
                    earlier.run, earlier.outputs = self._convolution(source, op), op.outputs
                    step = earlier
                elif op.name == "relu":
                    step.run = lambda tensor: [tensor.relu_()]
                elif op.name == "add" and _adds_like_to_like(op):
                    step.run = lambda first, second: [first.add_(second)]
            if step.run is op and operations.uses_running_statistics(op):
                step.run = self._norm(op)
            if step is not earlier:
                steps.append(step)
            if rowwise and op.name in _FRESH and uses[op.outputs[0]] == 1:
                scratch[op.outputs[0]] = op, step
        seen = set(wanted)
        for step in reversed(steps):
            step.last_use = tuple(set(step.inputs) - seen)
            seen.update(step.inputs)
        return steps

    def _convolution(self, op: Op, norm: Op | None) -> Callable[[Tensor], list[Tensor]]:
        """A convolution in the memory layout that is fastest, with its batch norm folded in."""
        options = {k: v for k, v in op.kwargs.items() if k not in ("input", "weight", "bias")}
        kernels = self._kernels  # holding `self` would make a cycle, and keep them past the call

        normalise = norm and self._norm(norm)
        weight, bias = op.argument(1, "weight"), op.argument(2, "bias")
        key = id(weight), id(norm and norm.argument(1, "running_mean"))

        def convolve(tensor: Tensor) -> list[Tensor]:
            too_few = len(tensor) <= (1 if tensor.is_cpu else _GPU_UNPREPARED_ROWS)
            if key not in kernels and too_few:  # to repay preparing, unless more rows follow
                kernels[key] = None
                return normalise(*op(tensor)) if normalise else op(tensor)
            prepared = kernels[key] = kernels.get(key) or _prepare(weight, bias, op, norm)
            if torch.is_autocast_enabled(tensor.device.type):  # it would cast on every call
                low = (*key, "reduced")
                prepared = kernels[low] = kernels.get(low) or _reduced(prepared)
            return [op.function(_channels_last(tensor), *prepared[:2], *op.args[3:], **options)]

        return convolve

    def _norm(self, op: Op) -> Callable[[Tensor], list[Tensor]]:
        """A batch norm as a product and a sum, whose gradient costs a fraction of its own."""
        kernels = self._kernels

        def normalise(tensor: Tensor) -> list[Tensor]:
            if not tensor.requires_grad:
                return op(tensor)
            key = id(op.argument(1, "running_mean")), tensor.dtype, tensor.ndim
            if (prepared := kernels.get(key)) is None:
                shape = -1, *[1] * (tensor.ndim - 2)
                scale, shift = (t.to(tensor.dtype).view(shape) for t in _scale_and_shift(op, None))
                prepared = kernels[key] = scale, shift, (op,)
            assert prepared[1] is not None
            return [torch.addcmul(prepared[1], tensor, prepared[0])]

        return normalise


def _prepare(weight: Tensor, bias: Tensor | None, op: Op, norm: Op | None) -> Kernel:
    if norm is None:
        return _channels_last(weight), bias, (op, norm)
    scale, shift = _scale_and_shift(norm, bias)
    layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
    folded = torch.empty_like(weight, memory_format=layout)
    torch.mul(weight, scale.view(-1, *[1] * (weight.ndim - 1)), out=folded)
    return folded, shift.to(weight.dtype), (op, norm)


def _reduced(kernel: Kernel) -> Kernel:
    weight, bias, owners = kernel
    return weight.bfloat16(), None if bias is None else bias.bfloat16(), owners


def _scale_and_shift(norm: Op, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    mean, variance = norm.argument(1, "running_mean"), norm.argument(2, "running_var")
    gain, offset = norm.kwargs.get("weight"), norm.kwargs.get("bias")
    scale = torch.rsqrt(precise(variance) + norm.kwargs["eps"]) * (1 if gain is None else gain)
    shift = ((0 if bias is None else bias) - precise(mean)) * scale
    return scale, shift if offset is None else shift + offset


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _adds_like_to_like(op: Op) -> bool:
    kinds = {(value.shape, value.dtype) for value in op.inputs}
    return len(op.inputs) == len(op.args) == 2 and not op.kwargs and len(kinds) == 1


def _merge(stacked: Tensor) -> Tensor:
    return stacked.flatten(0, 1) if stacked.ndim > 1 else stacked


def _vectorised(op: Op) -> Callable[..., list[Tensor]]:
    def run(*merged: Tensor) -> list[Tensor]:
        rows = len(merged[0]) // (op.inputs[0].shape or (1,))[0]
        stacked = [t.view(rows, *v.shape) for t, v in zip(merged, op.inputs, strict=True)]
        # vmap would loop over these itself on a CPU, with a warning.
        loop = op.name in operations.FUSED_ATTENTION and merged[0].device.type == "cpu"
        apply = partial(_row_by_row, op) if loop else torch.vmap(op)
        return [_merge(result) for result in apply(*stacked)]

    return run


def _row_by_row(op: Op, *stacked: Tensor) -> list[Tensor]:
    results = [op(*row) for row in zip(*stacked, strict=True)]
    return [torch.stack(column) for column in zip(*results, strict=True)]
