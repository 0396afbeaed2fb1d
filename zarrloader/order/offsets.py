"""The arithmetic of the option ``offsets``, for ``samples/offsets.py``.

It finds the row that lies some rows or some time away from another in the same series, and chooses the size of blocks
and windows for samples made of such rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.order.sequences import SeriesOrder

NO_ROW = -1

# The numbers below decide the order, so they never change.
#: Blocks grow until their samples need at most this many times the block's own rows, as long as `_FEWEST_BLOCKS` still
#: fit a window.
_MOST_READ = 1.3
_FEWEST_BLOCKS = 32
#: If no size achieves that, the smallest block is taken that reads within this factor of the best size.
_WORTH_GROWING = 1.1
#: Batches are copied out of a window's rows. To leave memory for them, a window has this share of its usual size.
_WINDOW_SHARE = 0.625


class RowsByCount:
    """Finds the row that lies a number of rows away in the same unbroken series."""

    def __init__(self, series_order: SeriesOrder, follows: Array) -> None:
        """``follows`` says for each place in the series order whether it continues the series of the place before."""
        self._series_order, self._stretches = series_order, np.cumsum(~follows, dtype=np.uint32)

    def rows_at(self, rows: Array, count: int) -> Array:
        """For each row, the row that is ``count`` places later, or ``NO_ROW``."""
        places = self._series_order.places_of(rows)
        others = np.clip(places + count, 0, len(self._stretches) - 1)
        is_there = (others == places + count) & (self._stretches[others] == self._stretches[places])
        return np.where(is_there, self._series_order.rows_at(others), NO_ROW)


class RowsByTime:
    """Finds the row that lies some time away in the same series. The rows may be stored in any order."""

    def __init__(self, rows: Array, series: Array, times: Array) -> None:
        """Each of the ascending ``rows`` has a code in ``series``, and an int64 in ``times``."""
        self._distinct, ranks = np.unique(times, return_inverse=True)
        keys = series.astype(np.int64) * len(self._distinct) + ranks
        order = np.argsort(keys, kind="stable")
        self._keys, self._rows = keys[order], rows[order]
        self._places = np.full(int(rows[-1]) + 1, NO_ROW)
        self._places[self._rows] = np.arange(len(rows))

    def repeated(self) -> Array:
        """The first two rows that have the same series and time, if any have."""
        (firsts,) = np.nonzero(self._keys[1:] == self._keys[:-1])
        return self._rows[firsts[0] : firsts[0] + 2] if len(firsts) else self._rows[:0]

    def places_of(self, rows: Array) -> Array:
        return self._places[rows]

    def rows_at(self, rows: Array, ticks: int) -> Array:
        """For each row, the row whose time is later by ``ticks`` of the times' unit, or ``NO_ROW``."""
        places = self._places[rows]
        keys = self._keys[places]
        ranks = keys % len(self._distinct)
        wanted = self._distinct[ranks] + ticks
        new_ranks, has_time = _find(self._distinct, wanted, ranks)
        others, has_key = _find(self._keys, keys - ranks + new_ranks, places)
        return np.where(has_time & has_key, self._rows[others], NO_ROW)


def _find(ascending: Array, wanted: Array, origins: Array) -> tuple[Array, Array]:
    """The index of each wanted value in ``ascending``, and whether the value is really there.

    Most values lie equally far from their indices in ``origins``, so only the others need a binary search.
    """
    if not len(wanted):
        return origins, np.zeros(0, bool)
    middle = len(wanted) // 2
    places = np.clip(origins + (np.searchsorted(ascending, wanted[middle]) - origins[middle]), 0, len(ascending) - 1)
    is_there = ascending[places] == wanted
    (others,) = np.nonzero(~is_there)
    places[others] = np.minimum(np.searchsorted(ascending, wanted[others]), len(ascending) - 1)
    is_there[others] = ascending[places[others]] == wanted[others]
    return places, is_there


def rows_needed_by_block(block_rows: int, distances: Sequence[tuple[int, int]], unit: int = 1) -> int:
    """How many rows must be read for the samples of one block, if rows are read in multiples of ``unit``.

    ``distances`` has a pair for each row of a sample: the least and the greatest usual distance in the store from the
    sample's id to that row.
    """
    count, end = 0, None
    for start, stop in sorted((low // unit, -(-(high + block_rows) // unit)) for low, high in distances):
        count += max(0, stop - (start if end is None else max(start, end)))
        end = stop if end is None else max(stop, end)
    return min(count * unit, len(distances) * block_rows)


def blocks_for_offsets(block_rows: int, window_blocks: int, distances: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The rows of a block and the blocks of a window, such that few rows are read twice."""
    sizes = [joined * block_rows for joined in range(1, max(1, window_blocks // _FEWEST_BLOCKS) + 1)]
    read = [rows_needed_by_block(size, distances, block_rows) / size for size in sizes]
    enough = _MOST_READ if min(read) <= _MOST_READ else _WORTH_GROWING * min(read)
    size = next(size for size, factor in zip(sizes, read) if factor <= enough)
    return size, max(1, int(_WINDOW_SHARE * window_blocks * block_rows) // rows_needed_by_block(size, distances))
