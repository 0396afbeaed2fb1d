"""Threads that run the most urgent job first, and leave when there is nothing to do."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress

from zarrloader.storage.requests import abandoned

_IDLE_SECONDS = 0.2


class Workers:
    """Jobs must catch their own errors. A lower priority runs sooner."""

    def __init__(self, count: int, stopped: threading.Event) -> None:
        self._count, self._stopped = count, stopped
        self._changed = threading.Condition(threading.Lock())
        self._jobs: list[tuple[int, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._threads: list[threading.Thread] = []
        self._serving = self._idle = 0

    def submit(self, priority: int, jobs: Iterable[Callable[[], None]]) -> None:
        with self._changed:
            if self._stopped.is_set():
                return
            for job in jobs:
                heapq.heappush(self._jobs, (priority, next(self._numbers), job))
            if self._idle:
                self._changed.notify(len(self._jobs))
            while self._serving < self._count and self._idle < len(self._jobs):
                thread = threading.Thread(target=self._serve, name="zarrloader", daemon=True)
                self._threads = [*(old for old in self._threads if old.is_alive()), thread]
                self._serving += 1
                self._idle += 1
                thread.start()

    def _serve(self) -> None:
        abandoned.set(self._stopped)
        fresh = True
        while True:
            with self._changed:
                self._idle += not fresh
                self._changed.wait_for(lambda: self._jobs or self._stopped.is_set(), _IDLE_SECONDS)
                self._idle -= 1
                if self._stopped.is_set() or not self._jobs:
                    self._serving -= 1
                    return
                job = heapq.heappop(self._jobs)[2]
            with suppress(CancelledError):
                job()
            fresh = False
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
