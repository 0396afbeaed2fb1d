"""The interface of the reading stage, ``SampleReader``, and its implementation for one store."""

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
    """One rank's passes: the first, which may begin inside an epoch, and then every later epoch without end."""

    first: Steps
    #: Given an epoch's number, these return its steps and its order.
    steps_of: Callable[[int], Steps]
    order_of: Callable[[int], Epoch]

    def steps(self) -> Iterator[Steps]:
        steps = self.first
        while True:
            yield steps
            steps = self.steps_of(steps.epoch + 1)


class SampleReader(Protocol):
    """Turns sample ids into rows. ``StoreReader`` does so for one store, and ``MixReader`` for several."""

    def loads(self, spec: BatchSpec, passes: RankPasses, timings: Timings) -> LoadSource:
        """The source of the loads that read these passes."""

    def gatherer(self, spec: BatchSpec) -> SampleGatherer | None:
        """The object that makes samples of the rows that were read, or None if the loads hold samples already."""

    def example(self, spec: BatchSpec, ids: Array) -> SampleRange:
        """Read some samples of the first store at once, outside any pass."""

    def close(self) -> None:
        """Forget the cached rows."""


class StoreReader:
    """The ``SampleReader`` of one store. It keeps its ``ReadSetup``, and with it the cached rows, from pass to pass."""

    def __init__(self, source: StoreSource, resources: ResourceOptions, is_reordered: bool) -> None:
        self.source, self.resources, self._is_reordered = source, resources, is_reordered
        #: The cache key of the latest setup, and that setup.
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
    """Yield the requests for a rank's loads, pass after pass: one for each window, unless the budget sets a size."""
    sizes = budget.load_sizes()
    for steps in passes.steps():
        before, total = 0, steps.own_before(steps.total)
        if total == 0:  # a rank may have no row at all
            yield LoadRequest(np.zeros(0, np.int64), steps, 0, True)
            continue
        windows = steps.own_rows_by_window(passes.order_of(steps.epoch))
        for ids in windows if sizes is None else recut(windows, sizes):
            yield LoadRequest(ids, steps, before, before + len(ids) == total)
            before += len(ids)


def recut(parts: Iterable[Array], sizes: Iterator[int]) -> Iterator[Array]:
    """Yield the entries of ``parts`` again, in arrays of the given sizes. The last array may be short."""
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
