"""What the CAMs tab computes for one image, layer and class, piece by piece. No controls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from captum_vtcav.cams.explanation import METACAM
from captum_vtcav.cams.members import MemberMaps, name_members, weighted_sum
from captum_vtcav.plots.pictures import picture
from captum_vtcav.road.masks import keep_top, random_map
from captum_vtcav.road.metric import ROADMetric
from captum_vtcav.road.results import CONTROL
from captum_vtcav.road.thresholding import Thresholded
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import Analysis, Result
from captum_vtcav.widgets.panel import Subject

IMPUTED_SIDE = 80

USUAL = tuple(map(str, name_members(None)))


class Ensemble:
    def __init__(self, analysis: Analysis, subject: Subject, members: tuple[str, ...]) -> None:
        if not members:
            raise ValueError("Switch on at least one member.")
        self._analysis, self._subject, self.members = analysis, subject, members
        self._metric = ROADMetric(analysis.model, multi_label=analysis.multi_label)
        # The usual members share one pass, so switching one of them back on costs nothing.
        batches = [[name] for name in members if name not in USUAL]
        batches += [list(USUAL)] * (len(batches) < len(members))
        about = subject.index, subject.look, subject.layer, subject.target
        self.sources = [analysis.cams(*about, batch) for batch in reversed(batches)]
        found = {name: m for source in self.sources for name, m in (source.value or {}).items()}
        self.maps: dict[str, Tensor] = {}
        """(1, *size) each: MetaCAM, the members and the control. Empty until all are computed."""
        self.dropped: dict[str, str] = {}
        if all(name in found for name in members):
            scaled = MemberMaps.of({name: found[name] for name in members})
            fused = weighted_sum(torch.stack(list(scaled.maps.values()), 1))
            control = random_map(fused.shape[1:], seed=0)[None]
            self.maps, self.dropped = (
                {METACAM: fused, **scaled.maps, CONTROL: control},
                scaled.dropped[0],
            )

    def tuned(self, name: str) -> Result[Thresholded]:
        def compute() -> Thresholded:
            return self._metric.threshold(*self._arguments(self.maps[name]))

        return self._analysis.result(("tuned", *self._key(name)), f"Thresholding {name}", compute)

    def cut(self, name: str, k: float) -> Tensor:
        return keep_top(self.maps[name], [k])[0]

    def behind_score(self, name: str, k: float) -> Result[tuple[float, list[Any]]]:
        """The score with random ties at one k, and its imputed images with their captions."""

        def compute() -> tuple[float, list[Any]]:
            image = self._subject.look.image[0]
            curves = self._metric.curves(*self._arguments(self.cut(name, k)), return_images=True)
            assert curves.imputed is not None
            sides = zip(
                ("most", "least"), (curves.most, curves.least), curves.imputed[0], strict=True
            )
            return float(curves.score()), [
                (
                    markup.png(picture(filled, self._analysis.transform, image), IMPUTED_SIDE),
                    [f"{share:g}% {side}", f"p = {chance:.3f}"],
                )
                for side, chances, row in sides
                for share, chance, filled in zip(curves.percentiles, chances[0], row, strict=True)
            ]

        return self._analysis.result(("imputed", *self._key(name), k), "Imputing", compute)

    def _arguments(self, maps: Tensor) -> tuple[Tensor, Tensor, int, Any]:
        return self._subject.look.image, maps, self._subject.target, self._analysis.extra

    def _key(self, name: str) -> tuple[Any, ...]:
        subject = self._subject
        layer = None if name == CONTROL else subject.layer
        return (
            subject.index,
            subject.target,
            layer,
            frozenset(self.members) if name == METACAM else name,
        )
