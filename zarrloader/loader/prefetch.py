"""Runs the scheduler's tasks on threads. No thread ever waits for another, except the consumer."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.collation import BatchSpec, Collator
from zarrloader.loader.columns import BUFFERS
from zarrloader.loader.scheduler import CollateTask, GatherTask, PlanTask, ReadTask, Scheduler, Task
from zarrloader.loader.windows import WindowReader
from zarrloader.loader.workers import Workers
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps
from zarrloader.store.store import Store

#: Among kinds of work that equally many threads are busy with, the one nearest to the consumer goes first.
_URGENCY = {CollateTask: 0, GatherTask: 0, PlanTask: 1, ReadTask: 2}
#: Reads from a bucket mostly wait, so they get many threads of their own.
_REQUESTS_IN_FLIGHT = 48
#: Groups that are kept ready, to ride out the start of a window.
_READY_BYTES = 32 << 20
_MOST_READY_GROUPS = 16
#: Reads that the operating system is told about before they are needed, to keep a disk's queue deep.
_READ_AHEAD = 8
#: `close` takes no lock, since the garbage collector may call it under any. So a waiting consumer looks this often.
_POLL_SECONDS = 0.5


class Prefetcher:
    """Groups of batches from one place on, epoch after epoch, for as long as they are taken."""

    def __init__(
        self, store: Store, spec: BatchSpec, order: Callable[[int], Epoch], epoch: int, steps: Steps, threads: int
    ) -> None:
        self._reader = WindowReader(store, spec.fields, steps.world_size)
        self._collator = Collator(store, spec, steps.batch_size)
        self._window_rows = window_rows(order, epoch, steps)
        depth = max(threads + 1, min(_MOST_READY_GROUPS, _READY_BYTES // self._collator.group_bytes))
        self._scheduler = Scheduler(group_sizes(steps, self._collator.batches_in_group), depth, BUFFERS)
        self._announced_reads = [0] * BUFFERS

        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._workers = Workers(threads, self._stopped)
        self._read_workers = Workers(_REQUESTS_IN_FLIGHT, self._stopped) if store.storage.remote else self._workers
        self._lock = threading.Lock()  # guards the scheduler
        self._changed = threading.Condition(self._lock)

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not self._stopped.is_set()

    def begin_pass(self) -> None:
        self._scheduler.begin_pass()

    def take(self) -> list[Any]:
        """The next batches in order. Raises the error that stands in their way, if one does."""
        scheduler = self._scheduler
        with self._lock:
            self._start(scheduler.ask())
            while not scheduler.ready:
                if self._stopped.is_set():
                    raise UsageError("The loader was closed during this pass. Start a new pass.")
                if (error := scheduler.obstacle) is not None:
                    raise error
                self._changed.wait(_POLL_SECONDS)
            batches, tasks = scheduler.take()
            self._start(tasks)
            return batches

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked child has none of the threads, and may find the locks held
            self._stopped.set()
            self._workers.join()
            self._read_workers.join()

    def _start(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        for kind, alike in groupby(tasks, type):
            workers = self._read_workers if kind is ReadTask else self._workers
            workers.submit(_URGENCY[kind], [partial(self._run, task) for task in alike])

    def _run(self, task: Task) -> None:
        try:
            if isinstance(task, PlanTask):
                self._plan(task)
            elif isinstance(task, ReadTask):
                self._read(task)
            elif isinstance(task, GatherTask):
                self._gather(task)
            else:
                self._collate(task)
        except BaseException as error:
            with self._lock:
                self._scheduler.failed(task, error)
                self._changed.notify()

    def _plan(self, task: PlanTask) -> None:
        rows, ends_pass = next(self._window_rows)
        plan = self._reader.plan(rows, task.buffer)
        self._announced_reads[task.buffer] = 0
        with self._lock:
            self._start(self._scheduler.planned(task, plan, len(rows), len(plan.reads), ends_pass))

    def _read(self, task: ReadTask) -> None:
        window = task.window
        if window.error is not None:
            return
        # Without the lock: a race only announces a read twice.
        announced, horizon = self._announced_reads[window.buffer], task.number + _READ_AHEAD
        self._announced_reads[window.buffer] = max(announced, horizon)
        for read in window.plan.reads[announced:horizon]:
            self._reader.read_ahead(read)
        self._reader.run(window.plan.reads[task.number])
        with self._lock:
            self._start(self._scheduler.was_read(task))

    def _gather(self, task: GatherTask) -> None:
        part = self._reader.gather(task.window.plan, task.start, task.stop)
        with self._lock:
            collation, tasks = self._scheduler.gathered(task, part)
            self._start(tasks)
        if collation is not None:
            self._run(collation)

    def _collate(self, task: CollateTask) -> None:
        batches = self._collator.collate(task.group.parts, task.group.sizes)
        with self._lock:
            self._scheduler.collated(task, batches)
            if self._scheduler.ready:
                self._changed.notify()


def window_rows(order: Callable[[int], Epoch], epoch: int, steps: Steps) -> Iterator[tuple[Array, bool]]:
    """The rank's rows window by window and pass after pass, each with whether it ends a pass."""
    while True:
        left = steps.own_before(steps.total)
        if left == 0:  # with padding, a rank may have no row at all
            yield np.zeros(0, np.int64), True
        else:
            for rows in steps.shares(order(epoch)):
                left -= len(rows)
                yield rows, left == 0
        epoch += 1
        steps = replace(steps, start=0)


def group_sizes(steps: Steps, batches_in_group: int) -> Iterator[list[int]]:
    """The batch sizes of each group, pass after pass. Only the last batch of a pass may have another size."""
    while True:
        for first in range(0, steps.count, batches_in_group):
            if first + batches_in_group < steps.count:
                yield [steps.batch_size] * batches_in_group
            else:
                yield [steps.edge(step + 1) - steps.edge(step) for step in range(first, steps.count)]
        steps = replace(steps, start=0)
