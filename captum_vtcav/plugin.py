"""What Captum asks of every attribution class."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from captum.log import log_usage

from captum_vtcav.model.inputs import isolated

P = ParamSpec("P")
R = TypeVar("R")


def captum_method(method: Callable[P, R]) -> Callable[P, R]:
    """`NoiseTunnel` strips the outermost decorator, so that has to be Captum's own."""
    return cast("Callable[P, R]", log_usage()(isolated(method)))
