"""Plans and reads the loads of one store.

A load's rows are sorted, so that each chunk is read once. The kernel then decodes each chunk and copies its rows
straight to their shuffled places, in the memory that the batches will be views of.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import TEXT, Array, offsets_of, spans
from zarrloader.batches.memory import MemoryPool
from zarrloader.batches.source import ROW_PLACES, SLOT
from zarrloader.batches.spec import PLACE, BatchSpec
from zarrloader.kernel.plan import Job, Placement, Ranges
from zarrloader.order.steps import Steps
from zarrloader.reading.columns import NumericColumn, PatchColumn, VariableLengthColumn
from zarrloader.reading.scheduler import Load, LoadPiece
from zarrloader.reading.setup import ReadSetup
from zarrloader.rows import Rows, Text, as_rows
from zarrloader.store.boxes import RowBoxes
from zarrloader.store.reads import READ_MEMORY, ChunkRead, ReadRunner
from zarrloader.store.schema import ORIGIN, ROW
from zarrloader.text import format_size
from zarrloader.timings import Timings

#: Where rows differ in size, pieces do too. Nearly all fit an allocation that is this much larger than the average.
_UNEVEN_PIECES = 1.05
#: Windows differ a little in size. One is divided only if it is larger than the budget by more than this factor.
_TOLERATED_EXCESS = 1.1
#: The share of the memory that the kernel's threads may use for chunks on their way. Only very large rows need it.
_SCRATCH_SHARE = 1 / 4


class LoadRequest(NamedTuple):
    """The samples of one load, and where they lie in their pass."""

    ids: Array
    steps: Steps
    #: How many of the rank's samples come before them in the pass.
    before: int
    ends_pass: bool
    #: For the source of a mix: each sample's slot, in ascending order. See `SLOT`.
    slots: Array | None = None

    def places(self) -> Array:
        """The epoch and the position of each sample."""
        positions = self.steps.positions(self.before, self.before + len(self.ids))
        return np.stack([np.full_like(positions, self.steps.epoch), positions], axis=1)

    def divided(self, parts: int) -> Iterator[LoadRequest]:
        """Divide the request into ``parts`` smaller ones of about equal size."""
        for start, stop in spans(0, len(self.ids), -(-len(self.ids) // parts)):
            slots = None if self.slots is None else self.slots[start:stop]
            ends_pass = self.ends_pass and stop == len(self.ids)
            yield LoadRequest(self.ids[start:stop], self.steps, self.before + start, ends_pass, slots)


class SharedBuffer(Protocol):
    """The memory of one field in the batches of a mix, into which its sources can read."""

    pool: MemoryPool

    def targets(self, epoch: int, slots: Array) -> tuple[tuple[Array, ...], Array]:
        """The pieces of memory that hold these slots, and each slot's row index counted through those pieces."""


class _ColumnPlan(NamedTuple):
    """What one load reads of one column, and where each entry goes."""

    column: NumericColumn
    #: The entries to read. Their places are counted through all the pieces of the load.
    ranges: Ranges
    #: Where each of the load's rows begins, in entries, followed by the total. It is empty if each row is one entry.
    offsets: Array
    #: The number of entries in each piece.
    entries: list[int]
    #: For patches, the box that is cut from each row.
    boxes: RowBoxes | None = None


