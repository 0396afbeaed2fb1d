"""Samples that are several consecutive rows. Each is known by its first row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.kernel import sort_with_places
from zarrloader.order.rowset import RowSet

# The numbers below decide the order, so they never change.
#: A block's last samples reach into the next. It is so many times as long as that reach, if enough then fit a window.
_BLOCK_FOR_REACH = 4
_FEWEST_BLOCKS = 32


class Runs(NamedTuple):
    """Stretches of consecutive rows that belong together."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, allowed: Array, goes_on: Array) -> Runs:
        """``goes_on`` says of each row whether it may follow the one before. Both are masks over the rows."""
        follows = np.zeros(len(allowed) + 1, bool)
        follows[1:-1] = allowed[1:] & allowed[:-1] & goes_on[1:]
        return cls(np.flatnonzero(allowed & ~follows[:-1]), np.flatnonzero(allowed & ~follows[1:]) + 1)

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    def first_rows(self, length: int, stride: int) -> RowSet:
        long_enough = self.lengths >= length
        mask = np.zeros(self.stops.max(initial=0), bool)
        for start, stop in zip(self.starts[long_enough].tolist(), self.stops[long_enough].tolist()):
            mask[start : stop - length + 1 : stride] = True
        return RowSet.from_mask(mask)


class SeriesOrder:
    """The rows in the order in which sequences run through them. This one is the store's own."""

    #: How many rows of the store lie between a row and the next of its sequence, about.
    spacing = 1

    def arranged(self, by_row: Array) -> Array:
        """One value for each row, in this order."""
        return by_row

    def in_store_order(self, arranged: RowSet) -> RowSet:
        return arranged

    def places_of(self, rows: Array) -> Array:
        return rows

    def rows_at(self, places: Array) -> Array:
        return places

    def rows_from(self, first_rows: Array, length: int) -> Array:
        """A line for each sample."""
        return self.rows_at(self.places_of(first_rows)[:, None] + np.arange(length))

    def rows_covered(self, first_rows: RowSet, length: int, rows: int) -> RowSet:
        """All that the samples have, of the so many that are lined up."""
        mask = self.arranged(first_rows.mask(0, rows))
        covered = 1
        while covered < length:
            step = min(covered, length - covered)
            mask[step:] |= mask[:-step].copy()
            covered += step
        return self.in_store_order(RowSet.from_mask(mask))

    def rows_under(self, first_rows: Array, length: int) -> tuple[Array, Array]:
        """The distinct rows of these samples, lined up, and where among them each sample begins."""
        ascending, samples = sort_with_places(self.places_of(first_rows))
        own_rows = np.minimum(np.diff(ascending, append=ascending[-1:] + length), length)
        starts = np.empty_like(ascending)
        starts[samples] = offsets_of(own_rows)[:-1]
        return self.rows_at(expand_ranges(ascending, own_rows)), starts


class InterleavedSeriesOrder(SeriesOrder):
    """For series whose rows alternate, as in a table that is sorted by time: one series after the other."""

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
    """The rows of a block and the blocks of a window, such that few rows are read twice and a window is no larger.

    ``reach_rows`` is how far a sample's last row lies from its first.
    """
    reach = -(-reach_rows // block_rows)
    joined = max(1, min(_BLOCK_FOR_REACH * reach, window_blocks // _FEWEST_BLOCKS))
    return joined * block_rows, max(1, window_blocks * block_rows // (joined * block_rows + reach_rows))
