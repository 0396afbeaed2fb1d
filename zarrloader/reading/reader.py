"""The stage that reads: what it is asked for, and the reader of one store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from zarrloader.arrays import Array
from zarrloader.batches.source import SampleGatherer, SampleRange, StoreSource
from zarrloader.batches.spec import BatchSpec
from zarrloader.order.epochs import Epoch
from zarrloader.order.steps import Steps
from zarrloader.reading.budget import ReadBudget
from zarrloader.reading.loads import LoadPlanner, LoadRequest
from zarrloader.reading.prefetch import LoadSource
from zarrloader.reading.setup import ReadSetup, ResourceOptions
from zarrloader.timings import Timings


class RankPasses(NamedTuple):
    """One rank's passes from some place on, without end."""

    first: Steps
    #: These give the steps of a whole epoch and its order, by its number.
    steps_of: Callable[[int], Steps]
    order_of: Callable[[int], Epoch]

    def steps(self) -> Iterator[Steps]:
        steps = self.first
        while True:
            yield steps
            steps = self.steps_of(steps.epoch + 1)


class SampleReader(Protocol):
    def loads(self, spec: BatchSpec, passes: RankPasses, timings: Timings) -> LoadSource:
        """The rows of these passes, load by load."""

    def gatherer(self, spec: BatchSpec) -> SampleGatherer | None:
        """What makes samples of those rows. It is None if the loads have samples already."""

    def example(self, spec: BatchSpec, ids: Array) -> SampleRange:
        """Some samples of the first store, read apart from any pass."""

    def close(self) -> None:
        """Forget the cached rows."""


class StoreReader:
    def __init__(self, source: StoreSource, resources: ResourceOptions, is_reordered: bool) -> None:
        self.source, self.resources, self._is_reordered = source, resources, is_reordered
        #: The latest setup, and its cache key.
        self._setup: tuple[object, ReadSetup] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return StoreReader, (self.source, self.resources, self._is_reordered)

    def setup(self, spec: BatchSpec, steps: Steps) -> ReadSetup:
        key = (spec.fields, spec.keys, spec.sparse, spec.is_transformed, steps.world_size)
        if self._setup is None or self._setup[0] != key or self._setup[1].inherited:
            self._setup = None  # its memory is freed before more is taken
            self._setup = key, ReadSetup(self.source, spec, self.resources, steps, self._is_reordered)
        return self._setup[1]

    def loads(self, spec: BatchSpec, passes: RankPasses, timings: Timings) -> LoadSource:
        setup = self.setup(spec, passes.first)
        return LoadPlanner(setup, spec, in_loads(passes, setup.budget), timings)

    def gatherer(self, spec: BatchSpec) -> SampleGatherer:
        return SampleGatherer(self.source, [field.name for field in spec.fields], spec.sparse)

    def example(self, spec: BatchSpec, ids: Array) -> SampleRange:
        return self.source.read(ids, [field.name for field in spec.fields])

    def close(self) -> None:
        self._setup = None


def in_loads(passes: RankPasses, budget: ReadBudget) -> Iterator[LoadRequest]:
    """Pass after pass: a load for each window, unless the budget names a size."""
    sizes = budget.load_sizes()
    for steps in passes.steps():
        before, total = 0, steps.own_before(steps.total)
        if total == 0:  # a rank may have no row at all
            yield LoadRequest(np.zeros(0, np.int64), steps, 0, True)
            continue
        windows = steps.shares(passes.order_of(steps.epoch))
        for ids in windows if sizes is None else recut(windows, sizes):
            yield LoadRequest(ids, steps, before, before + len(ids) == total)
            before += len(ids)


def recut(parts: Iterable[Array], sizes: Iterator[int]) -> Iterator[Array]:
    """The same entries, cut to other sizes. The last may be short."""
    waiting, count, size = [], 0, 0
    for part in parts:
        waiting.append(part)
        count += len(part)
        while count and count >= (size := size or next(sizes)):
            joined = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            yield joined[:size]
            waiting, count, size = [joined[size:]], count - size, 0
    if count:
        yield np.concatenate(waiting)
