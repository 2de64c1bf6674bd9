"""The top of the dashboard: the image, class, layer and concept that all tabs share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from captum_vtcav.plots.canvas import ending
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import THUMBNAIL_SIDE, Look, first_missing
from captum_vtcav.widgets.panel import Context, Panel, Tiles, button, row, show
from captum_vtcav.widgets.worker import Task, Worker

PAGE = 8
_TOP_CLASSES = 5


class Chooser(Panel):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        selection, cavs = self.selection, self.analysis.cavs
        self.on_image: Callable[[], None] = lambda: None
        """Called when the chosen image has been through the model."""
        self._announced: Look | None = None
        self._first = 0
        # Thumbnails have a worker of their own: they appear even if the chosen image fails.
        self.reader = Worker(
            self._next_thumbnail, self._draw_thumbnails, context.lock, context.background
        )
        self._top: list[int] = []
        self._class_labels: dict[str, int] = {}
        self._tiles = Tiles("image", PAGE, THUMBNAIL_SIDE, self._choose_image)
        self._earlier = button(
            "", lambda: self._turn(-PAGE), icon="chevron-left", tooltip="Earlier images"
        )
        self._later = button(
            "", lambda: self._turn(PAGE), icon="chevron-right", tooltip="Later images"
        )
        self._position, self._heading = w.HTML(), w.HTML()
        self.upload = w.FileUpload(accept="image/*", multiple=True, layout={"width": "120px"})
        self.upload.observe(
            lambda change: self.attempt(self._receive) if change["new"] else None, "value"
        )
        self._classes = [button("", self._class_action(rank)) for rank in range(_TOP_CLASSES)]
        for control in self._classes:
            control.layout.max_width = "200px"
            control.add_class("vtcav-class")
        options = {
            "style": {"description_width": "initial"},
            "layout": {"flex": "1 1 165px", "max_width": "260px"},
        }
        self._search = w.Combobox(placeholder="Search all classes", layout={"width": "150px"})
        self._search.observe(self._searched, "value")
        self._layer = w.Dropdown(description="Layer", options=self.analysis.layers, **options)
        self._concept = w.Dropdown(
            description="Concept", options=cavs.concepts if cavs else [], **options
        )
        opacity = w.FloatSlider(description="Opacity", max=1, step=0.05, readout=False, **options)
        for name, control in (
            ("layer", self._layer),
            ("concept", self._concept),
            ("opacity", opacity),
        ):
            w.link((selection, name), (control, "value"))
            control.add_class(f"vtcav-{name}-picker")
        show(self._concept, cavs is not None)
        selection.observe(self._reveal, "image")
        self.widget.children = [
            row(
                self._earlier,
                self._later,
                self.upload,
                self._position,
                self.status,
                align_items="center",
            ),
            self._tiles.widget,
            self._heading,
            row(*self._classes),
            row(self._search, self._layer, self._concept, opacity, margin="4px 0 6px"),
        ]

    @property
    def visible(self) -> bool:
        return True

    def next_task(self) -> Task | None:
        return first_missing([self.analysis.look(self.selection.image)] * bool(self._page()))

    def draw(self) -> None:
        analysis, gallery = self.analysis, self.analysis.gallery
        subject = self.subject()
        if subject is not None and subject.look is not self._announced:
            self._announced = subject.look
            self.on_image()
        self._top = subject.look.ranking if subject else []
        for rank, control in enumerate(self._classes):
            show(control, rank < len(self._top))
        if subject is None or analysis.classes is None:
            self._heading.value = markup.text(
                len(gallery) and gallery.name(self.selection.image), "heading"
            )
            return

        def described(index: int) -> str:
            return f"{subject.look.probabilities[index]:.1%} {analysis.class_name(index)}"

        for index, control in zip(self._top, self._classes, strict=False):
            control.description = control.tooltip = described(index)
            control.button_style = "primary" if index == subject.target else ""
        label = analysis.label_of(subject.index)
        labelled = "" if label is None else f", labelled {analysis.class_name(label)}"
        chance = subject.look.probabilities[subject.target]
        explained = f"{analysis.class_name(subject.target)} ({chance:.1%})"
        self._heading.value = markup.text(
            f"{ending(gallery.name(subject.index), 40)}{labelled}: explaining {explained}",
            "heading",
        )
        if not self._class_labels:
            self._class_labels = {
                f"{name} [{i}]": i for i, name in enumerate(analysis.classes.names)
            }
            self._search.options = list(self._class_labels)
        if not self._layer.options:
            self._layer.options = analysis.layers
            self.selection.layer = subject.layer

    def follow_selection(self) -> None:
        self.worker.wake()
        self.reader.wake()

    def _next_thumbnail(self) -> Task | None:
        return first_missing([self.analysis.thumbnail(index) for index in self._page()])

    def _draw_thumbnails(self) -> None:
        gallery, page = self.analysis.gallery, self._page()
        thumbnails = [(i, self.analysis.thumbnail(i).value, [gallery.short_name(i)]) for i in page]
        self._tiles.show(thumbnails, self.selection.image)
        self._earlier.disabled, self._later.disabled = page.start == 0, page.stop == len(gallery)
        position = markup.text(f"{page.start + 1} to {page.stop} of {len(gallery):,}")
        self._position.value = markup.text(gallery.problem, "problem") or position

    def _page(self) -> range:
        return range(self._first, min(self._first + PAGE, len(self.analysis.gallery)))

    def _turn(self, step: int) -> None:
        if 0 <= self._first + step < len(self.analysis.gallery):
            self._first += step
            self.reader.wake()

    def _reveal(self, change: Any) -> None:
        self._first, self.notice = change["new"] // PAGE * PAGE, ""

    def _choose_image(self, index: int) -> None:
        with self.selection.hold_trait_notifications():
            self.selection.image, self.selection.target = index, None

    def _class_action(self, rank: int) -> Any:
        return lambda: setattr(self.selection, "target", self._top[rank])

    def _searched(self, change: Any) -> None:
        if change["new"] in self._class_labels:
            self.selection.target = self._class_labels[change["new"]]
            self._search.value = ""

    def _receive(self) -> None:
        files, self.upload.value = self.upload.value, ()
        problems = []
        for file in files:
            try:
                self._choose_image(
                    self.analysis.gallery.upload(file["name"], bytes(file["content"]))
                )
            except ValueError as error:
                problems.append(str(error))
        self.notice = " ".join(problems)
        self.reader.wake()
