"""Stands in for `Replay` when a tape has an obstacle: the model's own code, an image at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
        upcoming = {
            module: iter([call.output if call.output in involved else None for call in calls])
            for module, calls in self._tape.calls.items()
            if any(call.output in involved for call in calls)
        }

        def exchange(
            module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any
        ) -> Any:
            """Put in the value that is given for a module's output, or else store that output."""
            output = run(*args, **kwargs)
            value, tensor = next(upcoming[module], None), main_tensor(output)
            if value is None or tensor is None:
                return output
            return with_main_tensor(output, values.setdefault(value, tensor).clone())

        tensors = [values[value].clone() for value in self._tape.inputs]
        with self._twin.observed(upcoming, exchange):
            output = main_tensor(self._twin.call(*self._arguments(tensors)))
        if self._tape.output is not None and output is not None:
            values[self._tape.output] = output
        if not all(value in values for value in wanted):
            raise ValueError("The model skips a chosen layer for some images.")
        return [values[value] for value in wanted]
