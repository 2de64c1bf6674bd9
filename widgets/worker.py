"""Work off the notebook's own thread, so that controls stay live."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from captum_vtcav.model.batching import before_chunk


@dataclass(frozen=True)
class Task:
    key: Hashable
    label: str
    run: Callable[[], Any]
    progress: float = 0.0
    """How much of the whole job is done before this task."""


class _Cancelled(BaseException):
    """Not an Exception, so that no handler in the user's model swallows it."""


class Worker:
    """Asks for the next missing piece until there is none. Tasks only store results, and views
    only read the current selection, so a late result cannot be shown in a newer one's place."""

    def __init__(
        self,
        next_task: Callable[[], Task | None],
        changed: Callable[[], None],
        lock: threading.RLock,
        background: bool,
    ) -> None:
        self._next_task, self._changed = next_task, changed
        self._lock, self._background = lock, background
        self.task: Task | None = None
        self.error: Exception | None = None
        self.cancelled = False
        self.idle = threading.Event()
        self.idle.set()
        self._abandon = False

    def wake(self, *, retry: bool = True) -> None:
        with self._lock:
            if retry:
                self.error, self.cancelled = None, False
            upcoming = None if self.error or self.cancelled else self._next_task()
            if self.task is not None:
                self._abandon = upcoming is None or upcoming.key != self.task.key
            start = self.task is None and upcoming is not None
            if start:
                self.task, self._abandon = upcoming, False
                self.idle.clear()
            self._changed()
        if start and self._background:
            threading.Thread(target=self._work, args=(upcoming,), name="dashboard").start()
        elif start:
            self._work(upcoming)

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = self._abandon = self.task is not None

    def _work(self, task: Task | None) -> None:
        token = before_chunk.set(self._stop_if_abandoned)
        try:
            while task is not None:
                task = self._step(task)
        finally:
            before_chunk.reset(token)

    def _step(self, task: Task) -> Task | None:
        error = None
        try:
            task.run()
        except _Cancelled:
            pass
        except KeyboardInterrupt:  # where work runs on the notebook's thread
            self.cancelled = True
        except Exception as problem:
            error = problem.with_traceback(None)
        with self._lock:
            self.error = None if self._abandon else error
            self.task = None if self.error or self.cancelled else self._next_task()
            self._abandon = False
            self._changed()
            if self.task is None:
                self.idle.set()
            return self.task

    def _stop_if_abandoned(self) -> None:
        self.cancelled |= not threading.main_thread().is_alive()  # do not hold up Python's exit
        if self._abandon or self.cancelled:
            raise _Cancelled
