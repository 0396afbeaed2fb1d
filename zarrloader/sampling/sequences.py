"""Samples that are several consecutive rows. Each is known by its first row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.sampling.rowset import RowSet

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


def rows_covered(first_rows: RowSet, length: int) -> RowSet:
    mask = first_rows.mask(0, first_rows.end + length - 1)
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        mask[step:] |= mask[:-step].copy()
        covered += step
    return RowSet.from_mask(mask)


def rows_under(ascending: Array, length: int) -> tuple[Array, Array]:
    """The distinct rows of the samples that begin at these, and where among them each sample begins."""
    own_rows = np.minimum(np.diff(ascending, append=ascending[-1:] + length), length)
    return expand_ranges(ascending, own_rows), offsets_of(own_rows)[:-1]


def blocks_for(block_rows: int, window_blocks: int, length: int) -> tuple[int, int]:
    """The rows of a block and the blocks of a window, such that few rows are read twice and a window is no larger."""
    reach = -(-(length - 1) // block_rows)
    joined = max(1, min(_BLOCK_FOR_REACH * reach, window_blocks // _FEWEST_BLOCKS))
    return joined * block_rows, max(1, window_blocks * block_rows // (joined * block_rows + length - 1))
