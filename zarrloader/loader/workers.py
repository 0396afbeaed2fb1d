"""Threads that share themselves between kinds of jobs, and leave when there is nothing to do."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

from zarrloader.storage.parallel import abandoned

_IDLE_SECONDS = 0.2


class Workers:
    """Jobs must catch their own errors. A thread takes the kind that the fewest are busy with, or else the lowest.

    Reading needs the GIL often and gathering hardly at all, so one of each waits for it less than two readers.
    """

    def __init__(self, count: int, stopped: threading.Event) -> None:
        self._count, self._stopped = count, stopped
        self._changed = threading.Condition(threading.Lock())
        self._jobs: dict[int, deque[Callable[[], None]]] = {}
        self._running: Counter[int] = Counter()
        self._threads: list[threading.Thread] = []
        self._serving = self._idle = 0

    def submit(self, kind: int, jobs: list[Callable[[], None]]) -> None:
        with self._changed:
            if self._stopped.is_set() or not jobs:
                return
            self._jobs.setdefault(kind, deque()).extend(jobs)
            waiting = sum(map(len, self._jobs.values()))
            if self._idle:
                self._changed.notify(waiting)
            while self._serving < self._count and self._idle < waiting:
                thread = threading.Thread(target=self._serve, name="zarrloader", daemon=True)
                self._threads = [*(old for old in self._threads if old.is_alive()), thread]
                self._serving += 1
                self._idle += 1
                thread.start()

    def _serve(self) -> None:
        abandoned.set(self._stopped)
        kind = None
        while True:
            with self._changed:
                if kind is not None:
                    self._idle += 1
                    self._running[kind] -= 1
                self._changed.wait_for(lambda: self._jobs or self._stopped.is_set(), _IDLE_SECONDS)
                self._idle -= 1
                if self._stopped.is_set() or not self._jobs:
                    self._serving -= 1
                    return
                kind = min(self._jobs, key=lambda kind: (self._running[kind], kind))
                self._running[kind] += 1
                job = self._jobs[kind].popleft()
                if not self._jobs[kind]:
                    del self._jobs[kind]
            with suppress(CancelledError):
                job()
            del job

    def join(self) -> None:
        """Once ``stopped`` is set: drop the waiting jobs and wait for the running ones."""
        if abandoned.get() is self._stopped:
            return  # the garbage collector ran on one of our threads, perhaps under a lock; they all see `stopped`
        with self._changed:
            self._jobs.clear()
            self._changed.notify_all()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
