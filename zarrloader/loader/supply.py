"""Where a loader gets each field from, and with how much memory. It outlasts passes, and so do the rows it keeps."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader import kernel
from zarrloader.loader import budget
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.columns import AnyColumn, Column, TextColumn, column_of
from zarrloader.loader.columns.dense import DenseColumn
from zarrloader.loader.columns.sparse import SparseColumn
from zarrloader.loader.kept import Kept, KeptFields, KeptSplit
from zarrloader.loader.subset import lineup_of, rows_read
from zarrloader.loader.uneven import is_cut_flat
from zarrloader.machine import free_memory, usable_cores
from zarrloader.manifest.split_view import SplitView
from zarrloader.store.reader import MOST_THREADS, ArrayReader
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.text import format_size

#: One thread works while another waits for the GIL.
_FEWEST_THREADS = 2
#: Ranks are taken to share a machine's cores, up to the usual number of GPUs in one.
_MOST_RANKS_ON_A_MACHINE = 8

#: A field, or a waste, is small beside rows that are this many times larger.
_SMALL_RATIO = 16
#: Every rank reads all of a kept field. That may add this share to what they read of the largest field.
_REREAD_SHARE = 0.02
#: The page cache is of use only to a split that it can hold with room to spare.
_CACHEABLE_SHARE = 0.8
#: A guess at how much longer than the average row the longest of a batch is.
_PADDING_GROWTH = 3
#: Arrays that NumPy makes on several threads leave about as much again with the allocator.
_ALLOCATOR_GROWTH = 2


class Resources(NamedTuple):
    """What the user has allowed. None leaves it to the loader."""

    threads: int | None = None
    memory: int | None = None
    io: str = "auto"
    processes: int = 0

    def thread_count(self, world_size: int) -> int:
        cores = usable_cores() // min(world_size, _MOST_RANKS_ON_A_MACHINE)
        return self.threads or min(MOST_THREADS, max(_FEWEST_THREADS, cores))

    def collating_threads(self, world_size: int) -> int:
        """With processes, threads only wait for them. Two for each keep it from ever being idle."""
        return 2 * self.processes or self.thread_count(world_size)


class Supply:
    def __init__(
        self, split: SplitView, spec: BatchSpec, resources: Resources, batch_size: int, world_size: int, shuffled: bool
    ) -> None:
        """``shuffled`` is whether the rows of a window come in any but the store's order."""
        self._pid = os.getpid()
        self._resources = resources
        self._world_size = world_size
        self._shuffled = shuffled
        self.split = split
        self.threads = resources.thread_count(world_size)
        self.collating_threads = resources.collating_threads(world_size)
        self.columns = [column_of(split.store, field) for field in spec.fields]
        for column in self.columns:
            if isinstance(column, SparseColumn) and spec.conversion_of(column.field.name).columns:
                column.expect_a_choice()
        self.numeric = [column for column in self.columns if isinstance(column, Column)]
        self.texts = [column for column in self.columns if isinstance(column, TextColumn)]
        self.row_bytes = sum(column.row_bytes for column in self.columns) + budget.NUMBER_BYTES * spec.return_rows

        # Windows were sized for the fields and rows that the store had at first.
        added = [column for column in self.columns if column.field.name in split.store.catalogue.added]
        first_row_bytes = self.row_bytes - sum(column.row_bytes for column in added)
        first_row_bytes -= sum(each.row_bytes - each.first_row_bytes for each in self.numeric if each not in added)
        #: Whether a window may be far larger than the order was made for.
        self.may_outgrow_windows = bool(added) or any(column.is_uneven for column in self.numeric)
        window_rows = self._window_rows() if shuffled else 0
        rows_in_sample = self._rows_in_sample(spec)
        window_bytes = window_rows * rows_in_sample * min(self.row_bytes, first_row_bytes)
        memory = resources.memory or budget.default_memory(window_bytes)
        # Sequences share their rows only within a whole window, so that is copied even from rows that are kept.
        whole_windows = spec.sequence is not None
        read_rows = rows_read(split).count if whole_windows else split.rows
        keeps_split = budget.keeps_split(memory, read_rows, self.row_bytes)
        if whole_windows:
            keeps_split &= budget.window_fits_beside(memory, read_rows, self.row_bytes, window_rows, window_bytes)
        if keeps_split:
            kept_columns = self.columns
            kept_bytes = read_rows * (self.row_bytes + budget.NUMBER_BYTES)
        else:
            kept_columns = self._small_fields(memory)
            kept_bytes = split.store.rows * sum(column.row_bytes for column in kept_columns)
        if whole_windows:
            kept_bytes += window_rows * budget.SEQUENCE_BYTES
        self.kept = self._keep(kept_columns, keeps_split)

        demand = budget.Demand(
            batch_size=_usual_batch_size(spec, batch_size),
            row_bytes=self.row_bytes * rows_in_sample,
            first_row_bytes=first_row_bytes * rows_in_sample,
            expanded_bytes=expanded_bytes(spec),
            split_rows=split.rows,
            window_rows=0 if self._rows_stand_alone(kept_columns) and not whole_windows else window_rows,
            batches_apart=spec.is_transformed or spec.decodes,
            threads=self.collating_threads,
        )
        self.budget = budget.plan_budget(memory, demand, keeps_split and not whole_windows, kept_bytes)
        self.direct = self._reads_directly()
        self.direct_was_asked_for = resources.io == "direct"

    @property
    def inherited(self) -> bool:
        """Through a fork, so that a thread which this process lacks may hold a lock."""
        return self._pid != os.getpid()

    def _rows_in_sample(self, spec: BatchSpec) -> float:
        """That a load holds for each, on average. Ranks that share a block each need most of its rows."""
        if spec.sequence is None:
            return 1
        split, order = self.split, self.split.order
        has_own_blocks = split.blocks > order.window_blocks and order.lanes % self._world_size == 0
        sharing = 1 if (has_own_blocks if self._shuffled else split.slices_store_order) else self._world_size
        return min(
            spec.sequence,
            sharing
            * (rows_read(split).count / split.rows + spec.sequence * lineup_of(split).spacing / order.block_rows),
        )

    def _window_rows(self) -> int:
        """This rank's, on average."""
        windows = max(1, math.ceil(self.split.blocks / self.split.order.window_blocks))
        return math.ceil(self.split.rows / windows / self._world_size)

    def _small_fields(self, memory: int) -> list[AnyColumn]:
        """Those that are better read once and whole than with each window."""
        candidates = [column for column in self.columns if isinstance(column, DenseColumn | TextColumn)]
        paying = [column for column in candidates if self._keeping_pays(column.field)]
        paying.sort(key=lambda column: column.row_bytes)
        sizes = [column.row_bytes * self.split.store.rows for column in paying]
        return list(paying[: budget.fitting_fields(memory, sizes)])

    def _keeping_pays(self, field: Field) -> bool:
        store = self.split.store
        (spec,) = store.specs(field)
        if spec.chunk_rows > store.catalogue.chunk_rows:
            return True  # each block would decode a chunk that is mostly other blocks' rows
        # Otherwise it saves a request for each block, which is worth something only if the field is small.
        largest = max(store.fields.values(), key=store.row_bytes)
        small = store.row_bytes(field) * _SMALL_RATIO <= store.row_bytes(largest)
        reread_bytes = (self._world_size - 1) * spec.stored_bytes
        return store.storage.remote and small and reread_bytes <= _REREAD_SHARE * store.stored_bytes(largest)

    def _keep(self, columns: Sequence[AnyColumn], only_the_split: bool) -> Kept:
        numeric = [column for column in columns if isinstance(column, Column)]
        split = self.split
        kept: Kept
        if only_the_split:
            kept = KeptSplit(numeric, rows_read(split), split.order.block_rows)
        else:
            kept = KeptFields(numeric, split.store.rows)
        for column in columns:
            if isinstance(column, TextColumn):
                column.keep(kept.rows if isinstance(kept, KeptSplit) else None)
        return kept

    def _rows_stand_alone(self, kept_columns: Sequence[AnyColumn]) -> bool:
        """Whether rows are so large that each can be read by itself, straight into its batch."""
        if self.split.store.storage.remote and self.split.order.block_rows > 1:
            return False  # a block is one request
        read_along = 0
        for column in self.columns:
            if column not in kept_columns:
                read_along += sum(reader.spec.chunk_bytes - reader.spec.row_bytes for reader in _readers(column))
        return read_along * _SMALL_RATIO <= self.row_bytes

    def _reads_directly(self) -> bool:
        store = self.split.store
        if self._resources.io != "auto" or store.storage.remote:
            return self._resources.io == "direct"
        share_of_store = min(1.0, self.split.blocks * self.split.order.block_rows / max(1, store.rows))
        touched_bytes = share_of_store * sum(store.stored_bytes(column.field) for column in self.columns)
        return kernel.COMPILED and touched_bytes > _CACHEABLE_SHARE * (free_memory() - self.budget.memory)

    def largest_chunk_bytes(self) -> int:
        return max((reader.spec.chunk_bytes for column in self.columns for reader in _readers(column)), default=1)

    def notices(self) -> list[str]:
        said = []
        asked = self._resources.memory
        if asked is not None and self.budget.memory > asked:
            remedy = "a smaller batch_size"
            if self._shuffled:
                remedy = f"`zarrloader split REPO --window SIZE`, or {remedy}"
            said.append(
                f"memory is raised from {format_size(asked)} to {format_size(self.budget.memory)}, which this order "
                f"needs for {self.split.name!r}. It would need less with {remedy}."
            )
        if not kernel.COMPILED and self.split.rows * self.row_bytes > budget.DEFAULT_MEMORY:
            said.append(kernel.MISSING)
        return said


