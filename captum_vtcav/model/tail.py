"""Resuming the model at a layer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_vtcav.model import operations
from captum_vtcav.model.backward import class_gradients
from captum_vtcav.model.batching import rows_at_once
from captum_vtcav.model.kernels import has_quick_bfloat16
from captum_vtcav.model.layers import Site, patches_unread
from captum_vtcav.model.replay import Relu
from captum_vtcav.model.tape import Value

if TYPE_CHECKING:
    from captum_vtcav.model.network import Pass

_REDUCED_MACS = 5e7


class Tail:
    """The rest of the model as a function of one layer's features.

    It is split in two: `enter` is affine, so along a straight path it only has to run at the two
    ends, and `finish` is whatever remains. Every call says which image of the pass each row is.
    """

    def __init__(self, source: Pass, site: Site) -> None:
        program, tape = source.program, source.program.tape
        self.head = program.head
        ops = tape.ops_after(site.value, self.head.value)
        if not ops and not tape.obstacle:
            raise ValueError(f"Layer {site.name!r} does not affect the model's output.")
        if patches_unread(tape, site):
            raise ValueError(
                f"No gradient reaches the patches of layer {site.name!r}: from there on the model "
                "reads only its class token. Choose an earlier layer."
            )
        self.features = site.grid.features(source.values[site.value])
        self._source = source
        self._site, self._values, self._engine = site, source.values, program.engine
        self._context = program.engine.context(site.value, self.head.value)
        self._reach = program.engine.affine_reach(site.value, self.head.value)
        self.is_affine = self._reach == [self.head.value]
        self.has_side_inputs = bool(self._context or site.grid.other_tokens)
        self.macs, self.model_macs = operations.macs(ops), operations.macs(tape.ops)
        self.gains_from_reducing = (
            not tape.obstacle
            and not self.is_affine
            and self.macs >= _REDUCED_MACS
            and self.features.dtype == torch.float32
            and has_quick_bfloat16(program.device)
        )
        self.rows_at_once = program.batch_size or rows_at_once(ops, program.device, gradients=True)

    def __call__(self, features: Tensor, images: Tensor) -> Tensor:
        return self.finish(self.enter(features, images), images)

    def gradient(self, classes: Tensor) -> Tensor:
        """Of each image's logit for its class, at its features."""
        chunks = class_gradients(self._source, classes, [self._site.value])
        return self._site.grid.features(torch.cat([found for _, (found,) in chunks]))

    def enter(self, features: Tensor, images: Tensor) -> list[Tensor]:
        value, grid = self._site.value, self._site.grid
        original = self._values[value][images] if grid.other_tokens else None
        output = grid.output(features.to(value.dtype), value.shape, original)
        return self._engine.run(self._side(images) | {value: output}, self._reach)

    def finish(
        self,
        entered: Sequence[Tensor],
        images: Tensor,
        relu: Relu | None = None,
        *,
        reduced: bool = False,
    ) -> Tensor:
        """`reduced` runs the convolutions and dense layers in bfloat16."""
        reached = {v: tensor.to(v.dtype) for v, tensor in zip(self._reach, entered, strict=True)}
        with (
            torch.autocast(self.features.device.type, torch.bfloat16) if reduced else nullcontext()
        ):
            (logits,) = self._engine.run(self._side(images) | reached, [self.head.value], relu)
        return self.head.scores(logits)

    def _side(self, images: Tensor) -> dict[Value, Tensor]:
        return {value: self._values[value][images] for value in self._context}
