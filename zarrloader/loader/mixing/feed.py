"""One source's rows for one rank of a mix, read ahead as its own loader would read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.budget import Budget
from zarrloader.loader.cutting import LoadRows, growing
from zarrloader.loader.gathering import Part
from zarrloader.loader.loads import LoadPlanner
from zarrloader.loader.mixing.traversal import Cursor, MixTraversal, own_turns
from zarrloader.loader.prefetch import Prefetcher
from zarrloader.loader.stream import Pass
from zarrloader.loader.supply import Supply
from zarrloader.timings import Timings

#: A light source's window lasts for very many stretches. It is read in parts, rather than planning them all.
_MOST_STRETCHES = 128


class Feed:
    def __init__(
        self, mix: MixTraversal, number: int, wanted: Pass, spec: BatchSpec, supply: Supply, timings: Timings
    ) -> None:
        rows = _load_rows(mix, number, wanted, supply.budget)
        self.prefetcher = Prefetcher(LoadPlanner(supply, spec, rows, timings), timings)
        self._rest: Part = ({}, 0, 0)

    def take(self, count: int) -> list[Part]:
        """The next rows. It waits until they are read."""
        parts = []
        while count:
            if self._rest[1] == self._rest[2]:
                self._rest = ({}, 0, 0)  # its memory may be needed for the next
                (self._rest,) = self.prefetcher.take_group().parts
            content, start, stop = self._rest
            edge = min(stop, start + count)
            parts.append((content, start, edge))
            self._rest = content, edge, stop
            count -= edge - start
        return parts


def _load_rows(mix: MixTraversal, number: int, first: Pass, budget: Budget) -> Iterator[LoadRows]:
    interleaving, cursor = mix.interleaving, mix.cursor(number)
    sizes = None if budget.load_rows is None else growing(budget.piece_rows, budget.load_rows)

    def passes(this: Pass) -> Iterator[LoadRows]:
        while True:
            for rows, ends_pass in _cut(cursor, own_turns(interleaving, number, this.epoch, this.steps), sizes):
                yield LoadRows(rows, 0, ends_pass, this.epoch, this.steps)
            this = this.successor()

    return passes(first)


def _cut(cursor: Cursor, stretches: Iterable[Array], sizes: Iterator[int] | None) -> Iterator[tuple[Array, bool]]:
    """A pass's loads, and whether each is its last: one for each window, or else of the given sizes."""
    waiting = [np.zeros(0, np.int64)]
    count = stretches_waiting = 0
    size = next(sizes) if sizes else 0

    def taken(most: int) -> tuple[Array, bool]:
        nonlocal waiting, count, stretches_waiting
        rows = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
        waiting, count, stretches_waiting = [rows[most:]], count - most, 0
        return rows[:most], False

    for turns in stretches:
        for rows, begins_window in cursor.rows(turns):
            if count and begins_window and not sizes:
                yield taken(count)
            waiting.append(rows)
            count += len(rows)
            while sizes and count > size:
                yield taken(size)
                size = next(sizes)
        stretches_waiting += 1
        if stretches_waiting == _MOST_STRETCHES:
            yield taken(count)
    yield np.concatenate(waiting), True
