"""Threads that share themselves between kinds of jobs, and leave when there is nothing to do."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable

from zarrloader.storage.parallel import abandoned

#: Long enough to outlast a training step, and short enough that a forgotten loader soon holds no thread.
_IDLE_SECONDS = 0.2

Job = Callable[[], None]


class Workers:
    """Jobs must catch their own errors. A thread takes the kind that the fewest are busy with, or else the lowest.

    Reading needs the GIL often and gathering hardly at all, so one of each waits for it less than two readers.
    """

    def __init__(self, most_threads: int, stopped: threading.Event) -> None:
        self._most_threads = most_threads
        self._stopped = stopped
        self._changed = threading.Condition(threading.Lock())
        self._waiting: dict[int, deque[Job]] = {}
        self._running: Counter[int] = Counter()
        self._threads: list[threading.Thread] = []
        self._serving = 0
        self._idle = 0

    def submit(self, kind: int, jobs: list[Job]) -> None:
        with self._changed:
            if self._stopped.is_set() or not jobs:
                return
            self._waiting.setdefault(kind, deque()).extend(jobs)
            waiting = sum(map(len, self._waiting.values()))
            if self._idle:
                self._changed.notify(waiting)
            while self._serving < self._most_threads and self._idle < waiting:
                self._add_thread()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="zarrloader", daemon=True)
        alive = [old for old in self._threads if old.is_alive()]
        self._threads = [*alive, thread]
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
                self._changed.wait_for(lambda: self._waiting or self._stopped.is_set(), _IDLE_SECONDS)
                self._idle -= 1
                if self._stopped.is_set() or not self._waiting:
                    self._serving -= 1
                    return
                kind, job = self._next_job()
            job()
            del job  # an idle thread must not keep a window alive

    def _next_job(self) -> tuple[int, Job]:
        kind = min(self._waiting, key=lambda kind: (self._running[kind], kind))
        self._running[kind] += 1
        job = self._waiting[kind].popleft()
        if not self._waiting[kind]:
            del self._waiting[kind]
        return kind, job

    def join(self) -> None:
        """Once ``stopped`` is set: drop the waiting jobs and wait for the running ones."""
        if abandoned.get() is self._stopped:
            return  # the garbage collector ran on one of our threads, perhaps under a lock; they all see `stopped`
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
