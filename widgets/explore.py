"""The Explore tab: one image, concept by concept and layer by layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import ipywidgets as w
import numpy as np
from torch import Tensor

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.explanations import REASONS
from captum_vtcav.plots.canvas import Plot, ending
from captum_vtcav.plots.concepts import local_figure
from captum_vtcav.results import frame
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import Result, first_missing
from captum_vtcav.widgets.panel import Context, Panel, Subject, Tiles, row, show_image
from captum_vtcav.widgets.worker import Task

if TYPE_CHECKING:
    import pandas as pd

_SIDE, _LAYER_SIDE, _EXAMPLE_SIDE = 300, 88, 56


class ExplorePanel(Panel):
    title = "Explore"

    def __init__(self, context: Context, cavs: CAVSet) -> None:
        super().__init__(context)
        self._cavs = cavs
        self.overlay = w.Image(layout={"width": f"{_SIDE}px", "margin": "0 0 4px"}).add_class(
            "vtcav-overlay"
        )
        self._about = w.HTML(layout={"margin": "0"})
        self.scores = w.HTML(layout={"flex": "1 1 320px", "margin": "0"}).add_class("vtcav-scores")
        self._strip = Tiles(
            "layer",
            len(cavs.layers),
            _LAYER_SIDE,
            lambda name: setattr(self.selection, "layer", name),
        )
        self._strip_heading = w.HTML()
        picture = w.VBox(
            [self.overlay, self._about],
            layout={"width": f"{_SIDE}px", "margin": "0 16px 0 0", "overflow": "hidden"},
        )
        self._body = w.VBox([row(picture, self.scores), self._strip_heading, self._strip.widget])
        self.widget.children = [self._body, self.status]

    def next_task(self) -> Task | None:
        subject = self.subject()
        if subject is None or not self.visible:
            return None
        here = [
            self._attribution(subject, subject.layer, target) for target in self._classes(subject)
        ]
        others = [layer for layer in reversed(self._cavs.layers) if layer != subject.layer]
        return first_missing(here + [self._attribution(subject, k, subject.target) for k in others])

    def draw(self) -> None:
        subject = self.subject()
        self._body.layout.visibility = "hidden" if subject is None else None
        if subject is None:
            return
        concept, opacity = str(self.selection.concept), self.selection.opacity
        index = self._cavs.concepts.index(concept)
        overlays = {
            k: subject.look.overlay(maps[index], opacity) for k, maps in subject.look.maps.items()
        }
        show_image(self.overlay, markup.png(overlays[subject.layer], 2 * _SIDE))
        self._about.value = markup.colour_bar("as the negatives", "as the examples") + markup.text(
            self._emptiness(subject, concept)
        )
        self.scores.value = self._table(subject, concept) + self._examples(subject.layer, concept)
        name = self.analysis.class_name(subject.target)
        self._strip_heading.value = markup.text(
            f"{concept} at each layer, with its attribution to {name}", "heading"
        )
        tiles = []
        for layer, pixels in overlays.items():
            scores = self._attribution(subject, layer, subject.target).value
            score = "…" if scores is None else f"{scores[index, 0]:.3f}"
            tiles.append((layer, markup.png(pixels, _LAYER_SIDE), [ending(layer, 15), score]))
        self._strip.show(tiles, subject.layer)

    def view(self) -> tuple[Callable[[], Plot], pd.DataFrame] | None:
        subject, cavs = self.subject(), self._cavs
        if subject is None:
            return None
        shown = [(k, subject.target) for k in cavs.layers]
        shown += [(subject.layer, target) for target in self._classes(subject)[1:]]
        ready = {
            key: s for key in shown if (s := self._attribution(subject, *key).value) is not None
        }
        if len(ready) < len(shown):
            return None
        concept, look = str(self.selection.concept), subject.look
        index, opacity = cavs.concepts.index(concept), self.selection.opacity

        def figure() -> Plot:
            overlays = [[look.overlay(maps[index], opacity)] for maps in look.maps.values()]
            scores = np.stack([ready[k, subject.target][index, None].numpy() for k in cavs.layers])
            classes = [self.analysis.class_name(subject.target)]
            return local_figure(look.picture, overlays, scores, cavs.layers, [concept], classes)

        about = {"image": self.analysis.gallery.name(subject.index)}
        return figure, frame(
            [
                about
                | {"layer": layer, "concept": name, "target": target}
                | {"class_name": self.analysis.class_name(target), "score": float(score)}
                for (layer, target), scores in ready.items()
                for name, score in zip(cavs.concepts, scores, strict=True)
            ]
        )

    def _attribution(self, subject: Subject, layer: str, target: int) -> Result[Tensor]:
        return self.analysis.attribution(subject.index, subject.look, layer, target)

    def _classes(self, subject: Subject) -> list[int]:
        """The chosen class, then the top three."""
        return list(dict.fromkeys([subject.target, *subject.look.ranking[:3]]))

    def _table(self, subject: Subject, concept: str) -> str:
        classes = self._classes(subject)
        columns = [self._attribution(subject, subject.layer, target).value for target in classes]
        longest = max([0.1, *(float(column.max()) for column in columns if column is not None)])
        rows = {
            name: [
                markup.WAITING if c is None else markup.bar(float(c[index]), longest)
                for c in columns
            ]
            for index, name in enumerate(self._cavs.concepts)
        }
        names = [self.analysis.class_name(target).split(",")[0] for target in classes]
        heading = markup.text(f"Attribution at {subject.layer}", "heading")
        return heading + markup.table(["", *names], rows, concept, self._cavs.flags(subject.layer))

    def _examples(self, layer: str, concept: str) -> str:
        cav, examples = self._cavs[layer, concept], self._cavs.examples[concept][:5]
        tested = (
            "too few to test" if cav.auc is None else f"AUC {cav.auc:.2f}, p = {cav.p_value:.3f}"
        )
        return (
            markup.text(f"Examples of {concept}", "heading")
            + markup.figures(
                ((markup.png(pixels.numpy()), []) for pixels in examples), _EXAMPLE_SIDE
            )
            + markup.text(f"{cav.n_examples} examples, {cav.n_negatives} negatives; {tested}")
        )

    def _emptiness(self, subject: Subject, concept: str) -> str:
        if subject.look.maps[subject.layer][self._cavs.concepts.index(concept)].any():
            return ""
        return f"The map is empty: {REASONS[self._cavs[subject.layer, concept].separates]}."
