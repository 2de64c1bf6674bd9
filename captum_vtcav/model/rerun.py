"""Stands in for `Replay` when a tape has an obstacle: the model's own code, an image at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.outputs import main_tensor, with_main_tensor
from captum_vtcav.model.replay import Relu
from captum_vtcav.model.tape import Tape, Value
from captum_vtcav.model.twin import Twin


class Rerun:
    def __init__(self, tape: Tape, twin: Twin, example: Inputs) -> None:
        self._tape = tape
        self._twin = twin
        self._arguments = example.arguments

    def context(self, start: Value, end: Value) -> list[Value]:
        return self._tape.inputs

    def affine_reach(self, start: Value, end: Value) -> list[Value]:
        return [start]

    def run(
        self, given: Mapping[Value, Tensor], wanted: Sequence[Value], relu: Relu | None = None
    ) -> list[Tensor]:
        if all(value in given for value in wanted):
            return [given[value] for value in wanted]
        rows = zip(*given.values(), strict=True)
        results = [self._run_row(dict(zip(given, row, strict=True)), wanted) for row in rows]
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def run_merged(self, given: Mapping[Value, Tensor], wanted: Sequence[Value]) -> list[Tensor]:
        """For a single row."""
        return self._run_row({value: row for value, (row,) in given.items()}, wanted)

    def _run_row(self, values: dict[Value, Tensor], wanted: Sequence[Value]) -> list[Tensor]:
        involved = {*values, *wanted}
        with ExitStack() as stack:
            for module, calls in self._tape.calls.items():
                outputs = [call.output if call.output in involved else None for call in calls]
                if any(outputs):
                    stack.enter_context(module.register_forward_hook(_exchange(outputs, values)))
            tensors = [values[value].clone() for value in self._tape.inputs]
            output = main_tensor(self._twin.call(*self._arguments(tensors)))
        if self._tape.output is not None and output is not None:
            values[self._tape.output] = output
        if not all(value in values for value in wanted):
            raise ValueError("The model skips a chosen layer for some images.")
        return [values[value] for value in wanted]


def _exchange(outputs: list[Value | None], values: dict[Value, Tensor]) -> Callable[..., Any]:
    """A hook that puts in the value given for a module's output, or else stores that output."""
    upcoming = iter(outputs)

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        value, tensor = next(upcoming, None), main_tensor(output)
        if value is None or tensor is None:
            return output
        return with_main_tensor(output, values.setdefault(value, tensor).clone())

    return hook
