"""Concepts from a table of attributes."""

from __future__ import annotations

import io
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from captum_vtcav.images.files import FileIndex

if TYPE_CHECKING:
    import pandas as pd

_FLAGS = {"1": 1, "true": 1, "yes": 1, "y": 1, "0": 0, "false": 0, "no": 0, "n": 0, "-1": -1}
_SEPARATORS = ",;\t|"
_FILES = "the file names"


class LabelledConcepts(NamedTuple):
    """In the order of `fit_cavs`'s arguments."""

    concepts: dict[str, list[Path]]
    negatives: dict[str, list[Path]]


def read_labels(
    table: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    max_images: int | None = 500,
    seed: int = 0,
    encoding: str = "utf-8-sig",
) -> LabelledConcepts:
    """One concept per attribute column of a CSV file. Images without it are its negatives.

    One column names the images in `folder`. Attributes are 0/1, -1/1, true/false or yes/no, and an
    empty cell leaves that image out of that concept.

    Args:
        columns: The attributes to use, in any letter case. By default all.
        max_images: Draw at most this many examples, and as many negatives, for each concept.

    Example:
        >>> labels = read_labels("attributes.csv", "faces", ["Smiling"])
        >>> cavs = fit_cavs(model, layers, labels.concepts, labels.negatives, transform)
    """
    path, index = Path(table).expanduser(), FileIndex(Path(folder).expanduser())
    rows = _read_table(path, encoding)
    found = {name: sum(bool(index.matches(cell)) for cell in rows[name].head(100)) for name in rows}
    # An index column may match numbered images by accident, so names with a suffix come first.
    key = max(
        found,
        key=lambda name: (
            found[name] and rows[name].str.contains(r"\.[a-zA-Z]").any(),
            found[name],
        ),
    )
    if not found[key]:
        raise FileNotFoundError(f"No column of {path} names the images in {folder}.")
    if (nameless := rows[key] == "").any():
        raise ValueError(f"A row of {path} has no file name: {rows[nameless].iloc[0].tolist()}.")
    files = rows[key].map(index.find)
    labelled = LabelledConcepts({}, {})
    for column in _attribute_columns(rows.drop(columns=key), columns, path):
        flags = _read_flags(rows[column], rows[key], path)
        present, absent = (set(files[side]) for side in (flags == 1, flags < 1))
        if both := sorted(present & absent):
            raise ValueError(f"{path} lists {both[0].name} both with and without {column!r}.")
        if not present or not absent:
            raise ValueError(f"Column {column!r} of {path} needs images with it and without it.")
        for side, chosen in zip(labelled, (sorted(present), sorted(absent)), strict=True):
            count = min(len(chosen), max_images or len(chosen))
            side[column] = sorted(random.Random(seed).sample(chosen, count))
    return labelled


def _read_table(path: Path, encoding: str) -> pd.DataFrame:
    import pandas as pd

    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as CSV UTF-8, or pass `encoding`."
        ) from error
    lines = [line for line in text.split("\n") if line.strip(_SEPARATORS + ' "')]
    # Titles and counts may stand above the header, which is the line before the first attributes.
    first = next((i for i, line in enumerate(lines) if i and _holds_flags(line)), None)
    if first is None:
        raise ValueError(f"{path} has no header followed by rows of 0/1, -1/1 or true/false.")
    header = lines[first - 1]
    separator = max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", header).count)
    above = lines[first - 2] if first > 1 else ""
    if separator in above and len(_cells(above)) >= len(_cells(header)):
        raise ValueError(f"{path} has two header rows: {above!r} and {header!r}.")
    try:
        names, rows = (
            pd.read_csv(
                io.StringIO("\n".join(part)),
                sep=separator if separator in header else r"\s+",
                header=None,
                dtype=str,
                keep_default_na=False,
                skipinitialspace=True,
            ).fillna("")
            for part in ([header], lines[first:])
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"Cannot read the rows of {path}: {error}") from error
    titles = [title.strip() for title in names.iloc[0]]
    if separator not in header and len(titles) == rows.shape[1] - 1:  # CelebA's own list
        titles.insert(0, _FILES)
    named = [title for title in titles if title]
    if twice := [title for title in named if named.count(title) > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]!r}.")
    if rows.iloc[:, len(titles) :].ne("").any(axis=None):
        raise ValueError(f"The rows of {path} have more cells than its header, {titles}.")
    rows = rows.reindex(columns=range(len(titles)), fill_value="")
    rows.columns = pd.Index([title or f"{_FILES} {i}" for i, title in enumerate(titles)])
    return pd.DataFrame({title: rows[title].str.strip() for title in rows})


def _cells(line: str) -> list[str]:
    separators = _SEPARATORS if any(mark in line for mark in _SEPARATORS) else " "
    cells = [cell.strip(' "') for cell in re.split(f"[{re.escape(separators)}]", line)]
    return [cell for cell in cells if cell]


def _holds_flags(line: str) -> bool:
    cells = _cells(line)
    return len(cells) > 1 and any(_flag(cell) is not None for cell in cells)


def _flag(cell: str) -> int | None:
    plain = cell.casefold().replace("\N{MINUS SIGN}", "-").removeprefix("+")
    return _FLAGS.get(re.sub(r"([.,]0+)?(e[+-]?0+)?$", "", plain, count=1))


def _flags_of(cells: pd.Series[str]) -> pd.Series[float]:
    return cells.map({cell: _flag(cell) for cell in cells.unique()}).astype(float)


def _is_attribute(cells: pd.Series[str]) -> bool:
    """Also if some cells are spelt otherwise, so that they raise and the column is not lost."""
    filled = cells[cells != ""]
    known = _flags_of(filled).notna()
    return bool(known.mean() > 0.5 or (known.any() and filled.nunique() == 2))


def _attribute_columns(rows: pd.DataFrame, wanted: Sequence[str] | None, path: Path) -> list[str]:
    titles = [title for title in rows.columns if not title.startswith(_FILES)]
    if wanted is None:
        if attributes := [title for title in titles if _is_attribute(rows[title])]:
            return attributes
        raise ValueError(f"{path} has no column of 0/1, -1/1 or true/false among {titles}.")
    known = {title.casefold(): title for title in titles} | {title: title for title in titles}
    chosen = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        title = known.get(name) or known.get(name.strip().casefold())
        if title is None:
            raise ValueError(f"{path} has no column {name!r}. It has: {', '.join(titles)}.")
        chosen.append(title)
    return chosen


def _read_flags(cells: pd.Series[str], names: pd.Series[str], path: Path) -> pd.Series[float]:
    flags = _flags_of(cells)
    if (bad := flags.isna() & (cells != "")).any():
        raise ValueError(
            f"Column {cells.name!r} of {path} has {cells[bad].iloc[0]!r} for {names[bad].iloc[0]}. "
            "Use 0/1, -1/1, true/false or an empty cell."
        )
    if {0, -1} <= set(flags.unique()):
        raise ValueError(
            f"Column {cells.name!r} of {path} has both 0 and -1, and either may mean 'unsure'. "
            "Empty the cells that do."
        )
    return flags
