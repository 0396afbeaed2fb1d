"""The reader of a mix.

Each store has a prefetcher of its own, which reads ahead in that store's order. ``MixLoads`` takes samples from those
prefetchers and puts each in its slot, which is its index in this rank's pass of the mix. Sources with a large share
read their dense fields straight into the mix's batches, and the rows of the others are copied there.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.batches.memory import MemoryPool, touch_pages
from zarrloader.batches.source import SLOT, SampleGatherer, SampleRange
from zarrloader.batches.spec import PLACE, STORE, BatchSpec, RowsByKey
from zarrloader.order.epochs import Epoch, RewrittenEpoch
from zarrloader.order.interleaving import SourceCursor, sources_and_turns, turns_of
from zarrloader.reading.budget import MemoryDemand, ReadBudget, plan_budget
from zarrloader.reading.loads import LoadPlanner, LoadRequest
from zarrloader.reading.prefetch import Prefetcher
from zarrloader.reading.reader import RankPasses, StoreReader, in_loads, recut
from zarrloader.reading.scheduler import Load, LoadPiece
from zarrloader.reading.setup import ResourceOptions, expanded_bytes, usual_batch_size
from zarrloader.rows import Dense, Rows, as_rows, concatenate
from zarrloader.store.schema import ORIGIN, SOURCE, Field, sample_bytes
from zarrloader.timings import Timings

#: The memory for the mixed batches, in addition to what each store's reader holds.
_MEMORY = 256 << 20
_PIECES_AHEAD = 6
#: Reading straight into the batches may take this many times the memory that the stores' readers would take alone.
_MOST_GROWTH = 1.25
#: Every store's reader looks ahead through the same windows of the mix, so this many windows are cached.
_KEPT_WINDOWS = 48
#: One window of a source with a small share is spread over very many positions of the mix. It is read in parts that
#: span at most this many, so that they need not all be planned first.
_MOST_POSITIONS_IN_LOAD = 1 << 23


class MixSource(NamedTuple):
    """One source of a mix, as the reader needs it."""

    reader: StoreReader
    #: Given an epoch's number, this returns the source's own order.
    order_of: Callable[[int], Epoch]
    #: The share of the mix's samples that this source supplies.
    share: float


class MixReader:
    """The ``SampleReader`` of a mix."""

    def __init__(self, sources: Sequence[MixSource], resources: ResourceOptions) -> None:
        self._sources, self._resources = sources, resources

    def loads(self, spec: BatchSpec, passes: RankPasses, timings: Timings) -> MixLoads:
        steps, order_of = passes.first, passes.order_of
        passes = passes._replace(order_of=lru_cache(2)(lambda epoch: _with_kept_windows(order_of(epoch))))
        threads = self._resources.collating_threads(steps.world_size)
        size = sum(source.reader.source.samples.rows for source in self._sources)
        budget = self._budget(spec, steps.batch_size, size, threads)
        specs = [_spec_for(source.reader, spec) for source in self._sources]
        setups = [source.reader.setup(own, steps) for source, own in zip(self._sources, specs)]
        ahead_bytes = [setup.budget.ahead_bytes for setup in setups]
        buffers = _buffers(spec, min(budget.piece_rows, size), sum(ahead_bytes))
        heavy = _heavy_sources([source.share for source in self._sources], ahead_bytes)
        queues = []
        for number, (source, own, setup) in enumerate(zip(self._sources, specs, setups)):
            as_stored = [f.name for f in own.fields if f in spec.fields and source.reader.source.is_as_stored(f.name)]
            shared = {name: buffers[name] for name in as_stored if name in buffers and number in heavy}
            cursor = SourceCursor(source.order_of, setup.samples.rows)
            planner = LoadPlanner(setup, own, _loads_of(number, cursor, passes, setup.budget), timings, shared)
            queues.append(_SourceQueue(Prefetcher(planner, timings), source.reader.gatherer(spec)))
        return MixLoads(spec, budget, threads, in_loads(passes, budget), queues, buffers, timings)

    def _budget(self, spec: BatchSpec, most_in_batch: int, size: int, threads: int) -> ReadBudget:
        """The budget for the mixed batches. Each load is one piece, and ``ahead_bytes`` counts rows here, not bytes."""
        even = [field for field in spec.fields if field.layout == "dense"]
        uneven = [field.name for field in spec.fields if field not in even or field.kind == "text"]
        row_bytes = sum(sample_bytes(field.shape, field.dtype) for field in even) + max(
            sum(own.samples.store.row_bytes(own.fields[name]) * (own.samples.rows_for(name) or 1) for name in uneven)
            for own in (source.reader.source for source in self._sources)
        )
        batch_size, apart = usual_batch_size(spec, most_in_batch), spec.is_transformed or spec.decodes
        demand = MemoryDemand(batch_size, row_bytes, row_bytes, expanded_bytes(spec), size, 0, apart, threads)
        budget = plan_budget(_MEMORY, demand, split_is_cached=False, held_bytes=0)
        ready_rows = budget.ready_groups * budget.batches_in_group * batch_size
        return replace(budget, load_rows=budget.piece_rows, ahead_bytes=_PIECES_AHEAD * budget.piece_rows + ready_rows)

    def gatherer(self, spec: BatchSpec) -> None:
        return None

    def example(self, spec: BatchSpec, ids: Array) -> SampleRange:
        reader = self._sources[0].reader
        samples = reader.gatherer(spec)(reader.example(spec, ids))
        merged = _merged(spec, [(samples, np.arange(len(ids)))], len(ids), {})
        return merged | {PLACE: samples[PLACE], STORE: Dense(np.zeros(len(ids), np.int64))}, 0, len(ids)

    def close(self) -> None:
        for source in self._sources:
            source.reader.close()


def _with_kept_windows(epoch: Epoch) -> Epoch:
    kept, lock = lru_cache(_KEPT_WINDOWS)(epoch.window), threading.Lock()

    def window(number: int) -> Array:
        with lock:  # the readers ask for the same window at the same moment
            return kept(number)

    return RewrittenEpoch(epoch, window)


def _spec_for(reader: StoreReader, mixed: BatchSpec) -> BatchSpec:
    """The spec by which one store is read. It leaves sparse rows sparse, because the mix makes the batches."""
    fields = tuple(reader.source.field_in_batch(field.name) for field in mixed.fields)
    return BatchSpec(fields, return_rows=mixed.return_rows, origin_axes=mixed.origin_axes, sparse=True)


def _heavy_sources(shares: Sequence[float], ahead_bytes: Sequence[int]) -> list[int]:
    """The numbers of the sources that read straight into the batches.

    Such a source allocates every batch up to the last slot that it has read ahead to. For a source with a small share,
    that would be too many batches.
    """
    chosen = sorted((source for source, share in enumerate(shares) if share), key=shares.__getitem__, reverse=True)
    while chosen:
        reach = max(ahead_bytes[source] / shares[source] for source in chosen)
        if reach - sum(ahead_bytes[source] for source in chosen) <= (_MOST_GROWTH - 1) * sum(ahead_bytes):
            break
        chosen.pop()
    return chosen


def _loads_of(source: int, cursor: SourceCursor, passes: RankPasses, budget: ReadBudget) -> Iterator[LoadRequest]:
    """Yield the requests for one store's loads, pass after pass. An empty request ends each pass."""
    sizes, nothing = budget.load_sizes(), np.zeros(0, np.int64)
    for steps in passes.steps():
        for parts in _by_own_window(source, cursor, steps.own_rows_by_window(passes.order_of(steps.epoch))):
            ids, slots = map(np.concatenate, zip(*parts))
            for own in [ids] if sizes is None else recut([ids], sizes):
                yield LoadRequest(own, steps, 0, False, slots[: len(own)])
                slots = slots[len(own) :]
        yield LoadRequest(nothing, steps, 0, True, nothing)


