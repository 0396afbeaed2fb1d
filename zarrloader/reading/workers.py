"""The prefetcher's thread pool.

It starts threads when there are jobs, and they end when they have been idle a while.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from zarrloader.storage.parallel import abandoned, no_thread

#: A thread ends after this long without a job. That outlasts the pause between two windows, yet a forgotten loader soon
#: holds no thread.
_IDLE_SECONDS = 1.0

Job = Callable[[], None]


class OnDemandThreads:
    """Runs jobs on up to ``most_threads`` threads, in the order of submission. Jobs must catch their own errors."""

    def __init__(self, most_threads: int, stopped: threading.Event) -> None:
        self._most_threads = most_threads
        self._stopped = stopped
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[Job] = deque()
        self._threads: list[threading.Thread] = []
        self._serving = 0
        self._idle = 0

    def submit(self, jobs: list[Job]) -> None:
        """Queue the jobs. Raises ``UsageError`` if there is no thread and none can be started."""
        with self._changed:
            if self._stopped.is_set():
                return
            self._waiting.extend(jobs)
            if self._idle:
                self._changed.notify(len(self._waiting))
            try:
                while self._serving < self._most_threads and self._idle < len(self._waiting):
                    self._add_thread()
            except RuntimeError as error:
                if not self._serving:
                    raise no_thread(error) from error

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="zarrloader", daemon=True)
        thread.start()
        alive = [old for old in self._threads if old.is_alive()]
        self._threads = [*alive, thread]
        self._serving += 1
        self._idle += 1

    def _serve(self) -> None:
        abandoned.set(self._stopped)
        # Under the batch policy, waking this thread, or one that our kernel starts from it, does not push the consumer
        # off its core.
        with suppress(AttributeError, OSError):  # only Linux has it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        has_worked = False
        while True:
            with self._changed:
                self._idle += has_worked
                self._changed.wait_for(lambda: self._waiting or self._stopped.is_set(), _IDLE_SECONDS)
                self._idle -= 1
                if self._stopped.is_set() or not self._waiting:
                    self._serving -= 1
                    return
                job = self._waiting.popleft()
            job()
            has_worked = True
            del job  # an idle thread must not keep a load alive

    def join(self) -> None:
        """Drop the waiting jobs and wait for the running ones. The caller must have set ``stopped`` first."""
        if abandoned.get() is not None:
            # The garbage collector has called this on one of a loader's threads, which may hold a lock. Waiting could
            # deadlock, and the threads will see `stopped` anyway.
            return
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
