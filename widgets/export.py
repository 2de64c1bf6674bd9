"""The dashboard's views as files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from html import escape
from typing import TYPE_CHECKING

from captum_vtcav.plots.canvas import Plot
from captum_vtcav.widgets import markup

if TYPE_CHECKING:
    import pandas as pd

View = tuple[Callable[[], Plot], "pd.DataFrame"]

MIME_TYPES = {"png": "image/png", "csv": "text/csv", "html": "text/html"}

_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"
_REPORT_ROWS = 500
_REPORT_STYLE = (
    "body{font:14px sans-serif;margin:2em auto;max-width:1100px;padding:0 1em}img{max-width:100%}"
    "table{border-collapse:collapse}td,th{padding:2px 10px;"
    "border-bottom:1px solid #ddd;text-align:left}"
)


def csv(table: pd.DataFrame) -> bytes:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""

    def defuse(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    return table.map(defuse).to_csv(index=False).encode("utf-8-sig")


def report(title: str, views: Mapping[str, View]) -> bytes:
    """One page that needs no other file."""
    sections = (
        f"<h2>{escape(name)}</h2>"
        f'<img alt="" src="{markup.data_url(figure()._repr_png_())}">'
        + table.to_html(index=False, border=0, float_format="{:.4f}".format, max_rows=_REPORT_ROWS)
        for name, (figure, table) in views.items()
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f"<style>{_REPORT_STYLE}</style><h1>{escape(title)}</h1>{''.join(sections)}</html>"
    ).encode()
