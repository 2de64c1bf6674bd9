"""The dashboard as a whole."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w

from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.scoring import require_cavset
from captum_vtcav.images.sources import ImageSource, Reader, Transform
from captum_vtcav.model.classes import ClassNames
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.network import Network
from captum_vtcav.model.twin import Model
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import Analysis
from captum_vtcav.widgets.cams import CAMPanel
from captum_vtcav.widgets.chooser import Chooser
from captum_vtcav.widgets.discover import DiscoverPanel
from captum_vtcav.widgets.explore import ExplorePanel
from captum_vtcav.widgets.export import MIME_TYPES, View, csv, report
from captum_vtcav.widgets.gallery import Gallery, Labels
from captum_vtcav.widgets.panel import Context, Panel, button, row
from captum_vtcav.widgets.selection import Selection
from captum_vtcav.widgets.survey import GlobalPanel
from captum_vtcav.widgets.worker import Worker
from captum_vtcav.writing import write_atomically


class Dashboard(w.VBox):
    """Browse images, classes, layers and concepts in a notebook cell.

    Args:
        cavs: `None` leaves the CAMs and Discover tabs.
        labels: Each image's true class, as a list or by file name, for the Global tab's filters.
        negatives: Images for the Discover tab to contrast with.
        layers: The layers on offer. By default those of `cavs`, or the model's default layers.
        layer_layout: The `layout` of the other classes; a widget has its own of that name.
        cache_bytes: The memory for results that were computed before.
        background: Work on other threads, so that controls stay live. By default on, except in
            Colab, which may hold back updates from other threads.

    Example:
        >>> dashboard = Dashboard(model, cavs, "photos", transform=transform, class_names=names)
        >>> dashboard.selection.concept = "striped"
    """

    def __init__(
        self,
        model: Model,
        cavs: CAVSet | None = None,
        images: ImageSource = (),
        transform: Transform | None = None,
        class_names: ClassNames = None,
        *,
        labels: Labels = None,
        negatives: ImageSource | None = None,
        layers: Sequence[str] | None = None,
        additional_forward_args: Any = None,
        layer_layout: Layout | None = None,
        multi_label: bool | None = None,
        cache_bytes: int = 256 * 2**20,
        background: bool | None = None,
    ) -> None:
        cavs = None if cavs is None else require_cavset(cavs).select(layers)
        network = Network(model, cavs.layers if cavs else layers or ())
        gallery = Gallery(images, Reader.for_model(network.twin.stem, transform), labels)
        self._analysis = Analysis(
            model,
            cavs,
            gallery,
            transform,
            class_names,
            network.layers,
            additional_forward_args,
            layer_layout,
            multi_label,
            cache_bytes,
        )
        titles = ["Explore", "Global"] * (cavs is not None) + ["CAMs", "Discover"]
        self.selection = Selection(self._analysis, titles)
        background = "google.colab" not in sys.modules if background is None else background
        self._guard = threading.RLock()
        context = Context(self._analysis, self.selection, self._guard, background)
        self.chooser = Chooser(context)
        self._discovery = DiscoverPanel(context, negatives)
        concept_panels = [ExplorePanel(context, cavs), GlobalPanel(context, cavs)] if cavs else []
        self.panels: dict[str, Panel] = {
            p.title: p for p in (*concept_panels, CAMPanel(context), self._discovery)
        }
        tabs = w.Tab([panel.widget for panel in self.panels.values()], titles=titles)
        w.link(
            (self.selection, "tab"), (tabs, "selected_index"), (titles.index, titles.__getitem__)
        )
        self._download = w.HTML()
        names = {"png": "View as PNG", "csv": "Scores as CSV", "html": "HTML report"}
        exports = [
            button(name, partial(self._offer, kind), icon="download")
            for kind, name in names.items()
        ]
        super().__init__(
            [
                w.HTML(markup.STYLE, layout={"display": "none"}),
                self.chooser.widget,
                tabs,
                row(*exports, self._download, align_items="center"),
            ]
        )
        self.add_class("vtcav")
        self.chooser.on_image = self._wake_panels
        self.selection.observe(self._selection_changed)
        self._selection_changed(None)

    @property
    def kept(self) -> CAVSet | None:
        """The concepts kept in the Discover tab."""
        return self._discovery.kept

    def wait(self, timeout: float = 600) -> Dashboard:
        """Block until the work for the current selection is done."""
        deadline = time.monotonic() + timeout
        workers = self._workers()
        while not all(worker.idle.is_set() for worker in workers):
            if not all(worker.idle.wait(deadline - time.monotonic()) for worker in workers):
                raise TimeoutError(f"The dashboard is still working after {timeout} s.")
        return self

    def to_frame(self) -> Any:
        """The scores of the current tab as a pandas table, once they are ready."""
        return self.wait()._view()[1]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the current view (.png), its scores (.csv) or a report of all tabs (.html)."""
        file = Path(path).expanduser()
        kind = file.suffix.lower().removeprefix(".")
        if kind not in MIME_TYPES:
            raise ValueError(f"Export to a .png, .csv or .html file, not {file.name!r}.")
        write_atomically(file, self.wait()._exported(kind))

    def close(self) -> None:
        if hasattr(self, "panels"):
            self.selection.unobserve_all()
            for worker in self._workers():
                worker.cancel()
        super().close()

    def __repr__(self) -> str:
        return f"Dashboard({len(self._analysis.gallery)} images)"

    def _workers(self) -> list[Worker]:
        return [self.chooser.worker, self.chooser.reader, *(p.worker for p in self.panels.values())]

    def _selection_changed(self, change: Any) -> None:
        self._download.value = ""
        self.chooser.follow_selection()
        self._wake_panels()

    def _wake_panels(self) -> None:
        for panel in self.panels.values():
            panel.follow_selection()

    def _view(self) -> View:
        panel = self.panels[self.selection.tab]
        with self._guard:
            view = panel.view()
        if view is None:
            error = panel.worker.error or self.chooser.worker.error
            raise ValueError(
                f"The {panel.title} tab has no finished result{f': {error}' if error else ' yet.'}"
            )
        return view

    def _exported(self, kind: str) -> bytes:
        figure, table = self._view()
        if kind != "html":
            return figure()._repr_png_() if kind == "png" else csv(table)
        with self._guard:
            views = {title: view for title, panel in self.panels.items() if (view := panel.view())}
        return report(f"Explanations of {self._analysis.gallery.name(self.selection.image)}", views)

    def _offer(self, kind: str) -> None:
        name = f"{'report' if kind == 'html' else self.selection.tab.lower()}.{kind}"
        try:
            link = markup.data_url(self._exported(kind), MIME_TYPES[kind])
            self._download.value = f'<a download="{name}" href="{link}">Download {name}</a>'
        except ValueError as error:
            self._download.value = markup.text(error, "problem")
