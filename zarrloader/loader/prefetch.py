"""Runs the scheduler's tasks on threads. No thread ever waits for another, except the consumer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from zarrloader import kernel
from zarrloader.errors import UsageError
from zarrloader.loader.batch_maker import BatchMaker
from zarrloader.loader.collation import Collator
from zarrloader.loader.cutting import group_sizes, load_rows
from zarrloader.loader.loads import LoadPlanner
from zarrloader.loader.processes import Processes
from zarrloader.loader.scheduler import CollateTask, PlanTask, ReadTask, Scheduler, Task
from zarrloader.loader.supply import Supply
from zarrloader.loader.workers import Workers
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps
from zarrloader.store.reads import REQUEST_BYTES, Reading
from zarrloader.text import format_size
from zarrloader.timings import Timings

#: Requests to a bucket mostly wait, so many are in flight, as long as their bytes stay within bounds.
_REQUESTS_IN_FLIGHT = 48
_BYTES_IN_FLIGHT = 96 << 20
#: The share of the memory that the kernel's threads may use for chunks on their way. Only very large rows need it.
_SCRATCH_SHARE = 1 / 4
#: `close` takes no lock, since the garbage collector may call it under any. So a waiting consumer looks this often.
_POLL_SECONDS = 0.5


class Prefetcher:
    """Groups of batches from one place on, epoch after epoch, for as long as they are taken."""

    def __init__(
        self,
        supply: Supply,
        maker: BatchMaker,
        processes: Processes | None,
        order: Callable[[int], Epoch],
        epoch: int,
        steps: Steps,
        timings: Timings,
    ) -> None:
        budget, spec = supply.budget, maker.spec
        self.supply = supply
        self._timings = timings
        self._planner = LoadPlanner(supply, spec, load_rows(order, epoch, steps, budget))
        group_rows = steps.batch_size * budget.batches_in_group
        self._collator = Collator(maker, timings, group_rows, budget.ready_groups, processes)
        self._reading = Reading(supply.threads, timings, supply.direct, int(_SCRATCH_SHARE * budget.memory))
        depth = 0 if self._collator.only_cuts else budget.ready_groups
        self._scheduler = Scheduler(group_sizes(steps, budget.batches_in_group), budget.ahead_bytes, depth)

        self._stopped = threading.Event()
        self._workers: dict[type, Workers] = {
            PlanTask: Workers(1, self._stopped),
            ReadTask: Workers(_reading_threads(supply), self._stopped),
            CollateTask: Workers(supply.collating_threads, self._stopped),
        }
        self._lock = threading.Lock()  # guards the scheduler
        self._changed = threading.Condition(self._lock)
        self._no_thread: BaseException | None = None
        if budget.pieces_in_window:
            self._workers[ReadTask].submit([partial(self._planner.stock_up, self._stopped)])

    @property
    def usable(self) -> bool:
        return not self.supply.inherited and not self._stopped.is_set()

    def begin_pass(self) -> None:
        self._scheduler.begin_pass()

    def take(self) -> list[Any]:
        """The next batches in order. Raises the error that stands in their way, if one does."""
        scheduler = self._scheduler
        asked = perf_counter()
        with self._lock:
            self._start(scheduler.ask())
            while not scheduler.ready or self._stopped.is_set():
                if self._stopped.is_set():
                    raise UsageError("The loader was closed during this pass. Start a new pass.")
                if (error := scheduler.obstacle or self._no_thread) is not None:
                    raise error
                self._changed.wait(_POLL_SECONDS)
            group, tasks = scheduler.take()
            self._start(tasks)
        batches = self._collator.collate(group.parts, group.sizes) if group.batches is None else group.batches
        self._timings.add("waited", perf_counter() - asked)
        return batches

    def notices(self) -> list[str]:
        """What has come to light while reading."""
        said = []
        if self._planner.divided_bytes:
            said.append(
                f"Windows of up to {format_size(self._planner.divided_bytes)} do not fit the loader's memory, so each "
                "is read in parts, which is slower. Raise memory, or run `zarrloader split REPO --window 256MB`."
            )
        if self._timings.direct_refused and self.supply.direct_was_asked_for:
            cause = "is not possible on this file system" if kernel.COMPILED else "needs the compiled kernel"
            said.append(f'io="direct" {cause}, so reads go through the page cache.')
        return said

    def close(self) -> None:
        if not self.supply.inherited:  # a forked child has none of the threads, and may find the locks held
            self._stopped.set()
            self._reading.stop()
            for workers in self._workers.values():
                workers.join()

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
            self._start(finish() or [])
            if self._scheduler.ready or self._scheduler.obstacle is not None:
                self._changed.notify()

    def _work(self, task: Task) -> Callable[[], list[Task] | None]:
        """Do the task, and return the event that tells the scheduler."""
        if isinstance(task, PlanTask):
            began = perf_counter()
            load = self._planner.next_load()
            self._timings.add("planning", perf_counter() - began)
            return partial(self._scheduler.planned, load)
        if isinstance(task, CollateTask):
            batches = self._collator.collate(task.group.parts, task.group.sizes)
            return partial(self._scheduler.collated, task, batches)
        if task.load.error is not None:
            raise task.load.error
        task.load.plan.run(task.number, self._reading)
        return partial(self._scheduler.was_read, task)


def _reading_threads(supply: Supply) -> int:
    store = supply.split.store
    if store.storage.remote:
        request_bytes = max(REQUEST_BYTES, supply.largest_chunk_bytes())
        return max(2, min(_REQUESTS_IN_FLIGHT, _BYTES_IN_FLIGHT // request_bytes))
    # Files are read one load at a time, by threads that the kernel starts.
    return supply.threads if store.cached else 1
