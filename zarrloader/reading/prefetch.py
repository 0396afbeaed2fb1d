"""Runs the tasks that the ``Scheduler`` allows on threads, and hands the results to the consumer.

Only the consumer ever waits for a result. A task is started only once it can run to its end.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any, Protocol

from zarrloader.batches.collation import Collator
from zarrloader.errors import UsageError
from zarrloader.reading.budget import ReadBudget
from zarrloader.reading.scheduler import BatchGroup, CollateTask, Load, PlanTask, ReadTask, Scheduler, Task
from zarrloader.reading.workers import OnDemandThreads
from zarrloader.timings import Timings

#: `close` cannot wait for the lock, since the garbage collector may call it while the lock is held. It may then fail to
#: wake the consumer, so a waiting consumer checks this often.
_POLL_SECONDS = 0.5


class LoadSource(Protocol):
    """Supplies a prefetcher with loads. ``LoadPlanner`` does so for one store, and ``MixLoads`` for a mix."""

    budget: ReadBudget
    #: How many of the loads' tasks may run at once.
    threads: int

    def preallocate(self, stopped: threading.Event) -> None:
        """Allocate memory while the first load is being planned."""

    def next_load(self) -> Load:
        """Plan the next load. The prefetcher then calls ``plan.run(task)`` for each of its tasks."""

    def notices(self) -> list[str]:
        """The messages for the user that reading has given rise to so far."""

    def stop(self) -> None:
        """Make running tasks end soon."""


class Prefetcher:
    """Reads and collates ahead of the consumer, epoch after epoch, for as long as batches are taken.

    Without ``group_sizes`` and a ``collator``, it gives each piece as it was read. A mix uses it so for each store.
    """

    def __init__(
        self,
        loads: LoadSource,
        timings: Timings,
        group_sizes: Iterator[list[int]] | None = None,
        collator: Collator | None = None,
        collating_threads: int = 0,
    ) -> None:
        self._pid = os.getpid()
        self._loads = loads
        self._timings = timings
        self._collator = collator
        depth = 0 if collator is None or collator.gives_views else loads.budget.ready_groups
        self._scheduler = Scheduler(group_sizes, loads.budget.ahead_bytes, depth)

        self._stopped = threading.Event()
        self._workers: dict[type, OnDemandThreads] = {
            PlanTask: OnDemandThreads(1, self._stopped),
            ReadTask: OnDemandThreads(loads.threads, self._stopped),
            CollateTask: OnDemandThreads(collating_threads, self._stopped),
        }
        self._lock = threading.Lock()  # guards the scheduler
        self._changed = threading.Condition(self._lock)
        #: The error from failing to start a thread, which the consumer raises.
        self._no_thread: BaseException | None = None
        if loads.budget.pieces_in_window:
            self._workers[ReadTask].submit([partial(loads.preallocate, self._stopped)])

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. The child has none of the threads, and may find the locks held."""
        return self._pid != os.getpid()

    @property
    def usable(self) -> bool:
        return not self.inherited and not self._stopped.is_set()

    def begin_pass(self) -> None:
        self._scheduler.begin_pass()

    def start(self) -> None:
        """Begin to read before anything is taken."""
        with self._lock:
            self._start(self._scheduler.ask())

    def take(self) -> list[Any]:
        """Wait for the next group, and return its batches. If reading or collating them failed, raise that error."""
        asked = perf_counter()
        group = self.take_group()
        batches = self._collated(group) if group.batches is None else group.batches
        self._timings.add("waited", perf_counter() - asked)
        return batches

    def take_group(self) -> BatchGroup:
        scheduler = self._scheduler
        with self._lock:
            self._start(scheduler.ask())
            while not scheduler.ready or self._stopped.is_set():
                if self._stopped.is_set():
                    raise UsageError("The loader was closed during this pass. Start a new pass.")
                if (error := scheduler.blocking_error or self._no_thread) is not None:
                    raise error
                self._changed.wait(_POLL_SECONDS)
            group, tasks = scheduler.take()
            self._start(tasks)
        return group

    def _collated(self, group: BatchGroup) -> list[Any]:
        assert self._collator is not None
        return self._collator.collate(group.parts, group.sizes)

    def notices(self) -> list[str]:
        return self._loads.notices()

    def close(self) -> None:
        if not self.inherited:
            self._stopped.set()
            self._loads.stop()
            for workers in self._workers.values():
                workers.join()
            if self._lock.acquire(blocking=False):  # otherwise a waiting consumer notices at its next poll
                # An error's traceback refers to the load that holds the error. Breaking that cycle frees the memory at
                # once.
                self._scheduler.clear()
                self._changed.notify_all()
                self._lock.release()

    def _start(self, tasks: list[Task]) -> None:
        for kind, alike in groupby(tasks, type):
            try:
                self._workers[kind].submit([partial(self._run, task) for task in alike])
            except UsageError as error:
                self._no_thread = error
                self._changed.notify()

    def _run(self, task: Task) -> None:
        try:
            finish = self._work(task)
        except BaseException as error:
            finish = partial(self._scheduler.failed, task, error)
        with self._lock:
            if not self._stopped.is_set():
                self._start(finish() or [])
            del finish
            if self._scheduler.ready or self._scheduler.blocking_error is not None:
                self._changed.notify()

    def _work(self, task: Task) -> Callable[[], list[Task] | None]:
        """Do a task without the lock. Return the call that reports it to the scheduler, to be made under the lock."""
        if isinstance(task, PlanTask):
            return partial(self._scheduler.planned, self._loads.next_load())
        if isinstance(task, CollateTask):
            return partial(self._scheduler.collated, task, self._collated(task.group))
        if task.load.error is not None:
            raise task.load.error
        task.load.plan.run(task.number)
        return partial(self._scheduler.was_read, task)
