"""Prefetch: while one window is gathered into parcels of batches, the next is planned and filled.

Every event (a plan made, a read done, a parcel gathered or taken) ends in ``_advance``, which
starts whatever has become possible. No thread ever waits for another, except the consumer.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.batches import ROW, Form, Packer
from zarrloader.loader.columns import Loaded, Read, Window, make_columns
from zarrloader.loader.workers import Workers
from zarrloader.rows import Dense, Rows
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps
from zarrloader.store.store import Store

_GATHER, _PLAN, _READ = range(3)
_REQUESTS_IN_FLIGHT = 48
_READY_BYTES = 32 << 20
#: Reads that the kernel is told about before they are needed, to keep a disk's queue deep.
_READ_AHEAD = 8


@dataclass
class _Slot:
    """A window in one of the two buffers."""

    number: int
    rows: Array
    columns: dict[str, Loaded]
    reads: list[Read]
    unread: int
    given: int = 0  # rows that have gone to gather jobs
    gathering: int = 0
    hinted: int = 0


@dataclass
class _Parcel:
    sizes: list[int]
    lacking: int  # rows that no gather job has been started for
    parts: list[Any] = field(default_factory=list)
    gathering: int = 0
    batches: list[Any] | None = None
    error: BaseException | None = None


class Pipeline:
    """Parcels from one position on, epoch after epoch, for as long as they are taken."""

    def __init__(
        self, store: Store, form: Form, plan: Callable[[int], Epoch], epoch: int, steps: Steps, threads: int
    ) -> None:
        self._columns = make_columns(store, list(form.fields), steps.world_size)
        self._pack = Packer(store, form, steps.batch_size)
        parcel_bytes = self._pack.batch_bytes * self._pack.parcel_steps
        self._depth = max(threads + 1, min(16, _READY_BYTES // parcel_bytes))
        self._shares = _shares(plan, epoch, steps)
        self._cuts = _cuts(steps, self._pack.parcel_steps)

        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._workers = Workers(threads, self._stopped)
        self._readers = Workers(_REQUESTS_IN_FLIGHT, self._stopped) if store.storage.remote else self._workers
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._slots: deque[_Slot] = deque()
        self._free = [1, 0]
        self._parcels: deque[_Parcel] = deque()
        self._planning = False
        self._error: BaseException | None = None
        # Planning pauses at an epoch's end until it is clear that looking further will pay.
        self._at_end, self._passes, self._planned_passes = False, 0, 0
        self._taken = self._waited = 0

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not self._stopped.is_set()

    def begin_pass(self) -> None:
        self._passes += 1

    def take(self) -> list[Any]:
        """The next batches in order. Raises the error that stands in their way, if one does."""
        with self._lock:
            self._taken += 1
            self._waited += not (self._parcels and self._parcels[0].batches)
            while not (self._parcels and (first := self._parcels[0]).batches):
                if self._stopped.is_set():
                    raise UsageError("The loader was closed during this pass. Start a new pass.")
                if self._parcels and self._parcels[0].error:
                    raise self._parcels[0].error
                self._advance()
                if self._error and not (self._parcels and not self._parcels[0].lacking):
                    raise self._error
                self._changed.wait(0.5)
            self._parcels.popleft()
            if len(self._parcels) <= max(2, self._depth // 2):  # waking a thread is the consumer's largest cost
                self._advance()
            return first.batches

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked child has none of the threads, and may find the locks held
            self._stopped.set()
            self._workers.join()
            self._readers.join()

    def _advance(self) -> None:
        while self._slots and not self._slots[0].unread and self._slots[0].given == len(self._slots[0].rows):
            if self._slots[0].gathering:
                break
            self._free.append(self._slots.popleft().number)
        self._start_gathers()
        # A consumer that outruns the loader gains little from reading into an epoch that it may not want.
        eager = self._passes > 1 or self._waited * 4 < self._taken
        allowed = not self._at_end or self._planned_passes < self._passes + eager
        if self._free and allowed and not (self._planning or self._error):
            self._planning = True
            self._workers.submit(_PLAN, [partial(self._plan, self._free.pop())])

    def _start_gathers(self) -> None:
        slots = iter(self._slots)
        slot = next(slots, None)
        while True:
            if not (self._parcels and self._parcels[-1].lacking):
                if len(self._parcels) >= self._depth:
                    return
                sizes = next(self._cuts)
                self._parcels.append(_Parcel(sizes, sum(sizes)))
                if not sum(sizes):
                    self._workers.submit(_GATHER, [partial(self._finish, self._parcels[-1])])
                    continue
            while slot and not slot.unread and slot.given == len(slot.rows):
                slot = next(slots, None)
            if slot is None or slot.unread:
                return
            parcel = self._parcels[-1]
            count = min(parcel.lacking, len(slot.rows) - slot.given)
            job = partial(self._gather, slot, slot.given, slot.given + count, parcel, len(parcel.parts))
            parcel.parts.append(None)
            parcel.lacking -= count
            parcel.gathering += 1
            slot.given += count
            slot.gathering += 1
            self._workers.submit(_GATHER, [job])

    def _fail(self, error: BaseException, parcel: _Parcel | None = None) -> None:
        if not isinstance(error, CancelledError):
            with self._lock:
                if parcel:
                    parcel.error = error
                else:
                    self._error = self._error or error
                self._changed.notify()

    def _plan(self, number: int) -> None:
        try:
            rows, last = next(self._shares)
            window = Window(rows)
            columns = {name: column.load(window, number) for name, column in self._columns.items() if len(rows)}
        except BaseException as error:
            return self._fail(error)
        reads = [read for column in columns.values() for read in column.reads]
        slot = _Slot(number, rows, columns, reads, len(reads))
        with self._lock:
            self._slots.append(slot)
            self._planning, self._at_end = False, last
            self._planned_passes += last
            self._readers.submit(_READ, [partial(self._read, slot, i) for i in range(len(reads))])
            self._advance()

    def _read(self, slot: _Slot, number: int) -> None:
        if self._error and slot is not self._slots[0]:
            return
        try:
            first, slot.hinted = slot.hinted, max(slot.hinted, number + _READ_AHEAD)
            for read in slot.reads[first : number + _READ_AHEAD]:
                read.read_ahead()
            slot.reads[number].run()
        except BaseException as error:
            return self._fail(error)
        with self._lock:
            slot.unread -= 1
            if not slot.unread:
                self._advance()

    def _gather(self, slot: _Slot, start: int, stop: int, parcel: _Parcel, place: int) -> None:
        try:
            part: dict[str, Rows] = {name: column.gather(start, stop) for name, column in slot.columns.items()}
            parcel.parts[place] = part | {ROW: Dense(slot.rows[start:stop].copy())}
        except BaseException as error:
            return self._fail(error, parcel)
        with self._lock:
            slot.gathering -= 1
            parcel.gathering -= 1
            complete = not (parcel.lacking or parcel.gathering)
            if slot.given == len(slot.rows):
                self._advance()
        if complete:
            self._finish(parcel)

    def _finish(self, parcel: _Parcel) -> None:
        try:
            batches = self._pack(parcel.parts, parcel.sizes)
        except BaseException as error:
            return self._fail(error, parcel)
        with self._lock:
            parcel.batches, parcel.parts = batches, []
            if parcel is self._parcels[0]:
                self._changed.notify()


def _shares(plan: Callable[[int], Epoch], epoch: int, steps: Steps) -> Iterator[tuple[Array, bool]]:
    """The rank's rows window by window, each with whether it ends a pass."""
    while True:
        left = steps.own_before(steps.total)
        # With padding, a rank may have no row at all.
        for rows in steps.shares(plan(epoch)) if left else [np.zeros(0, np.int64)]:
            left -= len(rows)
            yield rows, left == 0
        epoch, steps = epoch + 1, replace(steps, start=0)


def _cuts(steps: Steps, per_parcel: int) -> Iterator[list[int]]:
    """The batch sizes of each parcel."""
    while True:
        for first in range(0, steps.count, per_parcel):
            if first + per_parcel < steps.count:
                yield [steps.batch_size] * per_parcel
            else:
                yield [steps.edge(step + 1) - steps.edge(step) for step in range(first, steps.count)]
        steps = replace(steps, start=0)