def _by_own_window(source: int, cursor: SourceCursor, windows: Iterator[Array]) -> Iterator[list[tuple[Array, Array]]]:
    """Group this rank's samples of one source by the source's own windows, as pairs of ids and ascending slots."""
    parts: list[tuple[Array, Array]] = []
    current, before, began = None, 0, 0
    for mixed in windows:
        for window, ids, places in cursor.parts(*turns_of(source, mixed)):
            if parts and (window != current or before - began > _MOST_POSITIONS_IN_LOAD):
                yield parts
                parts = []
            if not parts:
                current, began = window, before
            parts.append((ids, before + places))
        before += len(mixed)
    if parts:
        yield parts


class _SharedBatchBuffer:
    """One dense field's memory in the mix's pieces. A piece is allocated when the first store needs it."""

    def __init__(self, field: Field, piece_rows: int, pool: MemoryPool) -> None:
        self._field, self._piece_rows, self.pool = field, piece_rows, pool
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, int], Array] = {}

    def targets(self, epoch: int, slots: Array) -> tuple[tuple[Array, ...], Array]:
        first, last = (slots[[0, -1]] // self._piece_rows).tolist()
        size = self._piece_rows * sample_bytes(self._field.shape, self._field.dtype)
        keys = [(epoch, piece) for piece in range(first, last + 1)]
        for key in (key for key in keys if key not in self._waiting):
            # Touch the pages here. If several stores' threads wrote to a new page at once, the system would zero one
            # for each.
            memory = touch_pages(self.pool.take(size))
            with self._lock:
                self._waiting.setdefault(key, memory)
        return tuple(self._waiting[key] for key in keys), slots - first * self._piece_rows

    def release(self, request: LoadRequest) -> Array:
        """Give up a piece's memory and return it as an array.

        Every store must have read its rows of that piece by now.
        """
        (memory,), _ = self.targets(request.steps.epoch, np.array([request.before]))
        with self._lock:
            del self._waiting[request.steps.epoch, request.before // self._piece_rows]
        return memory.view(self._field.dtype).reshape(self._piece_rows, *self._field.shape)[: len(request.ids)]


def _buffers(spec: BatchSpec, piece_rows: int, most_idle_bytes: int) -> dict[str, _SharedBatchBuffer]:
    fields = [field for field in spec.fields if field.layout == "dense" and field.dtype != TEXT]
    sizes = [piece_rows * sample_bytes(field.shape, field.dtype) for field in fields]
    pools = (MemoryPool(size, most_idle_bytes * size // sum(sizes), spec.allocate) for size in sizes)
    return {field.name: _SharedBatchBuffer(field, piece_rows, pool) for field, pool in zip(fields, pools)}


class _SourceQueue:
    """Hands over one store's samples in the order of their slots."""

    def __init__(self, prefetcher: Prefetcher, gatherer: SampleGatherer) -> None:
        self.prefetcher, self.gatherer = prefetcher, gatherer
        #: Where two of the store's windows meet, their samples alternate for a while, so several parts are held.
        self._held: list[SampleRange] = []

    def take(self, count: int, stop_slot: int) -> list[SampleRange]:
        """Take the next ``count`` samples, which are those before ``stop_slot``.

        This waits until they have been read.
        """
        taken, unseen, self._held = [], self._held, []
        while count or unseen:
            content, start, stop = unseen.pop(0) if unseen else self.prefetcher.take_group().parts[0]
            edge = int(np.searchsorted(content[SLOT].to_dense(), stop_slot))
            taken += [(content, start, edge)] if start < edge else []
            self._held += [(content, edge, stop)] if edge < stop else []
            count -= edge - start
            del content  # the next piece may need this one's memory
        return taken


class _MergePlan(NamedTuple):
    """The plan of one load of the mix. Its only task merges the samples that the stores have read."""

    loads: MixLoads
    request: LoadRequest
    parts: list[tuple[SampleGatherer, SampleRange]]
    content: RowsByKey

    def run(self, task: int) -> None:
        if len(self.request.ids):
            self.content.update(self.loads.merged(self.request, self.parts))
        self.parts.clear()  # the stores' readers reuse that memory


class MixLoads:
    """The ``LoadSource`` of a mix. Planning a load waits for the stores' samples, and reading it merges them."""

    def __init__(
        self,
        spec: BatchSpec,
        budget: ReadBudget,
        threads: int,
        requests: Iterator[LoadRequest],
        queues: Sequence[_SourceQueue],
        buffers: dict[str, _SharedBatchBuffer],
        timings: Timings,
    ) -> None:
        self.budget, self.threads = budget, threads
        self._spec, self._requests, self._queues, self._buffers, self._timings = (
            spec,
            requests,
            queues,
            buffers,
            timings,
        )

    def preallocate(self, stopped: threading.Event) -> None:
        """Do nothing, because each store's reader allocates its own memory."""

    def next_load(self) -> Load:
        request = next(self._requests)
        for queue in self._queues if request.before == 0 else ():
            queue.prefetcher.begin_pass()
            queue.prefetcher.start()
        rows, stores = len(request.ids), sources_and_turns(request.ids)[0]
        counts = zip(self._queues, np.bincount(stores, minlength=len(self._queues)).tolist())
        parts = [(queue.gatherer, part) for queue, count in counts for part in queue.take(count, request.before + rows)]
        plan = _MergePlan(self, request, parts, {STORE: Dense(stores)})
        return Load(plan, [LoadPiece(rows, rows, plan.content)] if rows else [], 1, request.ends_pass)

    def merged(self, request: LoadRequest, parts: Sequence[tuple[SampleGatherer, SampleRange]]) -> RowsByKey:
        with self._timings.of("decoding"):
            gathered = [gather(part) for gather, part in parts]
            placed = [(samples, samples[SLOT].to_dense() - request.before) for samples in gathered]
            memory = {name: buffer.release(request) for name, buffer in self._buffers.items()}
            content = _merged(self._spec, placed, len(request.ids), memory)
        return content | ({PLACE: Dense(request.places())} if self._spec.is_random else {})

    def notices(self) -> list[str]:
        return [message for queue in self._queues for message in queue.prefetcher.notices()]

    def stop(self) -> None:
        for queue in self._queues:
            queue.prefetcher.close()


def _merged(spec: BatchSpec, placed: list[tuple[RowsByKey, Array]], count: int, memory: dict[str, Array]) -> RowsByKey:
    """Put the sources' samples into one array for each key.

    ``placed`` pairs each source's samples with their indices in the result. ``memory`` has the arrays into which some
    sources have read their rows already.
    """
    merged: dict[str, Rows] = {}
    memory = memory | {ORIGIN: np.zeros((count, spec.origin_axes), np.int64)}  # a whole row has the origin zero
    numbers = [Field(key, (), np.dtype(np.int64)) for key in spec.numbers if key != SOURCE]
    for field in (*spec.fields, *numbers):
        if field.layout != "dense":
            in_turn = concatenate([samples[field.name] for samples, _ in placed])
            merged[field.name] = in_turn[np.argsort(np.concatenate([places for _, places in placed]))]
            continue
        out = memory[field.name] if field.name in memory else np.empty((count, *field.shape), field.dtype)
        for samples, places in placed:
            if field.name in samples and samples[field.name].to_dense().size:
                out[places] = samples[field.name].to_dense()
        merged[field.name] = as_rows(out)
    return merged