class LoadPlan:
    """The reads of one load, divided into tasks that may run in any order and at the same time.

    Making the plan allocates no memory for rows. The first task to run does that.
    """

    def __init__(self, planner: LoadPlanner, request: LoadRequest) -> None:
        """Divide the samples into pieces, and work out which entries each column needs and where they go."""
        self._planner, self._setup, self._request = planner, planner.setup, request
        ids, before, samples = request.ids, request.before, planner.setup.samples
        self._origins = samples.origins(ids)
        #: The keys whose values are known without reading any row.
        self._about = {key: samples.own_values(key, ids, self._origins) for key in planner.setup.own_keys}
        self._about |= {} if request.slots is None else {SLOT: request.slots}
        if samples.rows_in_sample is None or not len(ids):
            # Pieces are counted from the start of the pass, so that a group is in two only at the edge of a load.
            cuts = spans(before, before + len(ids), planner.budget.piece_rows)
            self._rows = samples.row_numbers(ids)
            self._row_edges = self._sample_edges = [0, *(stop - before for _, stop in cuts)]
        else:  # the samples share rows, so those are read once, into one piece, and copied to their batches later
            self._rows, self._about[ROW_PLACES] = samples.rows_to_read(ids)
            self._row_edges, self._sample_edges = [0, len(self._rows)], [0, len(ids)]
        self._ascending, places = _sorted_with_places(self._rows)
        self._columns = [self._plan_column(column, places) for column in planner.setup.numeric]
        sizes = enumerate(np.diff(self._sample_edges).tolist())
        self.pieces = [LoadPiece(count, self._piece_bytes(number), {}) for number, count in sizes]
        #: The reads from local files, and those from a bucket or its cache. Each item has a column, the index of one of
        #: its arrays, and a read of that array.
        self._from_files: list[tuple[NumericColumn, int, ChunkRead]] = []
        self._remote_reads: list[tuple[NumericColumn, int, ChunkRead]] = []
        self._lock = threading.Lock()
        self._placements: dict[NumericColumn, list[Placement]] | None = None

    def _plan_column(self, column: NumericColumn, places: Array) -> _ColumnPlan:
        if isinstance(column, PatchColumn):
            boxes = column.cut.boxes(column.box_reader, self._rows, self._origins)
            ranges = column.box_reader.in_chunks(self._rows, boxes)
            return _ColumnPlan(column, ranges, places[:0], np.diff(self._row_edges).tolist(), boxes)
        cache = self._setup.cache
        starts, stops = (
            cache.entry_ranges(column, self._ascending) if column in cache else column.entry_ranges(self._ascending)
        )
        if stops is None:
            ranges, offsets, edges = Ranges(starts, None, places), places[:0], np.array(self._row_edges)
        else:
            sizes = np.empty(len(places), np.int64)
            sizes[places] = stops - starts
            offsets = offsets_of(sizes)
            ranges, edges = Ranges(starts, stops, offsets[places]), offsets[self._row_edges]
        ranges = ranges if column in cache else column.readers[0].in_chunks(ranges)
        return _ColumnPlan(column, ranges, offsets, np.diff(edges).tolist())

    def _piece_bytes(self, number: int) -> int:
        size = int((self._row_edges[number + 1] - self._row_edges[number]) * self._planner.other_row_bytes)
        for plan in self._columns:
            for array, pool in zip(plan.column.arrays, self._planner.pools[plan.column]):
                size += pool.footprint(plan.entries[number] * array.entry_bytes)
        return size

    def locate(self) -> int:
        """Find the chunks, and count the tasks: one for each read from a bucket or its cache, and one for the rest."""
        for column, ranges, *_ in self._columns:
            for number, reader in enumerate([] if column in self._setup.cache else column.readers):
                for read in reader.plan(reader.chunks_of(ranges)):
                    (self._from_files if read.located else self._remote_reads).append((column, number, read))
        return 1 + len(self._remote_reads)

    def run(self, task: int) -> None:
        reading = self._planner.reading
        with self._lock:
            if self._placements is None:
                self._placements = {plan.column: self._allocate(plan) for plan in self._columns}
            placements = self._placements
        reads = self._from_files if task == 0 else [self._remote_reads[task - 1]]
        copies = self._without_reading(placements, reading) if task == 0 else []
        reading.run([(read, placements[column][number]) for column, number, read in reads], copies)

    def _allocate(self, plan: _ColumnPlan) -> list[Placement]:
        """Take the memory for one column, and return where the entries of each of its arrays go."""
        column, ranges, request = plan.column, plan.ranges, self._request
        if (buffer := self._planner.shared.get(column.field.name)) and request.slots is not None and len(request.ids):
            targets, places = buffer.targets(request.steps.epoch, request.slots)
            return [Placement(ranges._replace(places=places.take(ranges.places)), targets, column.arrays[0].widening)]
        placements = []
        for array, pool in zip(column.arrays, self._planner.pools[column]):
            entry_bytes = array.entry_bytes
            targets = tuple(pool.take(entries * entry_bytes) for entries in plan.entries)
            placements.append(Placement(ranges, targets, array.widening))
        for number, (piece, (start, stop)) in enumerate(zip(self.pieces, pairwise(self._row_edges))):
            offsets = plan.offsets[start : stop + 1]
            values = [placement.targets[number] for placement in placements]
            piece.content[column.field.name] = column.container(values, offsets - offsets[:1], self._rows[start:stop])
        if isinstance(column, PatchColumn) and plan.boxes:
            self._prepare_patches(column, plan.boxes)
        return placements

    def _prepare_patches(self, column: PatchColumn, boxes: RowBoxes) -> None:
        """Write what the kernel does not: the padding, and the patches of rows that must be decoded whole."""
        is_short = np.count_nonzero(boxes.sizes < boxes.target_shapes, axis=1) > 0
        pieces = [piece.content[column.field.name].to_dense() for piece in self.pieces]
        for values, (start, stop) in zip(pieces, pairwise(self._row_edges)):
            values[is_short[start:stop]] = 0
        if column.box_reader.needs_whole_rows:
            with self._planner.timings.of("decoding"):
                column.box_reader.cut_from_whole_rows(self._rows, boxes, list(chain(*pieces)))

    def _without_reading(self, placements: dict[NumericColumn, list[Placement]], reading: ReadRunner) -> list[Job]:
        """Fill in the keys that the kernel does not read, and return the kernel's jobs that copy from cached rows."""
        setup, spec = self._setup, self._planner.spec
        about = self._about | ({ROW: setup.samples.row_numbers(self._request.ids)} if spec.return_rows else {})
        about |= {ORIGIN: self._origins} if spec.origin_axes and setup.samples.cuts else {}
        for name, values in (about | ({PLACE: self._request.places()} if spec.is_random else {})).items():
            self._share_out(name, as_rows(values), self._sample_edges)
        for text in setup.texts:
            texts = text.take(self._rows) if len(self._rows) else np.empty(0, TEXT)
            self._share_out(text.field.name, Text(texts), self._row_edges)
        setup.cache.fill(self._ascending, reading)
        cached = [column for column in setup.numeric if column in setup.cache]
        return [job for column in cached for job in setup.cache.copies(column, placements[column])]

    def _share_out(self, name: str, rows: Rows, edges: list[int]) -> None:
        """Give each piece its slice of one key's rows."""
        for piece, (start, stop) in zip(self.pieces, pairwise(edges)):
            piece.content[name] = rows[start:stop]


