"""What rich results share."""

from __future__ import annotations

import html
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING:
    import pandas as pd


class ConceptWarning(UserWarning):
    """A concept was fitted, but its examples give reason to doubt it."""


class Displayed:
    """A result that shows as a headline over a table, in a notebook and in a terminal."""

    def _headline(self) -> str:
        raise NotImplementedError

    def _table(self) -> pd.DataFrame:
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self._table().to_string(float_format="{:.3f}".format, max_rows=60, na_rep="")
        return f"{self._headline()}\n{table}"

    def _repr_html_(self) -> str:
        table = self._table().to_html(float_format="{:.3f}".format, max_rows=60, na_rep="")
        return f"<p>{html.escape(self._headline())}</p>{table}"


def frame(columns: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    import pandas as pd  # slow to import, and only tables need it

    return pd.DataFrame(columns)


def long_frame(axes: Mapping[str, Sequence[Any]], **values: Tensor | np.ndarray) -> pd.DataFrame:
    """One row per combination of the axes' labels. Each array broadcasts to that shape."""
    shape = tuple(len(labels) for labels in axes.values())
    indices = np.indices(shape).reshape(len(shape), -1)
    columns: dict[str, Any] = {
        name: [labels[i] for i in index]
        for (name, labels), index in zip(axes.items(), indices, strict=True)
    }
    for name, array in values.items():
        data = array.cpu().numpy() if isinstance(array, Tensor) else array
        columns[name] = np.broadcast_to(data, shape).flatten()
    return frame(columns)


def mean_and_interval(
    values: Tensor, limits: tuple[float, float], kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mean over the first axis and its 95% Student interval, (..., 2), within `limits`.

    With fewer than two values the interval is all of `limits`.
    """
    from scipy.special import stdtrit

    weights = torch.ones_like(values) if kept is None else kept.expand_as(values)
    count = weights.sum(0).double()
    mean = (values.double() * weights).sum(0) / count.clamp_min(1)
    freedom = (count - 1).clamp_min(1)
    variance = ((values - mean).square() * weights).sum(0) / freedom
    margin = torch.as_tensor(stdtrit(freedom.numpy(), 0.975)) * (variance / count).sqrt()
    margin = margin.where(count > 1, torch.inf)
    interval = torch.stack([mean - margin, mean + margin], -1).clamp(*limits)
    return mean.to(values.dtype), interval.to(values.dtype)


def progress_bar(
    description: str, total: int | None, shown: bool, unit: str = "image"
) -> tqdm[Any]:
    """A bar that appears only if the work takes long enough to wonder about it."""
    return tqdm(desc=description, total=total, unit=unit, disable=not shown, delay=1, leave=False)


def warn(message: str) -> None:
    """Point at the user's own line, however deep the call."""
    inside = str(Path(__file__).parent), str(Path(torch.__file__).parent)
    level, caller = 2, sys._getframe(1)
    while caller.f_back is not None and caller.f_code.co_filename.startswith(inside):
        level, caller = level + 1, caller.f_back
    warnings.warn(message, ConceptWarning, stacklevel=level)
