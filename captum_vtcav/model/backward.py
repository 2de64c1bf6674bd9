"""Gradients of each image's logit at any values of a tape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_vtcav.model.batching import in_chunks, rows_at_once
from captum_vtcav.model.gradients import gradients
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.tape import Value

if TYPE_CHECKING:
    from captum_vtcav.model.network import Pass


def class_gradients(
    source: Pass, classes: Tensor, values: Sequence[Value]
) -> Iterator[tuple[slice, list[Tensor]]]:
    """A few rows at a time, each (rows, *recorded shape). The other values follow the first."""
    program, start = source.program, values[0]
    tape, head = program.tape, program.head
    seeds = head.seeds(classes.to(program.device))
    if recorded := _along_recording(source, seeds, values):
        yield slice(0, 1), recorded
        return
    context = tape.inputs if start in tape.inputs else program.engine.context(start, head.value)

    def work(rows: slice) -> list[Tensor]:
        given = {value: source.values[value][rows] for value in context}
        given[start] = leaf = source.values[start][rows].detach().requires_grad_()
        with torch.enable_grad():
            output, *inner = program.engine.run_merged(given, [head.value, *values[1:]])
        found = gradients([output], [leaf, *inner], [seeds[rows].view_as(output)])
        return [t.reshape(len(leaf), *v.shape) for t, v in zip(found, values, strict=True)]

    ops = tape.ops_after(start, head.value)
    size = program.batch_size or rows_at_once(ops, program.device, gradients=True)
    yield from in_chunks(len(classes), 1 if tape.obstacle else size, work)


def _along_recording(source: Pass, seeds: Tensor, values: Sequence[Value]) -> list[Tensor] | None:
    """Without a second forward pass, if the recording was of this image and kept its graph."""
    edges, end = source.edges, source.program.head.value
    if end in edges and all(value in edges for value in values):
        # Autograd refuses some in-place code and unused values, which a replay can cope with.
        with suppress(RuntimeError):
            ends = [edges[value] for value in values]
            seed = seeds.to(end.dtype).view(end.shape)
            found = torch.autograd.grad([edges[end]], ends, [seed], retain_graph=True)
            return [precise(gradient)[None] for gradient in found]
    return None
