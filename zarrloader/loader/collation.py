"""Rows that have been read, to the batches that the caller sees."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

from zarrloader.loader.batch_maker import BatchMaker
from zarrloader.loader.batch_spec import Gathered
from zarrloader.loader.gathering import Gatherer, Part
from zarrloader.loader.memory import Recycler
from zarrloader.loader.processes import Processes
from zarrloader.rows import Dense
from zarrloader.store.schema import sample_bytes
from zarrloader.timings import Timings


class Collator:
    """Cuts the rows of a group, which is some consecutive batches, into those batches."""

    def __init__(
        self,
        maker: BatchMaker,
        timings: Timings,
        group_rows: int,
        groups_ahead: int,
        processes: Processes | None = None,
    ) -> None:
        self._spec = spec = maker.spec
        self._make = maker if processes is None else partial(processes.make, maker)
        self._timings = timings
        self._gatherer = Gatherer(spec)
        sparse = [field for field in map(spec.as_given, spec.fields) if field.layout == "sparse"]
        self._expanded = {}
        for field in [] if spec.sparse else sparse:
            group_bytes = group_rows * sample_bytes(field.shape, field.dtype)
            self._expanded[field.name] = Recycler(group_bytes, groups_ahead * group_bytes, spec.allocate)
        #: Whether batches are mere views, which are quicker to make than to hand over from another thread.
        self.only_cuts = (
            maker.only_cuts
            and self._gatherer.only_cuts
            and (spec.finish is None or spec.finish_is_quick)
            and not sparse
        )

    def collate(self, parts: list[Part], sizes: list[int]) -> list[Any]:
        """``parts`` has the group's rows in each piece that it touches, and ``sizes`` each batch's count."""
        if len(parts) <= 1 or len(sizes) == 1:
            return self._batches(self._samples(parts), sizes)
        # Joining copies, so it is left to the one batch that lies across an edge.
        _, start, stop = parts[0]
        whole = min(bisect_right(list(accumulate(sizes)), stop - start), len(sizes) - 1)
        count = max(1, whole)
        first, rest = _divided(parts, sum(sizes[:count]))
        return self.collate(first, sizes[:count]) + self.collate(rest, sizes[count:])

    def _samples(self, parts: list[Part]) -> Gathered:
        began = perf_counter()
        group = self._gatherer.join(parts)
        for name, memory in self._expanded.items():
            group[name] = Dense(group[name].to_dense(memory.empty))
        if self._expanded or not self._gatherer.only_cuts:
            self._timings.add("decoding", perf_counter() - began)
        return group

    def _batches(self, group: Gathered, sizes: list[int]) -> list[Any]:
        batches, decoding, transforming = self._make(group, sizes)
        if finish := self._spec.finish:
            began = perf_counter()
            batches = [finish(batch) for batch in batches]
            transforming += perf_counter() - began
        if self._spec.forms:
            self._timings.add("decoding", decoding)
        if self._spec.is_transformed or finish:
            self._timings.add("transforming", transforming)
        return batches


def _divided(parts: list[Part], rows: int) -> tuple[list[Part], list[Part]]:
    """The parts of the first ``rows`` rows, and those of the rest."""
    first, rest = [], []
    for content, start, stop in parts:
        edge = min(stop, start + rows)
        rows -= edge - start
        if start < edge:
            first.append((content, start, edge))
        if edge < stop:
            rest.append((content, edge, stop))
    return first, rest
