"""The arithmetic of the option ``sequence``, for ``samples/sequences.py``.

A sequence is several consecutive rows of one series, and its id is its first row. A place is an index in the
``SeriesOrder``, in which the rows of each series are neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.kernel import sort_with_places
from zarrloader.order.rowset import RowSet

# The numbers below decide the order, so they never change.
#: The last sequences of a block reach into the next block, whose rows are then read twice. To keep that share small, a
#: block is this many times as long as the reach, as long as `_FEWEST_BLOCKS` still fit a window.
_BLOCK_FOR_REACH = 4
_FEWEST_BLOCKS = 32


class Runs(NamedTuple):
    """Ranges of consecutive places that a sequence may run through."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, allowed: Array, goes_on: Array) -> Runs:
        """Find the runs from two masks: which places are allowed, and which continue the series of the place before."""
        follows = np.zeros(len(allowed) + 1, bool)
        follows[1:-1] = allowed[1:] & allowed[:-1] & goes_on[1:]
        return cls(np.flatnonzero(allowed & ~follows[:-1]), np.flatnonzero(allowed & ~follows[1:]) + 1)

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    def first_rows(self, length: int, stride: int) -> RowSet:
        """The places at which a sequence begins: every ``stride``-th of a run, as long as ``length`` rows still fit."""
        long_enough = self.lengths >= length
        mask = np.zeros(self.stops.max(initial=0), bool)
        for start, stop in zip(self.starts[long_enough].tolist(), self.stops[long_enough].tolist()):
            mask[start : stop - length + 1 : stride] = True
        return RowSet.from_mask(mask)


class SeriesOrder:
    """An order of the rows in which each series lies in one piece. This base class is simply the store's order."""

    #: The usual distance in the store between a row and the next row of its series.
    spacing = 1

    def arranged(self, by_row: Array) -> Array:
        """Rearrange an array with a value for each row into this order."""
        return by_row

    def in_store_order(self, arranged: RowSet) -> RowSet:
        """Turn a set of places into the set of their rows."""
        return arranged

    def places_of(self, rows: Array) -> Array:
        return rows

    def rows_at(self, places: Array) -> Array:
        return places

    def rows_from(self, first_rows: Array, length: int) -> Array:
        """The rows of the sequences that begin with ``first_rows``, as a table with a line for each sequence."""
        return self.rows_at(self.places_of(first_rows)[:, None] + np.arange(length))

    def rows_covered(self, first_rows: RowSet, length: int, rows: int) -> RowSet:
        """Every row that is part of one of these sequences. ``rows`` is the number of rows in this order."""
        mask = self.arranged(first_rows.mask(0, rows))
        covered = 1
        while covered < length:
            step = min(covered, length - covered)
            mask[step:] |= mask[:-step].copy()
            covered += step
        return self.in_store_order(RowSet.from_mask(mask))

    def distinct_rows(self, first_rows: Array, length: int) -> tuple[Array, Array]:
        """The distinct rows of these sequences, in this order, and the index at which each sequence begins."""
        ascending, samples = sort_with_places(self.places_of(first_rows))
        own_rows = np.minimum(np.diff(ascending, append=ascending[-1:] + length), length)
        starts = np.empty_like(ascending)
        starts[samples] = offsets_of(own_rows)[:-1]
        return self.rows_at(expand_ranges(ascending, own_rows)), starts


class InterleavedSeriesOrder(SeriesOrder):
    """One series after the other, for a store in which the series alternate, such as a table that is sorted by time."""

    def __init__(self, series: Array) -> None:
        """``series`` has a code for each row."""
        self._rows = np.argsort(series, kind="stable")
        self._places = np.empty_like(self._rows)
        self._places[self._rows] = np.arange(len(series))
        self.spacing = -(-len(series) // int(np.bincount(series).max()))

    def arranged(self, by_row: Array) -> Array:
        return by_row[self._rows]

    def in_store_order(self, arranged: RowSet) -> RowSet:
        return RowSet.from_mask(arranged.mask(0, len(self._places))[self._places])

    def places_of(self, rows: Array) -> Array:
        return self._places[rows]

    def rows_at(self, places: Array) -> Array:
        return self._rows[places]


def blocks_for_sequences(block_rows: int, window_blocks: int, reach_rows: int) -> tuple[int, int]:
    """Choose the rows of a block and the blocks of a window, so that few rows are read twice and windows do not grow.

    ``reach_rows`` is the distance in the store from a sequence's first row to its last.
    """
    reach = -(-reach_rows // block_rows)
    joined = max(1, min(_BLOCK_FOR_REACH * reach, window_blocks // _FEWEST_BLOCKS))
    return joined * block_rows, max(1, window_blocks * block_rows // (joined * block_rows + reach_rows))
