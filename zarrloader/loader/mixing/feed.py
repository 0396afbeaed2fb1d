"""One source's rows for one rank of a mix, read ahead as its own loader would read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.budget import Budget
from zarrloader.loader.cutting import LoadRows, growing
from zarrloader.loader.gathering import Part
from zarrloader.loader.loads import LoadPlanner
from zarrloader.loader.mixing.traversal import Cursor, MixTraversal, own_turns
from zarrloader.loader.prefetch import Prefetcher
from zarrloader.loader.stream import Pass
from zarrloader.timings import Timings

#: A light source's window lasts for very many stretches. It is read in parts, rather than planning them all.
_MOST_STRETCHES = 128


class Feed:
    def __init__(self, planner: LoadPlanner, timings: Timings) -> None:
        self.prefetcher = Prefetcher(planner, timings)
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


def source_rows(mix: MixTraversal, number: int, first: Pass, budget: Budget) -> Iterator[LoadRows]:
    """The loads of one source, pass after pass. Its standing is taken now, since a loaded state would change it."""
    interleaving, cursor = mix.interleaving, mix.cursor(number)
    sizes = None if budget.load_rows is None else growing(budget.piece_rows, budget.load_rows)

    def passes(this: Pass) -> Iterator[LoadRows]:
        while True:
            waiting = _Waiting()
            for rows, slots in _cut(waiting, cursor, own_turns(interleaving, number, this.epoch, this.steps), sizes):
                yield LoadRows(rows, 0, False, this.epoch, this.steps, slots)
            rows, slots = waiting.take(waiting.count)
            yield LoadRows(rows, 0, True, this.epoch, this.steps, slots)
            this = this.successor()

    return passes(first)


class _Waiting:
    """Rows for the next load, with their slots."""

    def __init__(self) -> None:
        self._rows = [np.zeros(0, np.int64)]
        self._slots = [np.zeros(0, np.int64)]
        self.count = 0
        #: How many stretches have been looked through since the last load.
        self.stretches = 0

    def add(self, rows: Array, slots: Array) -> None:
        self._rows.append(rows)
        self._slots.append(slots)
        self.count += len(rows)

    def take(self, count: int) -> tuple[Array, Array]:
        rows, slots = (np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in (self._rows, self._slots))
        self._rows, self._slots = [rows[count:]], [slots[count:]]
        self.count -= count
        self.stretches = 0
        return rows[:count], slots[:count]


def _cut(
    waiting: _Waiting, cursor: Cursor, stretches: Iterable[tuple[Array, Array]], sizes: Iterator[int] | None
) -> Iterator[tuple[Array, Array]]:
    """All but the last of a pass's loads: one for each window, or else of the given sizes."""
    size = next(sizes) if sizes else 0
    for turns, slots in stretches:
        for rows, begins_window in cursor.rows(turns):
            if waiting.count and begins_window and not sizes:
                yield waiting.take(waiting.count)
            waiting.add(rows, slots[: len(rows)])
            slots = slots[len(rows) :]
            while sizes and waiting.count > size:
                yield waiting.take(size)
                size = next(sizes)
        waiting.stretches += 1
        if waiting.stretches == _MOST_STRETCHES:
            yield waiting.take(waiting.count)
