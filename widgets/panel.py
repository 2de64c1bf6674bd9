"""What the parts of the dashboard share: a worker, a status line, and small controls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets as w

from captum_vtcav.plots.canvas import Plot
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import Analysis, Look
from captum_vtcav.widgets.selection import Selection
from captum_vtcav.widgets.worker import Task, Worker

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Context:
    analysis: Analysis
    selection: Selection
    lock: threading.RLock
    background: bool


@dataclass(frozen=True)
class Subject:
    """The selection at one moment, with its image at hand."""

    index: int
    look: Look
    layer: str
    target: int


class Panel:
    title = ""

    def __init__(self, context: Context) -> None:
        self.analysis, self.selection = context.analysis, context.selection
        self.worker = Worker(
            self._guarded_next_task, self._refresh, context.lock, context.background
        )
        self.notice = ""
        """A problem with the user's last action here."""
        self._progress = w.FloatProgress(max=1, layout={"width": "110px", "flex": "none"})
        self._message = w.HTML()
        self._stop = button("Cancel", self._stop_or_resume)
        self.status = w.HBox(
            [self._progress, self._message, self._stop],
            layout={"min_height": "32px", "align_items": "center"},
        )
        self.widget = w.VBox()

    def next_task(self) -> Task | None:
        raise NotImplementedError

    def draw(self) -> None:
        """Show what is at hand for the current selection. Never computes."""
        raise NotImplementedError

    def view(self) -> tuple[Callable[[], Plot], pd.DataFrame] | None:
        """The figure and scores to export, if they are ready."""
        return None

    @property
    def visible(self) -> bool:
        return self.selection.tab == self.title

    def subject(self) -> Subject | None:
        index, layer, target = self.selection.image, self.selection.layer, self.selection.target
        look = self.analysis.look(index).value
        if look is None:
            return None
        layer = layer or self.analysis.layers[-1]
        return Subject(index, look, layer, look.ranking[0] if target is None else target)

    def follow_selection(self) -> None:
        self.worker.wake()

    def attempt(self, action: Callable[[], object]) -> None:
        """Run a button's action; what goes wrong shows in the panel."""
        self.notice = ""
        try:
            action()
        except Exception as error:
            self.notice = str(error)
        self.worker.wake()

    def _guarded_next_task(self) -> Task | None:
        try:
            return self.next_task()
        except Exception as error:
            self.worker.error = error
            return None

    def _refresh(self) -> None:
        worker = self.worker
        try:
            if self.visible:
                self.draw()
        except Exception as error:
            worker.error = error
        task, problem = worker.task, worker.error
        error_text = problem and f"{type(problem).__name__}: {problem}"
        state = f"{task.label}…" if task else "Cancelled." * worker.cancelled
        self._message.value = markup.text(error_text or self.notice, "problem") + markup.text(state)
        self._progress.value = task.progress if task else 0
        self._stop.description = "Cancel" if task else "Retry" if problem else "Resume"
        show(self._progress, task is not None)
        show(self._stop, bool(task or problem or worker.cancelled))

    def _stop_or_resume(self) -> None:
        if self.worker.task is None:
            self.worker.wake()
        else:
            self.worker.cancel()


class OnRequestPanel(Panel):
    """Its long work starts at a button. Once cancelled or failed, browsing does not restart it."""

    def follow_selection(self) -> None:
        self.worker.wake(retry=False)


class Tiles:
    """A row of captioned pictures to click on."""

    def __init__(self, name: str, count: int, side: int, chosen: Callable[[Any], None]) -> None:
        self._values: list[Any] = []
        self._tiles = []
        for slot in range(count):
            cell = {"grid_area": "1 / 1", "width": f"{side}px", "margin": "0"}
            picture = w.Image(
                layout=cell | {"object_fit": "contain", "max_height": f"{2 * side}px"}
            )
            cover = button("", lambda slot=slot: chosen(self._values[slot]))  # type: ignore[misc]
            cover.layout = cell | {"height": "100%", "min_height": "28px"}
            cover.add_class("vtcav-cover").add_class(f"vtcav-{name}")
            label = w.HTML(layout={"width": f"{side}px", "margin": "0"})
            box = w.GridBox(
                [picture, cover, label],
                layout={"margin": "0 5px 4px 0", "overflow": "hidden", "display": "none"},
            )
            self._tiles.append((box, picture, cover, label))
        self.widget = row(*(tile[0] for tile in self._tiles))

    def show(
        self, items: Sequence[tuple[Any, bytes | None, Sequence[str]]], current: Any = None
    ) -> None:
        """Each item is a value, its picture if that is ready, and its caption's lines."""
        self._values = [value for value, _, _ in items]
        for slot, (box, picture, cover, label) in enumerate(self._tiles):
            show(box, slot < len(items))
            if slot < len(items):
                value, data, lines = items[slot]
                show_image(picture, data)
                cover.tooltip, label.value = lines[0], markup.caption(*lines)
                cover.button_style = "primary" if value == current else ""


def button(description: str, action: Callable[[], object], **options: Any) -> Any:
    control = w.Button(description=description, layout={"width": "auto", "flex": "none"}, **options)
    control.on_click(lambda _: action())
    return control


def row(*children: Any, **layout: str) -> Any:
    return w.Box(children, layout={"flex_flow": "row wrap", "align_items": "flex-start"} | layout)


def show(widget: Any, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


def show_image(widget: Any, data: bytes | None) -> None:
    widget.layout.visibility = None if data else "hidden"
    if data:
        widget.value = data
