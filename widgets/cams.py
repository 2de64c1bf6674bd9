"""The CAMs tab: MetaCAM beside its members, and the ROAD scores behind it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets as w

from captum_vtcav.cams.explanation import METACAM, MetaCAMExplanation
from captum_vtcav.cams.formulas import FORMULAS
from captum_vtcav.plots.canvas import Plot
from captum_vtcav.road.results import CONTROL
from captum_vtcav.road.thresholding import DEFAULT_TOP_K
from captum_vtcav.widgets import markup
from captum_vtcav.widgets.analysis import Result, first_missing
from captum_vtcav.widgets.ensemble import IMPUTED_SIDE, Ensemble
from captum_vtcav.widgets.panel import Context, Panel, Subject, Tiles, button, row
from captum_vtcav.widgets.worker import Task

if TYPE_CHECKING:
    import pandas as pd

_SIDE = 118


class CAMPanel(Panel):
    title = "CAMs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._inspected = METACAM
        self._drawing = False
        self._lock = context.lock
        self.switches = {
            name: w.Checkbox(
                description=name, indent=False, layout={"width": "auto", "margin": "0 12px 0 0"}
            )
            for name in FORMULAS
        }
        for switch in self.switches.values():
            switch.observe(self._switched, "value")
        self.slider = w.SelectionSlider(
            description="Top k (%)",
            options=DEFAULT_TOP_K,
            value=100,
            style={"description_width": "initial"},
            layout={"width": "225px"},
        )
        self.slider.observe(self._slid, "value")
        best = button("Best k", lambda: setattr(self.selection, "top_k", None))
        self._tiles = Tiles("cam", len(FORMULAS) + 2, _SIDE, self._inspect)
        self._curve, self.table, self.imputed = (
            w.HTML(),
            w.HTML(layout={"flex": "1 1 350px"}),
            w.HTML(),
        )
        scale = w.HTML(markup.colour_bar("irrelevant", "most relevant"), layout={"width": "240px"})
        curve = w.VBox([self._curve, row(self.slider, best), scale], layout={"width": "310px"})
        self._body = w.VBox([self._tiles.widget, row(curve, self.table), self.imputed])
        self.widget.children = [row(*self.switches.values()), self.status, self._body]

    def next_task(self) -> Task | None:
        subject = self.subject()
        if subject is None or not self.visible:
            return None
        ensemble = Ensemble(self.analysis, subject, self.selection.members)
        if not ensemble.maps:
            return first_missing(ensemble.sources)
        name = self._inspected_in(ensemble)
        first: list[Result[Any]] = [
            ensemble.tuned(METACAM),
            ensemble.behind_score(name, self._k(ensemble)),
        ]
        return first_missing([*first, *map(ensemble.tuned, [CONTROL, *ensemble.members])])

    def draw(self) -> None:
        self._drawing = True
        visibility: str | None = "hidden"
        try:
            for name, switch in self.switches.items():
                switch.value = name in self.selection.members
            subject = self.subject()
            ensemble = subject and Ensemble(self.analysis, subject, self.selection.members)
            if subject and ensemble and ensemble.maps:
                self._draw(subject, ensemble)
                visibility = None
        finally:
            self._drawing, self._body.layout.visibility = False, visibility

    def view(self) -> tuple[Callable[[], Plot], pd.DataFrame] | None:
        subject = self.subject()
        if subject is None or not self.selection.members:
            return None
        ensemble = Ensemble(self.analysis, subject, self.selection.members)
        tuned = {name: t for name in ensemble.maps if (t := ensemble.tuned(name).value) is not None}
        if not tuned or len(tuned) < len(ensemble.maps):
            return None
        members = {name: ensemble.maps[name][None] for name in ensemble.members}
        fused, k = ensemble.maps[METACAM][None], self._k(ensemble)
        result = MetaCAMExplanation(fused, members, [ensemble.dropped], tuned, subject.look.image)
        table = result.to_frame().assign(
            image=self.analysis.gallery.name(subject.index),
            layer=subject.layer,
            target=subject.target,
        )
        return lambda: result.plot(top_k=[k]), table

    def _draw(self, subject: Subject, ensemble: Ensemble) -> None:
        k = self.slider.value = self._k(ensemble)
        inspected, opacity = self._inspected_in(ensemble), self.selection.opacity
        pictures = {
            name: subject.look.overlay(ensemble.cut(name, k)[0], opacity) for name in ensemble.maps
        }
        self._tiles.show(
            [(name, markup.png(p, _SIDE), [name]) for name, p in pictures.items()], inspected
        )
        tuned = {name: ensemble.tuned(name).value for name in ensemble.maps}
        own, control = tuned[METACAM], tuned[CONTROL]
        self._curve.value = markup.text("MetaCAM against k (dashed: control)", "heading") + (
            markup.WAITING
            if own is None
            else markup.curve(
                own.top_k,
                own.curves[0].tolist(),
                control.curves[0].tolist() if control else [],
                own.top_k.index(k),
            )
        )
        rows = {
            name: [markup.WAITING] * 3
            if t is None
            else [f"{t.k[0]:g}", f"{t.score[0]:.3f}", f"{t.score_together[0]:.3f}"]
            for name, t in tuned.items()
        }
        dropped = {name: f"dropped: {reason}" for name, reason in ensemble.dropped.items()}
        self.table.value = (
            markup.text("ROAD at each map's best k; higher is better", "heading")
            + markup.table(["", "k", "random ties", "ties together"], rows, inspected, dropped)
            + markup.text("Ties together chooses k and flatters even the control.")
        )
        behind = ensemble.behind_score(inspected, k).value
        score = "…" if behind is None else f"{behind[0]:.3f}"
        self.imputed.value = markup.text(
            f"{inspected} at k = {k:g} ({score}, random ties), with relevant pixels removed",
            "heading",
        ) + markup.figures(behind[1] if behind else [], IMPUTED_SIDE)

    def _k(self, ensemble: Ensemble) -> float:
        tuned = ensemble.tuned(METACAM).value
        return float(self.selection.top_k or (tuned.k[0] if tuned else 100))

    def _inspected_in(self, ensemble: Ensemble) -> str:
        return self._inspected if self._inspected in ensemble.maps else METACAM

    def _inspect(self, name: str) -> None:
        self._inspected = name
        self.worker.wake()

    def _switched(self, change: Any) -> None:
        with self._lock:
            if not self._drawing:
                name, members = change["owner"].description, self.selection.members
                self.selection.members = (
                    [*members, name] if change["new"] else [m for m in members if m != name]
                )

    def _slid(self, change: Any) -> None:
        with self._lock:
            if not self._drawing:
                self.selection.top_k = change["new"]
