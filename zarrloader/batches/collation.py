"""Cuts rows that have been read into batches, and runs all the steps that finish them. The ``Prefetcher`` calls it."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

from zarrloader.batches.key_fields import record_key_fields
from zarrloader.batches.maker import BatchMaker
from zarrloader.batches.memory import MemoryPool
from zarrloader.batches.processes import BatchProcesses
from zarrloader.batches.source import SampleGatherer, SampleRange, slice_samples
from zarrloader.batches.spec import PLACE, STORE, RowsByKey
from zarrloader.rows import Dense, Text, concatenate
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import ORIGIN, ROW, sample_bytes
from zarrloader.timings import Timings


class Collator:
    """Gathers samples, makes sparse rows dense, calls the ``BatchMaker``, and applies an adapter's conversion.

    It makes a group of consecutive batches at a time, because handing work from one thread to another costs more than
    making a small batch.
    """

    def __init__(
        self,
        maker: BatchMaker,
        gatherer: SampleGatherer | None,
        timings: Timings,
        group_rows: int,
        groups_ahead: int,
        processes: BatchProcesses | None = None,
    ) -> None:
        """``gatherer`` is None for a mix, whose reader has gathered the samples of each store already."""
        self._spec = spec = maker.spec
        self._make = maker if processes is None else partial(processes.make, maker)
        self._timings = timings
        self._gather = slice_samples if gatherer is None or gatherer.gives_views else gatherer
        sparse = [field for field in spec.fields if field.layout == "sparse"]
        #: The memory for each sparse field that is made dense.
        self._expanded = {}
        for field in [] if spec.sparse else sparse:
            group_bytes = group_rows * sample_bytes(field.shape, field.dtype)
            self._expanded[field.name] = MemoryPool(group_bytes, groups_ahead * group_bytes, spec.allocate)
        is_quick = spec.finish is None or spec.finish_is_quick
        #: Whether batches are just views of the rows. The consumer then makes them itself, which is quicker than a
        #: hand-over.
        self.gives_views = maker.gives_views and self._gather is slice_samples and is_quick and not sparse

    def collate(self, parts: list[SampleRange], sizes: list[int]) -> list[Any]:
        """Make a group's batches.

        ``parts`` has its samples, in one range for each piece, and ``sizes`` each batch's size.
        """
        if len(parts) <= 1 or len(sizes) == 1:
            return self._batches(self._samples(parts), sizes)
        # Joining pieces copies their rows, so do it only for the one batch that lies across the edge between two.
        _, start, stop = parts[0]
        whole = min(bisect_right(list(accumulate(sizes)), stop - start), len(sizes) - 1)
        count = max(1, whole)
        first, rest = _divided(parts, sum(sizes[:count]))
        return self.collate(first, sizes[:count]) + self.collate(rest, sizes[count:])

    def _samples(self, parts: list[SampleRange]) -> RowsByKey:
        began = perf_counter()
        group, *others = list(map(self._gather, parts)) or [self._no_samples()]
        if others:
            group = {name: concatenate([rows, *(other[name] for other in others)]) for name, rows in group.items()}
        for name, memory in self._expanded.items():
            group[name] = Dense(group[name].to_dense(memory.empty))
        if self._expanded or self._gather is not slice_samples:
            self._timings.add("decoding", perf_counter() - began)
        return group

    def _no_samples(self) -> RowsByKey:
        """Empty rows for every key, since a rank may have no sample left for the last step."""
        numbers = Dense(np.zeros(0, np.int64))
        nothing = {field.name: layout_of(field).empty() for field in self._spec.fields}
        nothing |= {form.name: Text(np.empty(0, object)) for form in self._spec.forms if form.rows_in_sample}
        about = {ROW: numbers, PLACE: Dense(np.zeros((0, 2), np.int64))}
        about[ORIGIN] = Dense(np.zeros((0, self._spec.origin_axes), np.int64))
        return nothing | about | ({STORE: numbers} if self._spec.loaders else {})

    def _batches(self, group: RowsByKey, sizes: list[int]) -> list[Any]:
        batches, decoding, transforming = self._make(group, sizes)
        if finish := self._spec.finish:
            began = perf_counter()
            batches = [finish(batch) for batch in batches]
            transforming += perf_counter() - began
        for batch in batches if self._spec.key_fields else ():
            record_key_fields(batch, self._spec.key_fields)
        if self._spec.forms:
            self._timings.add("decoding", decoding)
        if self._spec.is_transformed or finish:
            self._timings.add("transforming", transforming)
        return batches


def _divided(parts: list[SampleRange], rows: int) -> tuple[list[SampleRange], list[SampleRange]]:
    """Divide ranges of samples into those of the first ``rows`` samples, and those of the rest."""
    first, rest = [], []
    for content, start, stop in parts:
        edge = min(stop, start + rows)
        rows -= edge - start
        if start < edge:
            first.append((content, start, edge))
        if edge < stop:
            rest.append((content, edge, stop))
    return first, rest
