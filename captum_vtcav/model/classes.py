"""Class names."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from captum_vtcav.model.outputs import Head

ClassNames = Sequence[str] | Mapping[int, str] | None


class Classes:
    """Names for a head's classes, and classes for names."""

    def __init__(self, head: Head, names: ClassNames) -> None:
        self._head = head
        count = head.n_classes
        if names is None:
            names = ["negative", "positive"] if head.one_logit else {}
        if isinstance(names, Mapping):
            known = {int(index): name for index, name in names.items()}
            names = [known.get(index, f"class {index}") for index in range(count)]
        if isinstance(names, str) or len(names) != count:
            hint = " (negative, then positive)" if head.one_logit else ""
            raise ValueError(f"Got {len(names)} class names for the model's {count} classes{hint}.")
        self.names = [str(name) for name in names]

    def index(self, target: Any) -> int:
        if not isinstance(target, str):
            return self._head.index(target)
        wanted = target.strip().casefold()
        matches = [i for i, name in enumerate(self.names) if name == target] or [
            index
            for index, name in enumerate(self.names)
            if wanted in (part.strip() for part in (name.casefold(), *name.casefold().split(",")))
        ]
        if len(matches) > 1:
            raise ValueError(f"The classes {matches} are all called {target!r}: give the index.")
        if not matches:
            close = ", ".join(difflib.get_close_matches(target, self.names, 4))
            advice = f"Close names: {close}." if close else "Check `class_names`."
            raise ValueError(f"No class is called {target!r}. {advice}")
        return matches[0]
