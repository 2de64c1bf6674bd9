"""The Global tab: one class over many images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import ipywidgets as w
import torch

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.explanations import GlobalExplanation
from captum_vtcav.concepts.visual_tcav import VisualTCAV
from captum_vtcav.model.inputs import Inputs, isolated
from captum_vtcav.model.network import Network
from captum_vtcav.plots.canvas import Plot, ending
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import THUMBNAIL_SIDE, first_missing
from captum_vtcav.widgets.panel import Context, OnRequestPanel, Tiles, button, row, show
from captum_vtcav.widgets.worker import Task

if TYPE_CHECKING:
    import pandas as pd

_EXTREMES = 4
_LAYER_PASSES_PER_STEP = 16


@dataclass(eq=False)
class _Survey:
    """A run keeps the class and filters that it started with, whatever is browsed meanwhile."""

    target: int
    layers: list[str]
    candidates: list[int]
    only_misclassified: bool
    seen: int = 0
    indices: list[int] = field(default_factory=list)
    result: GlobalExplanation | None = None


class GlobalPanel(OnRequestPanel):
    title = "Global"

    def __init__(self, context: Context, cavs: CAVSet) -> None:
        super().__init__(context)
        self._cavs, self._lock = cavs, context.lock
        self._survey: _Survey | None = None
        options = {"indent": False, "layout": {"width": "auto", "margin": "2px 12px"}}
        self.all_layers = w.Checkbox(True, description="All layers", **options)
        self.only_class = w.Checkbox(
            True, description="Only images labelled as the class", **options
        )
        self.only_misclassified = w.Checkbox(description="Only misclassified", **options)
        for control in self.only_class, self.only_misclassified:
            show(control, self.analysis.gallery.labels is not None)
        self.start = button(
            "Explain the class", lambda: self.attempt(self._begin), button_style="primary"
        )
        self.table = w.HTML().add_class("vtcav-global")
        self._headings = w.HTML(), w.HTML()
        self.extremes = [
            Tiles("extreme", _EXTREMES, THUMBNAIL_SIDE, self._explore) for _ in range(2)
        ]
        ends = (
            w.VBox([h, t.widget], layout={"margin": "0 14px 0 0"})
            for h, t in zip(self._headings, self.extremes, strict=True)
        )
        controls = row(self.start, self.all_layers, self.only_class, self.only_misclassified)
        self.widget.children = [controls, self.status, self.table, row(*ends)]

    @property
    def result(self) -> GlobalExplanation | None:
        return self._survey.result if self._survey else None

    def next_task(self) -> Task | None:
        survey = self._survey
        if survey is None:
            return None
        total = len(survey.candidates)
        thumbnails = first_missing(
            [self.analysis.thumbnail(i) for end in self._ends() for i, _ in end]
        )
        if thumbnails or survey.seen == total:
            return thumbnails
        label = f"Image {survey.seen + 1} of {total}"
        return Task(
            (survey, survey.seen), label, lambda: self._advance(survey), survey.seen / total
        )

    def draw(self) -> None:
        survey, result = self._survey, self.result
        if survey is None or result is None:
            finished = survey is not None and survey.seen == len(survey.candidates)
            advice = "Averages each concept's attribution to the chosen class over the images."
            self.table.value = markup.text("No image passes the filters." if finished else advice)
        else:
            longest = max(0.05, float(result.mean.max()) * 1.25)
            cells = zip(
                result.concepts,
                result.mean.T.tolist(),
                result.interval.transpose(0, 1).tolist(),
                strict=True,
            )
            rows = {
                name: [markup.bar(m, longest, i) for m, i in zip(means, intervals, strict=True)]
                for name, means, intervals in cells
            }
            heading = markup.text(result._headline(), "heading")
            columns = ["", *(ending(layer, 15) for layer in result.layers)]
            self.table.value = heading + markup.table(
                columns, rows, self.selection.concept, self._cavs.flags(self._layer())
            )
        for word, heading_widget, tiles, end in zip(
            ("most", "least"), self._headings, self.extremes, self._ends(), strict=True
        ):
            title = end and f"{self.selection.concept} counts {word} at {self._layer()}"
            heading_widget.value = markup.text(title, "heading")
            name, thumbnail = self.analysis.gallery.short_name, self.analysis.thumbnail
            tiles.show([(i, thumbnail(i).value, [name(i), f"{score:.3f}"]) for i, score in end])

    def view(self) -> tuple[Callable[[], Plot], pd.DataFrame] | None:
        result = self.result
        return None if result is None else (result.plot, result.to_frame(per_image=True))

    def _begin(self) -> None:
        subject, analysis = self.subject(), self.analysis
        if subject is None:
            raise ValueError("Choose an image and a class first.")
        candidates = list(range(len(analysis.gallery)))
        labelled = analysis.gallery.labels is not None
        if labelled and self.only_class.value:
            candidates = [i for i in candidates if analysis.label_of(i) == subject.target]
        layers = self._cavs.layers if self.all_layers.value else [subject.layer]
        self._survey = _Survey(
            subject.target, layers, candidates, labelled and self.only_misclassified.value
        )

    @isolated
    def _advance(self, survey: _Survey) -> None:
        analysis, step = self.analysis, max(1, _LAYER_PASSES_PER_STEP // len(survey.layers))
        chunk = survey.candidates[survey.seen : survey.seen + step]
        images = {index: analysis.gallery.read(index) for index in chunk}
        if survey.only_misclassified:
            network = Network(analysis.model)
            images = {
                index: image
                for index, image in images.items()
                if analysis.label_of(index)
                not in (None, int(network.logits(Inputs.of(image, analysis.extra)).argmax()))
            }
        result = survey.result
        if images:
            more = VisualTCAV(analysis.model, self._cavs, analysis.class_names).explain_global(
                list(images.values()),
                survey.target,
                layers=survey.layers,
                additional_forward_args=analysis.extra,
                progress=False,
            )
            more = replace(more, names=[analysis.gallery.name(index) for index in images])
            result = more if result is None else _joined(result, more)
        with self._lock:
            survey.result, survey.seen = result, survey.seen + len(chunk)
            survey.indices += images

    def _layer(self) -> str:
        layers = self._survey.layers if self._survey else self._cavs.layers
        return str(self.selection.layer) if self.selection.layer in layers else layers[-1]

    def _ends(self) -> tuple[list[tuple[int, float]], list[tuple[int, float]]]:
        """The images, with their scores, in which the chosen concept counts most and least."""
        if self._survey is None or (result := self._survey.result) is None:
            return [], []
        layer, concept = (
            result.layers.index(self._layer()),
            result.concepts.index(str(self.selection.concept)),
        )
        scores = zip(self._survey.indices, result.scores[:, layer, concept].tolist(), strict=True)
        ranked = sorted(scores, key=lambda pair: -pair[1])
        count = min(_EXTREMES, (len(ranked) + 1) // 2)
        return ranked[:count], ranked[count:][::-1][:count]

    def _explore(self, index: int) -> None:
        selection, layer = self.selection, self._layer()
        with selection.hold_trait_notifications():
            selection.image, selection.layer, selection.tab = index, layer, "Explore"
            selection.target = self._survey and self._survey.target


def _joined(first: GlobalExplanation, second: GlobalExplanation) -> GlobalExplanation:
    def both(name: str) -> torch.Tensor:
        return torch.cat([getattr(first, name), getattr(second, name)])

    return replace(
        first,
        scores=both("scores"),
        presence=both("presence"),
        kept=both("kept"),
        predictions=both("predictions"),
        names=first.names + second.names,
    )
