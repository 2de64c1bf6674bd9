"""Results that were computed, within a memory budget."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_ENTRY_OVERHEAD = 1024


class Cache:
    """Drops what was read longest ago, but never the `in_view` latest entries: a view needs those
    all at once, and would otherwise recompute them in circles."""

    def __init__(self, max_bytes: int, in_view: int) -> None:
        self.max_bytes, self._in_view = max_bytes, in_view
        self.bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        size = _ENTRY_OVERHEAD + _size(value)
        with self._lock:
            self.bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self.bytes > self.max_bytes and len(self._entries) > self._in_view:
                self.bytes -= self._entries.popitem(last=False)[1][1]


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return _size(vars(value)) if hasattr(value, "__dataclass_fields__") else 8
