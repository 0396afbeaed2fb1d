"""Decides how one store is read: with which columns, how much memory, which cached rows, and which kind of I/O."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader import kernel
from zarrloader.batches.ragged import is_stored_flat
from zarrloader.batches.source import StoreSource
from zarrloader.batches.spec import BatchSpec
from zarrloader.machine import cores_of_a_rank, free_memory
from zarrloader.order.steps import Steps
from zarrloader.reading import budget
from zarrloader.reading.columns import (
    AnyColumn,
    NumericColumn,
    PatchColumn,
    TextColumn,
    VariableLengthColumn,
    column_of,
)
from zarrloader.reading.row_cache import CachedFields, CachedSplit, RowCache
from zarrloader.store.reader import MOST_THREADS
from zarrloader.store.reads import READ_MEMORY, READS_IN_FLIGHT
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.text import format_size

#: One thread works while another waits for the GIL.
_FEWEST_THREADS = 2

#: A field, or the unused part of a chunk, counts as small beside rows that are this many times larger.
_SMALL_RATIO = 16
#: Every rank reads all of a cached field. That may add this share to what they read of the largest field.
_REREAD_SHARE = 0.02
#: The page cache helps only if the split fits this share of the free memory. A larger split is read with direct I/O.
_CACHEABLE_SHARE = 0.8
#: A guess at how much longer than the average row the longest of a batch is.
_PADDING_GROWTH = 3
#: Arrays that NumPy makes on several threads take about this many times their size, since the allocator keeps freed
#: memory.
_ALLOCATOR_GROWTH = 2


class ResourceOptions(NamedTuple):
    """The loader's options ``threads``, ``memory``, ``io`` and ``processes``. None lets the loader choose."""

    threads: int | None = None
    memory: int | None = None
    io: str = "auto"
    processes: int = 0

    def thread_count(self, world_size: int) -> int:
        cores = cores_of_a_rank(world_size)
        return self.threads or min(MOST_THREADS, max(_FEWEST_THREADS, cores))

    def collating_threads(self, world_size: int) -> int:
        """With worker processes, the threads only wait for those. Two threads for each process keep it busy."""
        return 2 * self.processes or self.thread_count(world_size)


