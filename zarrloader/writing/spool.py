"""``Spool``, which takes numbered rows in any order and gives them back in order, in bounded memory.

``add_fields`` puts its values in row order with it, and ``zl.write`` keeps a generator's rows in it until they can be
shuffled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np

from zarrloader.arrays import Array, power_of_two, spans
from zarrloader.writing.slab_file import Record, SlabFile
from zarrloader.writing.stream import Slab, is_streamed, join_slabs

#: The shares of the memory for rows that are not in the file yet, and for a pile that is read back. They are small
#: because both are copied several times.
_WAITING_SHARE, _PILE_SHARE = 1 / 8, 1 / 16
#: The memory of the Python objects around one field's rows. It exceeds that of the values if batches are tiny.
_CONTAINER_BYTES = 500


class NumberedRows(NamedTuple):
    """A slab, and the number that each of its rows has in the store."""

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
        """Divide the rows from ``start`` to ``stop`` into consecutive ranges.

        Each range comes as its start, its stop, and the rows that exist for it, in order.
        """


def _in_order(parts: list[NumberedRows]) -> NumberedRows:
    whole = NumberedRows(
        np.concatenate([part.numbers for part in parts]), join_slabs([dict(part.slab) for part in parts])
    )
    parts.clear()
    is_sorted = (whole.numbers[1:] > whole.numbers[:-1]).all()
    return whole if is_sorted else whole.picked(np.argsort(whole.numbers))


class Spool:
    """One thread adds rows and calls ``finish``, and then any threads may read.

    Few rows stay in memory, and more go to a temporary file.
    """

    def __init__(self, memory: int, scratch: str | None) -> None:
        self._memory, self._file = memory, SlabFile(scratch)
        self._waiting: list[NumberedRows] = []
        self._waiting_bytes = 0
        #: The file is organised in piles of this many consecutive row numbers. It is set when rows first go to the
        #: file.
        self._pile_rows = 0
        #: Where in the file each pile's rows are. A streamed row is in no pile, and is listed by its own number.
        self._records: dict[int, list[Record]] = defaultdict(list)
        self._streamed: dict[int, Record] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self._file.close()

    def add(self, numbers: Array, slab: Slab) -> None:
        """Take some rows. They are copied, so the caller may reuse its arrays."""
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
    """The rows whose numbers are from ``start`` up to ``stop``. ``rows`` must be in order."""
    return rows.picked(slice(*np.searchsorted(rows.numbers, [start, stop])))
