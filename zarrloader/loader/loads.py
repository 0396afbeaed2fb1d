"""A load's plan: the memory of its batches, and the reads that scatter its rows straight into that."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import TEXT, Array, offsets_of, spans
from zarrloader.kernel.plan import Job, Placement, Ranges
from zarrloader.loader.batch_spec import PLACE, START, BatchSpec
from zarrloader.loader.columns import Column, Extents
from zarrloader.loader.cutting import LoadRows
from zarrloader.loader.memory import Recycler
from zarrloader.loader.scheduler import Load, Piece
from zarrloader.loader.subset import lineup_of
from zarrloader.loader.supply import Supply
from zarrloader.rows import Dense, Text
from zarrloader.sampling.sequences import BySeries
from zarrloader.store.reads import REQUEST_BYTES, Read, Reading
from zarrloader.store.schema import ROW
from zarrloader.text import format_size
from zarrloader.timings import Timings

#: Where rows differ in size, pieces do too. Nearly all fit an allocation that is this much larger than the average.
_UNEVEN_PIECES = 1.05
#: Windows differ a little in size. One is divided only if it is larger than the budget by more than this factor.
_TOLERATED_EXCESS = 1.1
#: Requests to a bucket mostly wait, so many are in flight, as long as their bytes stay within bounds.
_REQUESTS_IN_FLIGHT = 48
_BYTES_IN_FLIGHT = 96 << 20
#: The share of the memory that the kernel's threads may use for chunks on their way. Only very large rows need it.
_SCRATCH_SHARE = 1 / 4


class ColumnPlan(NamedTuple):
    column: Column
    ranges: Ranges
    #: The entries before each of the load's rows, and all of them. None if each row is one entry.
    offsets: Array | None
    #: The entries of each piece.
    entries: list[int]


class _ArrayRead(NamedTuple):
    column: Column
    array: int
    read: Read


class _Arrangement(NamedTuple):
    #: As they will lie in memory.
    rows: Array
    #: The same rows sorted, and where each of those is in ``rows``.
    ascending: Array
    places: Array
    #: Where each piece begins and the last ends, in rows and in samples.
    edges: list[int]
    sample_edges: list[int]


class LoadPlan:
    """Its tasks may run in any order, and side by side. The first to do so takes the memory."""

    def __init__(self, planner: LoadPlanner, wanted: LoadRows) -> None:
        self._planner = planner
        self._supply = supply = planner.supply
        self._wanted = wanted
        self._rows, self._ascending, places, self._edges, self._sample_edges = self._arrange()
        self._columns = [self._plan_column(column, places) for column in supply.numeric]
        self.pieces = [
            Piece(stop - start, self._piece_bytes(number), {})
            for number, (start, stop) in enumerate(pairwise(self._sample_edges))
        ]
        self._from_files: list[_ArrayRead] = []
        self._requests: list[_ArrayRead] = []
        self._lock = threading.Lock()
        self._placements: dict[Column, list[Placement]] | None = None

    def _arrange(self) -> _Arrangement:
        rows, before = self._wanted.rows, self._wanted.before
        # Pieces are counted from the start of the pass, so that a group is in two only at the edge of a load.
        cuts = spans(before, before + len(rows), self._supply.budget.piece_rows)
        edges = [0, *(stop - before for _, stop in cuts)]
        return _Arrangement(rows, *kernel.sort_with_places(rows), edges, edges)

    def _plan_column(self, column: Column, places: Array) -> ColumnPlan:
        kept = self._supply.kept
        extents = kept.extents(column, self._ascending) if column in kept else column.extents(self._ascending)
        if extents.stops is None:
            entries = [stop - start for start, stop in pairwise(self._edges)]
            return ColumnPlan(column, Ranges(*extents, places), None, entries)
        offsets = _offsets_in_order(extents, places)
        return ColumnPlan(column, Ranges(*extents, offsets[places]), offsets, np.diff(offsets[self._edges]).tolist())

    def _piece_bytes(self, number: int) -> int:
        size = int((self._edges[number + 1] - self._edges[number]) * self._planner.other_row_bytes)
        for plan in self._columns:
            for array, recycler in zip(plan.column.arrays, self._planner.recyclers[plan.column]):
                size += recycler.footprint(plan.entries[number] * array.entry_bytes)
        return size

    def locate(self) -> int:
        """Find the chunks, and return the number of tasks: one for each request, and one for everything else."""
        for plan in self._columns:
            if plan.column in self._supply.kept:
                continue
            for number, array in enumerate(plan.column.arrays):
                chunks = array.reader.chunks_of(plan.ranges.starts, plan.ranges.stops)
                for read in array.reader.plan(chunks):
                    (self._from_files if read.located else self._requests).append(_ArrayRead(plan.column, number, read))
        return 1 + len(self._requests)

    def run(self, task: int) -> None:
        reading = self._planner.reading
        with self._lock:
            if self._placements is None:
                self._placements = {plan.column: self._allocate(plan) for plan in self._columns}
            placements = self._placements
        reads = self._from_files if task == 0 else [self._requests[task - 1]]
        copies = self._without_reading(placements, reading) if task == 0 else []
        reading.run([(each.read, placements[each.column][each.array]) for each in reads], copies)

    def _allocate(self, plan: ColumnPlan) -> list[Placement]:
        column = plan.column
        placements = []
        for array, recycler in zip(column.arrays, self._planner.recyclers[column]):
            entry_bytes = array.entry_bytes
            targets = tuple(recycler.take(entries * entry_bytes) for entries in plan.entries)
            placements.append(Placement(plan.ranges, targets, array.widening))
        for number, (piece, (start, stop)) in enumerate(zip(self.pieces, pairwise(self._edges))):
            offsets = None if plan.offsets is None else plan.offsets[start : stop + 1] - plan.offsets[start]
            values = [placement.targets[number] for placement in placements]
            piece.content[column.field.name] = column.container(values, offsets, self._rows[start:stop])
        return placements

    def _without_reading(self, placements: dict[Column, list[Placement]], reading: Reading) -> list[Job]:
        """Fill in what the kernel has no part in, and give its jobs on rows that are kept."""
        supply = self._supply
        for name, values in self._about_samples().items():
            self._share_out(name, Dense(values), self._sample_edges)
        for text in supply.texts:
            texts = text.take(self._rows) if len(self._rows) else np.empty(0, TEXT)
            self._share_out(text.field.name, Text(texts), self._edges)
        supply.kept.fill(self._ascending, reading)
        kept = [column for column in supply.numeric if column in supply.kept]
        return [job for column in kept for job in supply.kept.copies(column, placements[column])]

    def _about_samples(self) -> dict[str, Array]:
        about = {ROW: self._wanted.rows} if self._planner.spec.return_rows else {}
        return about | ({PLACE: self._wanted.places()} if self._planner.spec.is_random else {})

    def _share_out(self, name: str, rows: Dense, edges: list[int]) -> None:
        for piece, (start, stop) in zip(self.pieces, pairwise(edges)):
            piece.content[name] = rows[start:stop]


class _SequencePlan(LoadPlan):
    """Sequences share their rows, so those are read once, into one piece. Collating copies them to their batches."""

    def _arrange(self) -> _Arrangement:
        lineup = lineup_of(self._supply.split)
        rows, self._starts = lineup.rows_under(self._wanted.rows, self._planner.spec.sequence or 1)
        ascending, places = (
            kernel.sort_with_places(rows) if isinstance(lineup, BySeries) else (rows, np.arange(len(rows)))
        )
        return _Arrangement(rows, ascending, places, [0, len(rows)], [0, len(self._starts)])

    def _about_samples(self) -> dict[str, Array]:
        return super()._about_samples() | {START: self._starts}


def _offsets_in_order(extents: Extents, places: Array) -> Array:
    assert extents.stops is not None
    sizes = np.empty(len(places), np.int64)
    sizes[places] = extents.stops - extents.starts
    return offsets_of(sizes)


class LoadPlanner:
    """Plans one load after another, and owns the memory that they take turns with."""

    def __init__(self, supply: Supply, spec: BatchSpec, wanted: Iterator[LoadRows], timings: Timings) -> None:
        self.supply = supply
        self.budget = supply.budget
        self.threads = _reading_threads(supply)
        self.reading = Reading(supply.threads, timings, supply.direct, int(_SCRATCH_SHARE * supply.budget.memory))
        self._timings = timings
        self.spec = spec
        self.other_row_bytes = supply.row_bytes - sum(column.row_bytes for column in supply.numeric)
        self.recyclers = {column: _recyclers(column, supply, spec) for column in supply.numeric}
        #: Those that the first window will take from.
        self.stocked = dict(self.recyclers)
        #: The size of the largest window that had to be read in parts.
        self._divided_bytes = 0
        self._wanted = wanted
        self._parts: deque[LoadRows] = deque()
        self._has_planned = False

    def stock_up(self, stopped: threading.Event) -> None:
        """While the first window is planned, another core can get its memory from the operating system."""
        with suppress(Exception):  # the load will ask for it again, and report what goes wrong
            for _ in range(0 if self.spec.sequence else self.budget.pieces_in_window):
                if self._has_planned or stopped.is_set():
                    return
                for recycler in chain(*self.stocked.values()):
                    recycler.stock()

    def stop(self) -> None:
        self.reading.stop()

    def notices(self) -> list[str]:
        said = []
        if self._divided_bytes:
            said.append(
                f"Windows of up to {format_size(self._divided_bytes)} do not fit the loader's memory, so each "
                "is read in parts, which is slower. Raise memory, or run `zarrloader split REPO --window 256MB`."
            )
        if self._timings.direct_refused and self.supply.direct_was_asked_for:
            cause = "is not possible on this file system" if kernel.COMPILED else "needs the compiled kernel"
            said.append(f'io="direct" {cause}, so reads go through the page cache.')
        return said

    def next_load(self) -> Load:
        began = perf_counter()
        load = self._planned()
        self._timings.add("planning", perf_counter() - began)
        return load

    def _plan(self, wanted: LoadRows) -> LoadPlan:
        return (_SequencePlan if self.spec.sequence and len(wanted.rows) else LoadPlan)(self, wanted)

    def _planned(self) -> Load:
        budget = self.budget
        is_a_part = bool(self._parts)
        wanted = self._parts.popleft() if is_a_part else next(self._wanted)
        plan = self._plan(wanted)
        size = sum(piece.bytes for piece in plan.pieces)
        # A load of sequences is one piece, which the consumer still has when the next is read.
        takes_turns = budget.load_rows is None and not self.spec.sequence
        room = budget.ahead_bytes if takes_turns else budget.ahead_bytes // 2
        most_parts = len(wanted.rows) if self.spec.sequence else len(plan.pieces)
        if self.supply.may_outgrow_windows and not is_a_part and size > _TOLERATED_EXCESS * room and most_parts > 1:
            # Once they are apart, shuffled sequences share few of their rows.
            apart = len(wanted.rows) * self.spec.sequence * self.supply.row_bytes if self.spec.sequence else size
            self._parts.extend(wanted.divided(min(most_parts, math.ceil(max(size, apart) / room))))
            if budget.load_rows is None:
                self._divided_bytes = max(self._divided_bytes, size)
            return self._planned()
        tasks = plan.locate()
        self._has_planned = True
        return Load(plan, plan.pieces, tasks, wanted.ends_pass)


def _recyclers(column: Column, supply: Supply, spec: BatchSpec) -> list[Recycler]:
    budget = supply.budget
    entries = min(budget.piece_rows, supply.split.rows) * column.entries_per_row
    if column.is_uneven:
        entries *= _UNEVEN_PIECES
    recyclers = []
    for array in column.arrays:
        share = column.entries_per_row * array.entry_bytes / max(1, supply.row_bytes)
        usual = math.ceil(entries) * array.entry_bytes
        recyclers.append(Recycler(usual, int(share * budget.ahead_bytes), spec.allocate))
    return recyclers


def _reading_threads(supply: Supply) -> int:
    store = supply.split.store
    if store.storage.remote:
        request_bytes = max(REQUEST_BYTES, supply.largest_chunk_bytes())
        return max(2, min(_REQUESTS_IN_FLIGHT, _BYTES_IN_FLIGHT // request_bytes))
    # Files are read one load at a time, by threads that the kernel starts.
    return supply.threads if store.cached else 1