def _sorted_with_places(rows: Array) -> tuple[Array, Array]:
    return (rows, np.arange(len(rows))) if (rows[1:] > rows[:-1]).all() else kernel.sort_with_places(rows)


class LoadPlanner:
    """Plans one store's loads, one after another, and owns the pools of memory that they reuse.

    In a mix, the ``shared`` fields are read straight into the mix's batches, so the pieces of these loads lack them.
    """

    def __init__(
        self,
        setup: ReadSetup,
        spec: BatchSpec,
        requests: Iterator[LoadRequest],
        timings: Timings,
        shared: Mapping[str, SharedBuffer] | None = None,
    ) -> None:
        self.setup, self.spec, self.budget, self.shared = setup, spec, setup.budget, shared or {}
        self.threads = self._reading_threads()
        self.reading = ReadRunner(setup.threads, timings, setup.direct, int(_SCRATCH_SHARE * setup.budget.memory))
        self.other_row_bytes = setup.row_bytes - sum(column.row_bytes for column in setup.numeric)
        self.pools = {column: self._pools_for(column) for column in setup.numeric}
        self.timings, self._requests = timings, requests
        self._parts: deque[LoadRequest] = deque()
        #: The size of the largest window that had to be read in parts.
        self._divided_bytes = 0
        self._has_planned = False

    def _reading_threads(self) -> int:
        store = self.setup.samples.store
        if store.storage.remote:
            chunks = (reader.spec.as_tiles.chunk_bytes for column in self.setup.columns for reader in column.readers)
            return max(2, self.setup.request_bytes // max(READ_MEMORY, 2 * max(chunks, default=0)))
        # Files are read one load at a time, by threads that the kernel starts.
        return self.setup.threads if store.cached else 1

    def _pools_for(self, column: NumericColumn) -> list[MemoryPool]:
        entries = min(self.budget.piece_rows, self.setup.samples.rows) * column.entries_per_row
        entries *= _UNEVEN_PIECES if isinstance(column, VariableLengthColumn) else 1
        idle_entries = column.entries_per_row * self.budget.ahead_bytes / max(1, self.setup.row_bytes)
        sizes = (array.entry_bytes for array in column.arrays)
        return [MemoryPool(math.ceil(entries) * size, int(idle_entries * size), self.spec.allocate) for size in sizes]

    def preallocate(self, stopped: threading.Event) -> None:
        """Get the first window's memory from the system, on another core, while that window is being planned."""
        own = (each for column, each in self.pools.items() if column.field.name not in self.shared)
        pools = [*chain(*own), *(buffer.pool for buffer in self.shared.values())]
        with suppress(Exception):  # the load will ask for it again, and report what goes wrong
            for _ in range(0 if self.setup.samples.rows_in_sample else self.budget.pieces_in_window):
                if self._has_planned or stopped.is_set():
                    return
                for pool in pools:
                    pool.preallocate()

    def stop(self) -> None:
        self.reading.stop()

    def notices(self) -> list[str]:
        said = self.setup.notices()
        if self._divided_bytes:
            said.append(
                f"Windows of up to {format_size(self._divided_bytes)} do not fit the loader's memory, so each "
                "is read in parts, which is slower. Raise memory, or run `zarrloader split REPO --window 256MB`."
            )
        if self.timings.direct_refused and self.setup.resources.io == "direct":
            cause = "is not possible on this file system" if kernel.COMPILED else "needs the compiled kernel"
            said.append(f'io="direct" {cause}, so reads go through the page cache.')
        return said

    def next_load(self) -> Load:
        with self.timings.of("planning"):
            request = self._parts.popleft() if (is_a_part := bool(self._parts)) else next(self._requests)
            plan = LoadPlan(self, request)
            if not is_a_part and (parts := self._parts_needed(plan, request)) > 1:
                self._parts.extend(request.divided(parts))
                plan = LoadPlan(self, request := self._parts.popleft())
            tasks = plan.locate()
        self._has_planned = True
        return Load(plan, plan.pieces, tasks, request.ends_pass)

    def _parts_needed(self, plan: LoadPlan, request: LoadRequest) -> int:
        """Into how many loads a window must be divided to fit the memory. Added fields or long rows can enlarge it."""
        budget, rows_in_sample = self.budget, self.setup.samples.rows_in_sample
        size = sum(piece.bytes for piece in plan.pieces)
        # Where samples share rows a load is one piece, which the consumer still has when the next is read.
        room = budget.ahead_bytes if budget.load_rows is None and not rows_in_sample else budget.ahead_bytes // 2
        most = len(request.ids) if rows_in_sample else len(plan.pieces)
        if not self.setup.may_outgrow_windows or size <= _TOLERATED_EXCESS * room or most < 2:
            return 1
        if budget.load_rows is None:
            self._divided_bytes = max(self._divided_bytes, size)
        # Shuffled samples that land in different parts no longer share their rows, so the parts add up to more than the
        # whole.
        apart = len(request.ids) * rows_in_sample * self.setup.row_bytes if rows_in_sample else size
        return min(most, math.ceil(max(size, apart) / room))