class ReadSetup:
    """The columns, budget and cache for reading one store. It outlasts a pass, so that cached rows serve the next."""

    def __init__(
        self, source: StoreSource, spec: BatchSpec, resources: ResourceOptions, steps: Steps, is_reordered: bool
    ) -> None:
        """``is_reordered`` says whether the samples of a window come in another order than the store's."""
        self._pid = os.getpid()
        self._world_size, self._is_reordered = steps.world_size, is_reordered
        self.resources = resources
        self.samples = samples = source.samples
        self.threads = resources.thread_count(steps.world_size)
        # Make a column for each field that is read, and estimate the bytes of a row.
        names, store = [field.name for field in spec.fields], samples.store
        whole = {source.fields[name] for name in names if not source.selects_features(name)}
        #: The keys whose values are not read from rows.
        self.own_keys = [name for name in names if name in samples.own_fields]
        fields = dict.fromkeys(source.fields[name] for name in names if name not in self.own_keys)
        self.columns = [column_of(samples, field, field not in whole) for field in fields]
        self.numeric = [column for column in self.columns if isinstance(column, NumericColumn)]
        self.texts = [column for column in self.columns if isinstance(column, TextColumn)]
        number_bytes = budget.NUMBER_BYTES * (spec.return_rows + spec.origin_axes)
        number_bytes += sum(sample_bytes(own.shape, own.dtype) for own in map(source.field_in_batch, self.own_keys))
        self.row_bytes = sum(column.row_bytes for column in self.columns) + number_bytes

        # Windows were sized for the fields and rows that the store had at first.
        original = [column for column in self.columns if column.field.name not in store.catalogue.added]
        first_row_bytes = sum(column.first_row_bytes for column in original) + number_bytes
        #: Whether a window may be far larger than the order was made for.
        self.may_outgrow_windows = original != self.columns or any(
            isinstance(c, VariableLengthColumn) for c in original
        )
        # Estimate this rank's part of a window, from which the default memory follows.
        windows = max(1, math.ceil(samples.blocks / samples.order.window_blocks))
        window_samples = math.ceil(samples.rows / windows / steps.world_size)
        # Patches share few chunks, so they are read in loads of any size.
        window_samples *= is_reordered and not samples.cuts
        rows_for_a_sample = samples.rows_read_for_a_sample(self._ranks_in_a_block())
        window_bytes = window_samples * rows_for_a_sample * min(self.row_bytes, first_row_bytes)
        #: The memory for bytes that have been requested from a bucket and are not yet in their batches.
        self.request_bytes = budget.for_requests(resources.memory, READS_IN_FLIGHT * READ_MEMORY) * store.storage.remote
        usual = budget.MEMORY_FOR_PATCHES if samples.cuts else budget.default_memory(window_bytes)
        memory = resources.memory or usual + self.request_bytes

        # Sequences share rows only if a whole window is loaded together, so a window is copied even from cached rows.
        shares_rows, used_rows = samples.rows_in_sample is not None, samples.used_rows.count
        caches_split = not samples.cuts and budget.caches_split(memory, used_rows, self.row_bytes)
        if shares_rows:
            caches_split &= budget.window_fits_beside(memory, used_rows, self.row_bytes, window_samples, window_bytes)
        if caches_split:
            cached, held_bytes = self.columns, used_rows * (self.row_bytes + budget.NUMBER_BYTES)
        else:
            cached = self._small_fields(memory)
            held_bytes = store.rows * sum(column.row_bytes for column in cached)
        held_bytes += shares_rows * window_samples * budget.ROW_FINDING_BYTES + self.request_bytes
        self.cache = self._cache_of(cached, caches_split)

        # Divide the memory that the cache has left among loads and batches.
        demand = budget.MemoryDemand(
            batch_size=usual_batch_size(spec, steps.batch_size),
            row_bytes=self.row_bytes * rows_for_a_sample,
            first_row_bytes=first_row_bytes * rows_for_a_sample,
            expanded_bytes=expanded_bytes(spec, list(filter(source.converts, names))),
            split_rows=samples.rows,
            window_rows=0 if self._reads_rows_singly(cached) and not shares_rows else window_samples,
            batches_apart=spec.is_transformed or spec.decodes,
            threads=resources.collating_threads(steps.world_size),
            shares_rows=shares_rows,
        )
        self.budget = budget.plan_budget(memory, demand, caches_split and not shares_rows, held_bytes)
        self.direct = self._reads_directly()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, in which a thread of the parent may have left a lock held."""
        return self._pid != os.getpid()

    def _ranks_in_a_block(self) -> int:
        """How many ranks take samples from the same block, and so each read it."""
        samples = self.samples
        has_own_blocks = samples.lanes % self._world_size == 0 if self._is_reordered else samples.slices_store_order
        return 1 if has_own_blocks else self._world_size

    def _small_fields(self, memory: int) -> list[AnyColumn]:
        """The columns that are better read once and whole than again with each window."""
        even = [column for column in self.columns if not isinstance(column, VariableLengthColumn | PatchColumn)]
        paying = sorted((each for each in even if self._caching_pays(each.field)), key=lambda each: each.row_bytes)
        return paying[: budget.fitting_fields(memory, [each.row_bytes * self.samples.store.rows for each in paying])]

    def _caching_pays(self, field: Field) -> bool:
        store = self.samples.store
        (spec,) = store.specs(field)
        if spec.chunk_rows > store.catalogue.chunk_rows:
            return True  # each block would decode a chunk that is mostly other blocks' rows
        # Otherwise it saves a request for each block, which is worth something only if the field is small.
        largest = max(store.fields.values(), key=store.row_bytes)
        small = store.row_bytes(field) * _SMALL_RATIO <= store.row_bytes(largest)
        reread_bytes = (self._world_size - 1) * spec.stored_bytes
        return store.storage.remote and small and reread_bytes <= _REREAD_SHARE * store.stored_bytes(largest)

    def _cache_of(self, columns: Sequence[AnyColumn], only_the_split: bool) -> RowCache:
        numeric, samples = [column for column in columns if isinstance(column, NumericColumn)], self.samples
        of_split = CachedSplit(numeric, samples.used_rows, samples.order.block_rows) if only_the_split else None
        for column in columns:
            if isinstance(column, TextColumn):
                column.cache(of_split.rows if of_split else None)
        return of_split or CachedFields(numeric, samples.store.rows)

    def _reads_rows_singly(self, cached: Sequence[AnyColumn]) -> bool:
        """Whether rows are so large that each can be read by itself, straight into its batch."""
        if self.samples.store.storage.remote and self.samples.order.block_rows > 1:
            return False  # a block is one request
        arrays = [reader.spec for column in self.columns if column not in cached for reader in column.readers]
        return sum(array.chunk_bytes - array.row_bytes for array in arrays) * _SMALL_RATIO <= self.row_bytes

    def _reads_directly(self) -> bool:
        """Whether to bypass the page cache. By default that is done if the split is too large to stay in it."""
        samples, store = self.samples, self.samples.store
        if self.resources.io != "auto" or store.storage.remote:
            return self.resources.io == "direct"
        touched_rows = samples.used_rows.count if samples.cuts else samples.blocks * samples.order.block_rows
        stored_bytes = sum(store.stored_bytes(store.fields[column.field.name]) for column in self.columns)
        touched_bytes = min(1.0, touched_rows / max(1, store.rows)) * stored_bytes
        return kernel.COMPILED and touched_bytes > _CACHEABLE_SHARE * (free_memory() - self.budget.memory)

    def notices(self) -> list[str]:
        said, asked = [], self.resources.memory
        if asked is not None and self.budget.memory > asked:
            remedy = "`zarrloader split REPO --window SIZE`, or " * self._is_reordered + "a smaller batch_size"
            said.append(
                f"memory is raised from {format_size(asked)} to {format_size(self.budget.memory)}, which this order "
                f"needs for {self.samples.name!r}. It would need less with {remedy}."
            )
        if not kernel.COMPILED and self.samples.rows * self.row_bytes > budget.DEFAULT_MEMORY:
            said.append(kernel.MISSING)
        return said


def expanded_bytes(spec: BatchSpec, converted: Sequence[str] = ()) -> int:
    """The average further bytes that a sample takes once it is made dense, decoded, padded or converted."""
    forms = {form.name: form for form in spec.forms}
    total = 0.0
    for field in spec.fields:
        if form := forms.get(field.name):
            value_bytes = (4 if form.content == "audio" else field.dtype.itemsize) * (form.rows_in_sample or 1)
            is_padded = spec.shaping.ragged == "pad" and None in form.shape and not spec.shaping.max_tokens
            if field.name in converted or not is_stored_flat(form, spec.shaping):
                total += form.mean_values * value_bytes * (_PADDING_GROWTH if is_padded else 1)
        elif field.layout == "sparse":
            total += 0 if spec.sparse else sample_bytes(field.shape, field.dtype)
        elif field.layout == "dense" and field.name in converted:
            total += _ALLOCATOR_GROWTH * sample_bytes(field.shape, field.dtype)
    return int(total)


def usual_batch_size(spec: BatchSpec, most: int) -> int:
    """The typical rows in a batch: ``most``, or under ``max_tokens`` as many rows of average length as fit."""
    if spec.shaping.max_tokens is None:
        return most
    measured = [form for form in spec.forms if form.name in spec.shaping.measured]
    length = max((form.mean_values / math.prod(filter(None, form.shape)) for form in measured), default=1)
    return max(1, min(most, int(spec.shaping.max_tokens / max(1, min(length, spec.shaping.max_length or length)))))
