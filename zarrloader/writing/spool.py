"""Rows that come once and in any order, kept in a temporary file until they can be read in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np

from zarrloader.arrays import Array, power_of_two, spans
from zarrloader.writing.slab_file import Record, SlabFile
from zarrloader.writing.stream import Slab, is_streamed, join_slabs

#: What waits in memory, and what is read back at once, as shares of the memory. Each is copied several times over.
_WAITING_SHARE, _PILE_SHARE = 1 / 8, 1 / 16
#: What holds a slab, which outweighs its rows where batches are tiny.
_CONTAINER_BYTES = 500


class NumberedRows(NamedTuple):
    """Rows with their numbers."""

    numbers: Array
    slab: Slab

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + sum(_CONTAINER_BYTES + rows.nbytes for rows in self.slab.values())

    def picked(self, which: slice | Array) -> NumberedRows:
        return NumberedRows(self.numbers[which], {name: rows[which] for name, rows in self.slab.items()})


class InRowOrder(Protocol):
    """Rows that can be read in order, any number of times."""

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, NumberedRows | None]]:
        """Consecutive stretches of a range, each with the rows that there are for it, in order."""


def _in_order(parts: list[NumberedRows]) -> NumberedRows:
    whole = NumberedRows(
        np.concatenate([part.numbers for part in parts]), join_slabs([dict(part.slab) for part in parts])
    )
    parts.clear()
    is_sorted = (whole.numbers[1:] > whole.numbers[:-1]).all()
    return whole if is_sorted else whole.picked(np.argsort(whole.numbers))


class Spool:
    """Is filled by one thread, and then read by any number. Few rows never leave memory."""

    def __init__(self, memory: int, scratch: str | None) -> None:
        self._memory, self._file = memory, SlabFile(scratch)
        self._waiting: list[NumberedRows] = []
        self._waiting_bytes = 0
        #: A pile is so many consecutive rows. It is set when rows first go to the file.
        self._pile_rows = 0
        #: The records of each pile, and by its number the record of each streamed row, which is in no pile.
        self._records: dict[int, list[Record]] = defaultdict(list)
        self._streamed: dict[int, Record] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self._file.close()

    def add(self, numbers: Array, slab: Slab) -> None:
        """The caller may reuse its arrays."""
        if is_streamed(slab):
            self._streamed[int(numbers[0])] = self._file.put(numbers, slab)
            return
        self._waiting.append(NumberedRows(numbers.copy(), {name: rows.copy() for name, rows in slab.items()}))
        self._waiting_bytes += self._waiting[-1].nbytes
        if self._waiting_bytes > self._memory * _WAITING_SHARE:
            self._write_waiting()

    def finish(self) -> None:
        if self._waiting and self._pile_rows:
            self._write_waiting()
        elif self._waiting:
            self._waiting = [_in_order(self._waiting)]

    def _write_waiting(self) -> None:
        whole = _in_order(self._waiting)
        row_bytes = self._waiting_bytes / len(whole.numbers)
        self._waiting_bytes = 0
        self._pile_rows = self._pile_rows or power_of_two(self._memory * _PILE_SHARE / row_bytes)
        piles = whole.numbers // self._pile_rows
        for low, high in pairwise([0, *(np.flatnonzero(np.diff(piles)) + 1).tolist(), len(piles)]):
            self._records[int(piles[low])].append(self._file.put(*whole.picked(slice(low, high))))

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, NumberedRows | None]]:
        for row in sorted(row for row in self._streamed if start <= row < stop):
            yield from self._piles_between(start, row)
            yield row, row + 1, NumberedRows(*self._file.get(self._streamed[row]))
            start = row + 1
        yield from self._piles_between(start, stop)

    def _piles_between(self, start: int, stop: int) -> Iterator[tuple[int, int, NumberedRows | None]]:
        for low, high in spans(start, stop, self._pile_rows or stop):
            pile = self._pile(low // self._pile_rows) if self._pile_rows else next(iter(self._waiting), None)
            yield low, high, pile and within(pile, low, high)

    def _pile(self, number: int) -> NumberedRows | None:
        parts = [NumberedRows(*self._file.get(record)) for record in self._records.get(number, ())]
        return _in_order(parts) if parts else None


def within(rows: NumberedRows, start: int, stop: int) -> NumberedRows:
    """Of rows that are in order."""
    return rows.picked(slice(*np.searchsorted(rows.numbers, [start, stop])))
