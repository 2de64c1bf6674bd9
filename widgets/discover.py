"""The Discover tab: find concepts in a class's images, name them, keep them, save them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets as w

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.discovery import DiscoveredConcepts, discover_concepts
from captum_vtcav.images.sources import ImageSource
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.panel import Context, OnRequestPanel, button, row, show
from captum_vtcav.widgets.worker import Task

if TYPE_CHECKING:
    import pandas as pd

MAX_CONCEPTS, MAX_IMAGES = 12, 200

_CROP_SIDE = 48


class DiscoverPanel(OnRequestPanel):
    title = "Discover"

    def __init__(self, context: Context, negatives: ImageSource | None) -> None:
        super().__init__(context)
        self._negatives = negatives
        self._request: Task | None = None
        self._found: DiscoveredConcepts | None = None
        self._drawn: DiscoveredConcepts | None = None
        self._saved: tuple[Path, CAVSet] | None = None
        self.kept: CAVSet | None = None
        labelled = {"description_width": "initial"}
        self.count = w.BoundedIntText(
            6,
            min=1,
            max=MAX_CONCEPTS,
            description="Concepts",
            style=labelled,
            layout={"width": "130px"},
        )
        self.start = button("Discover", lambda: self.attempt(self._begin), button_style="primary")
        self._summary, self._kept_text = w.HTML(), w.HTML()
        self._crops = [w.HTML() for _ in range(MAX_CONCEPTS)]
        self.names = [w.Text(layout={"width": "130px"}) for _ in self._crops]
        self.keep = [
            button("Keep", partial(self.attempt, partial(self._keep, i)))
            for i in range(MAX_CONCEPTS)
        ]
        self._rows = [
            row(*parts, align_items="center")
            for parts in zip(self._crops, self.names, self.keep, strict=True)
        ]
        self.path = w.Text("concepts.safetensors", description="File", style=labelled)
        self.save = button("Save", lambda: self.attempt(self._save))
        self._saving = row(
            self._kept_text, self.path, self.save, align_items="center", margin="8px 0 0"
        )
        self.widget.children = [
            row(self.start, self.count),
            self.status,
            self._summary,
            *self._rows,
            self._saving,
        ]

    def next_task(self) -> Task | None:
        return self._request

    def draw(self) -> None:
        found = self._found
        for index, line in enumerate(self._rows):
            show(line, found is not None and index < len(found.concepts))
        show(self._saving, self.kept is not None)
        if self.kept is not None:
            state = "Saved" if self._saved and self._saved[1] is self.kept else "Kept"
            self._kept_text.value = markup.text(
                f"{state}: {', '.join(self.kept.concepts)}", "heading"
            )
        if found is None:
            among = (
                "labelled as the chosen class"
                if self.analysis.gallery.labels
                else "of the dashboard"
            )
            self._summary.value = markup.text(
                f"Finds patterns at the chosen layer, in up to {MAX_IMAGES} images {among}."
            )
        elif found is not self._drawn:
            self._drawn = found
            self._draw(found)

    def view(self) -> tuple[Callable[[], Plot], pd.DataFrame] | None:
        return None if self._found is None else (self._found.plot, self._found.to_frame())

    def _draw(self, found: DiscoveredConcepts) -> None:
        (layer,), name = found.layers, self.analysis.class_name(found.target)
        self._summary.value = markup.text(
            f"At {layer}, these cover {found.coverage:.0%} of the positive attribution to {name}",
            "heading",
        )
        flags = found.flags(layer)
        for index, concept in enumerate(found.concepts):
            crops = ((markup.png(crop.numpy()), ()) for crop in found.examples[concept])
            auc = found[layer, concept].auc
            about = f"attribution {found.attribution[index]:.3f}" + (
                f", AUC {auc:.2f}" if auc is not None else ""
            )
            self._crops[index].value = (
                markup.figures(crops, _CROP_SIDE)
                + markup.text(f"{concept}: {about}")
                + markup.text(flags[concept], "doubt")
            )
            self._crops[index].layout.width = "440px"
            self.names[index].value, self.names[index].placeholder = "", f"Name {concept}"

    def _begin(self) -> None:
        subject, analysis, negatives = self.subject(), self.analysis, self._negatives
        if negatives is None:
            raise ValueError(
                "Discovery needs images without the class: Dashboard(..., negatives=...)."
            )
        if subject is None:
            raise ValueError("Choose an image and a class first.")
        everything = range(len(analysis.gallery))
        own = [
            i
            for i in everything
            if not analysis.gallery.labels or analysis.label_of(i) == subject.target
        ]
        own, count = own[:: -(-len(own) // MAX_IMAGES) or 1], self.count.value

        def run() -> None:
            found = discover_concepts(
                analysis.model,
                subject.layer,
                map(analysis.gallery.read, own),
                negatives,
                count,
                subject.target,
                analysis.transform,
                additional_forward_args=analysis.extra,
                layout=analysis.layout(subject.layer),
                progress=False,
            )
            if self._request is request:
                self._found, self._request = found, None

        request = self._request = Task(object(), f"Discovering in {len(own)} images", run, 0.5)

    def _keep(self, index: int) -> None:
        assert self._found is not None
        concept = self._found.concepts[index]
        chosen = self._found.select(concepts=[concept]).rename(
            {concept: self.names[index].value.strip() or concept}
        )
        self.kept = chosen if self.kept is None else self.kept.merge(chosen)

    def _save(self) -> None:
        assert self.kept is not None
        path = Path(self.path.value).expanduser().resolve()
        if path.exists() and not (self._saved and self._saved[0] == path):
            raise FileExistsError(f"{path} exists already. Choose another name.")
        self.kept.save(path)
        self._saved = path, self.kept