def expanded_bytes(spec: BatchSpec) -> int:
    """The new memory that a sample takes in its batch, on average."""
    forms = {form.name: form for form in spec.forms}
    total = 0.0
    for field in spec.fields:
        given = spec.as_given(field)
        is_converted = spec.converts(field.name)
        if form := forms.get(field.name):
            value_bytes = 4 if form.content == "audio" else given.dtype.itemsize
            is_padded = spec.shaping.ragged == "pad" and None in form.shape and not spec.shaping.max_tokens
            if is_converted or not is_cut_flat(form, spec.shaping):
                total += form.mean_values * value_bytes * (_PADDING_GROWTH if is_padded else 1)
        elif given.layout == "sparse":
            total += 0 if spec.sparse else sample_bytes(given.shape, given.dtype)
        elif is_converted or spec.sequence:
            total += _ALLOCATOR_GROWTH * sample_bytes(given.shape, given.dtype)
    return int(total)


def _usual_batch_size(spec: BatchSpec, most: int) -> int:
    if spec.shaping.max_tokens is None:
        return most
    measured = [form for form in spec.forms if form.name in spec.shaping.measured]
    length = max((form.mean_values / math.prod(filter(None, form.shape)) for form in measured), default=1)
    return max(1, min(most, int(spec.shaping.max_tokens / max(1, min(length, spec.shaping.max_length or length)))))


def _readers(column: AnyColumn) -> list[ArrayReader]:
    return [column.reader] if isinstance(column, TextColumn) else [array.reader for array in column.arrays]
