"""Integrated Gradients in a layer's feature space (Eq. 3), for several classes at once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from captum_vtcav.concepts.quadrature import (
    MAX_SPLITS,
    CellRelu,
    Panels,
    points_per_panel,
    trapezoid,
)
from captum_vtcav.model.batching import in_chunks
from captum_vtcav.model.gradients import gradients
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.replay import Relu
from captum_vtcav.model.tail import Tail

_TOLERANCE = 0.04
"""How much of the largest logit change a panel's gradients may fail to account for."""
_REDUCED_TOLERANCE = _TOLERANCE / 3


class Path:
    """The straight lines from a baseline to the features of some images of a pass."""

    def __init__(self, tail: Tail, images: Tensor, baseline: Tensor, logits: Tensor) -> None:
        """`baseline` has one row, or one per image. `logits` are those at the features."""
        self._tail, self._images = tail, images
        self._features = tail.features[images].requires_grad_()
        self._baseline = baseline.to(self._features).expand_as(self._features)
        with torch.enable_grad():
            self._end = tail.enter(self._features, images)
        # Without side inputs, images that share a baseline share its logits too.
        own = slice(None) if len(baseline) > 1 or tail.has_side_inputs else slice(1)
        start = tail.enter(self._baseline[own], images[own])
        self._logits = tail.finish(start, images[own]).expand_as(logits), logits
        self._start = [precise(s).expand_as(e) for s, e in zip(start, self._end, strict=True)]
        self._step = [e.detach() - s for s, e in zip(self._start, self._end, strict=True)]
        self.change = logits - self._logits[0]
        # The largest gain, unless every logit falls and that would ask for needless precision.
        self._scale = torch.maximum(self.change, 0.1 * self.change.abs()).amax(1)
        self._known = {
            (image, float(root)): row
            for root, rows in enumerate(self._logits)
            for image, row in enumerate(rows)
        }
        """The logits so far, by image and by the root of the position on its path."""
        self._reduced = False

    def integrate(
        self, classes: Tensor, wanted: Tensor, n_steps: int | None, *, may_reduce: bool
    ) -> Tensor:
        """(N, T, C, *grid) for `classes`, (N, T). Entries that are not `wanted` may be zero."""
        self._classes = classes
        self._totals = [[torch.zeros_like(step) for step in self._step] for _ in classes.T]
        wanted = wanted.cpu()
        images = wanted.any(1).nonzero()[:, 0]
        reducible = torch.zeros_like(images, dtype=torch.bool)
        if may_reduce and self._tail.gains_from_reducing and len(images):
            with suppress(RuntimeError):  # some operations refuse a mixture of precisions
                reducible = self._survive_reducing(images)
        for reduced in reducible.unique().tolist():
            self._reduced, chosen = reduced, images[reducible == reduced]
            if self._tail.is_affine:
                self._sum(chosen, torch.ones(1), torch.ones(1), wanted)
            elif n_steps is not None:
                self._sum(chosen, *trapezoid(n_steps), wanted)
            else:
                self._adapt(Panels.covering(chosen), wanted)
        difference = precise(self._features.detach()) - precise(self._baseline)
        result = difference.new_zeros(len(difference), len(self._totals), *difference.shape[1:])
        for column in wanted.any(0).nonzero()[:, 0].tolist():
            (mean_gradient,) = gradients(self._end, [self._features], self._totals[column])
            torch.mul(mean_gradient, difference, out=result[:, column])
        return result

    def _survive_reducing(self, images: Tensor) -> Tensor:
        """Whether bfloat16 leaves the logits of each image nearly as they are."""
        self._reduced = True
        errors = self._logits_at(images, torch.ones(len(images))) - self._logits[1][images]
        return (errors.abs().amax(1) <= _REDUCED_TOLERANCE * self._scale[images]).cpu()

    def _sum(self, images: Tensor, positions: Tensor, weights: Tensor, wanted: Tensor) -> None:
        def work(rows: slice) -> list[tuple[int, Tensor, list[Tensor], Tensor]]:
            index = torch.arange(rows.start, rows.stop)
            row_images, point = images[index // len(positions)], index % len(positions)
            points, scores = self._forward(row_images, positions[point], None)
            return [
                (column, row_images, gradients([scores[column]], points), weights[point])
                for column in wanted[row_images].any(0).nonzero()[:, 0].tolist()
            ]

        for _, sampled in in_chunks(len(images) * len(positions), self._tail.rows_at_once, work):
            for column, row_images, slopes, row_weights in sampled:
                sums = [_weighted(slope, row_weights[:, None]) for slope in slopes]
                self._add(column, row_images, sums)

    def _adapt(self, panels: Panels, wanted: Tensor) -> None:
        """Split each panel until its gradients add up to the change of the logit across it.

        An image and class is judged alone, so its result does not depend on its company.
        """
        tail = self._tail
        count = points_per_panel(tail.macs, tail.model_macs)
        rounding = 8 * torch.finfo(tail.features.dtype).eps * self._logits[1].abs().amax(1)
        tolerance = torch.maximum(_TOLERANCE * self._scale, rounding)
        pending = wanted[panels.images]
        for splits in range(MAX_SPLITS + 1):
            if not len(panels):
                return
            rise = self._rise(panels)
            allowed = tolerance[panels.images, None] + (torch.inf if splits == MAX_SPLITS else 0)

            def work(rows: slice, p: Panels = panels, todo: Tensor = pending) -> _Sampled:
                return self._sample(p[rows], count, todo[rows])

            for rows, sampled in in_chunks(len(panels), max(1, tail.rows_at_once // count), work):
                images = panels.images[rows]
                for column, sums in sampled.items():
                    pairs = zip(sums, self._step, strict=True)
                    gained = torch.stack([_dot(s, step[images]) for s, step in pairs]).sum(0)
                    close = (gained - rise[rows, column]).abs() <= allowed[rows, 0]
                    done = pending[rows, column] & (close | ~gained.isfinite()).cpu()
                    self._add(column, images[done], [total[done] for total in sums])
                    pending[rows, column] &= ~done
            again = pending.any(1)
            panels, pending = panels[again].split(), pending[again].repeat_interleave(2, 0)

    def _sample(self, panels: Panels, count: int, pending: Tensor) -> _Sampled:
        midpoints, widths = panels.cells(count)
        images = panels.images.repeat_interleave(count)
        points, scores = self._forward(images, midpoints.flatten(), CellRelu(midpoints, widths))
        return {
            column: [_weighted(slope, widths) for slope in gradients([scores[column]], points)]
            for column in pending.any(0).nonzero()[:, 0].tolist()
        }

    def _rise(self, panels: Panels) -> Tensor:
        """(panels, T): the change of each class's logit from one end of a panel to the other."""
        ends = [
            (image, root)
            for image, roots in zip(panels.images.tolist(), panels.roots.tolist(), strict=True)
            for root in roots
        ]
        if new := [end for end in dict.fromkeys(ends) if end not in self._known]:
            images, roots = torch.tensor(new, dtype=torch.float64).T
            found = self._logits_at(images.long(), roots.square())
            self._known.update(zip(new, found, strict=True))
        logits = torch.stack([self._known[end] for end in ends])
        return (logits[1::2] - logits[::2]).gather(1, self._classes[panels.images])

    def _logits_at(self, images: Tensor, positions: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            points = self._points(images[rows], positions[rows])
            return self._tail.finish(points, self._images[images[rows]], reduced=self._reduced)

        chunks = in_chunks(len(images), self._tail.rows_at_once, work)
        return torch.cat([found for _, found in chunks])

    def _points(self, images: Tensor, positions: Tensor) -> list[Tensor]:
        return [
            step[images].mul_(_per_row(positions, step)).add_(start[images])
            for start, step in zip(self._start, self._step, strict=True)
        ]

    def _forward(
        self, images: Tensor, positions: Tensor, relu: Relu | None
    ) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        points = [point.requires_grad_() for point in self._points(images, positions)]
        with torch.enable_grad():
            logits = self._tail.finish(points, self._images[images], relu, reduced=self._reduced)
            return points, logits.gather(1, self._classes[images]).unbind(1)

    def _add(self, column: int, images: Tensor, parts: Sequence[Tensor]) -> None:
        for total, part in zip(self._totals[column], parts, strict=True):
            total.index_add_(0, images.to(total.device), part)


_Sampled = dict[int, list[Tensor]]


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like).view(-1, *[1] * (like.ndim - 1))


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """Sum each group of consecutive rows, with `weights` of shape (groups, rows per group)."""
    groups, weights = torch.unflatten(rows, 0, weights.shape), weights.to(rows)
    total = groups[:, 0] * _per_row(weights[:, 0], rows)
    for place in range(1, groups.shape[1]):
        total.addcmul_(groups[:, place], _per_row(weights[:, place], rows))
    return total


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(tuple(range(1, first.ndim)))
