"""Run any stretch of a tape on many images at once.

Tensors come and go stacked, with shape (rows, *recorded shape). Inside, the rows are merged into
the first recorded axis, which is the ordinary batch form that most operations take as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from captum_vtcav.model import operations
from captum_vtcav.model.kernels import is_sliding_convolution
from captum_vtcav.model.prepared import Prepared
from captum_vtcav.model.tape import Op, Tape, Value

Relu = Callable[[Tensor], Tensor]

# Their results share no memory with anything, and their gradients do not need them.
_FRESH = operations.CONVOLUTIONS | {"add", "batch_norm"}


@dataclass(slots=True)
class _Step:
    name: str
    run: Callable[..., list[Tensor]]
    inputs: list[Value]
    outputs: list[Value]
    last_use: tuple[Value, ...] = ()


class Replay:
    def __init__(self, tape: Tape, prepared: Prepared) -> None:
        self._tape = tape
        self._prepared = prepared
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
                step.run = self._prepared.convolution(op, None)
            elif rowwise and source and earlier:
                if operations.uses_running_statistics(op) and is_sliding_convolution(source):
                    earlier.run, earlier.outputs = (
                        self._prepared.convolution(source, op),
                        op.outputs,
                    )
                    step = earlier
                elif op.name == "relu":
                    step.run = lambda tensor: [tensor.relu_()]
                elif op.name == "add" and _adds_like_to_like(op):
                    step.run = lambda first, second: [first.add_(second)]
            if step.run is op and operations.uses_running_statistics(op):
                step.run = self._prepared.norm(op)
            if step is not earlier:
                steps.append(step)
            if rowwise and op.name in _FRESH and uses[op.outputs[0]] == 1:
                scratch[op.outputs[0]] = op, step
        seen = set(wanted)
        for step in reversed(steps):
            step.last_use = tuple(set(step.inputs) - seen)
            seen.update(step.inputs)
        return steps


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
