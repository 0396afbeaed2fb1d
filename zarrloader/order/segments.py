"""Summarises an epoch's visits (see ``visits.py``) in a table whose size is bounded, however large the store is.

A segment is ``length`` consecutive visits, and the last segment may be shorter. The length is the smallest power of two
that keeps the number of segments within a limit, so in all but very large splits a segment is one visit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.order.rowset import RowSet
from zarrloader.order.visits import EachBlockOnce, SomeVisits, Visits

#: This limit decides the results of `spread-2`, so it must never change.
MOST_SEGMENTS = 1 << 19
#: The blocks of segments are counted in portions of about this many, which bounds the memory that counting takes.
_BLOCKS_AT_ONCE = 1 << 19


def segment_length(visits: int, most: int) -> int:
    length = 1
    while visits > length * most:
        length *= 2
    return length


class SegmentTable(ABC):
    """The first block and the row count of each segment. A segment's own visits are listed only on request."""

    #: How many visits there are in all.
    visits: int
    length: int
    #: By segment: the block of its first visit, and the rows of all its visits.
    first_blocks: Array
    counts: Array

    @abstractmethod
    def visits_in(self, segments: Array) -> Visits:
        """The visits of some segments, which are given in ascending order."""

    @abstractmethod
    def every_visit(self) -> Visits:
        """The visits of all segments. The result takes memory for each visit."""


class VisitSegments(SegmentTable):
    """The segments of visits that are listed already, as those of a balanced or weighted epoch are."""

    def __init__(self, visits: Visits, most: int) -> None:
        self._visits = visits
        self.visits = len(visits.counts)
        self.length = segment_length(self.visits, most)
        self.first_blocks = visits.blocks[:: self.length]
        self.counts = np.add.reduceat(visits.counts, np.arange(0, self.visits, self.length))

    def visits_in(self, segments: Array) -> Visits:
        firsts = segments * self.length
        lengths = np.minimum(self.length, self.visits - firsts)
        return SomeVisits(self._visits, expand_ranges(firsts, lengths))

    def every_visit(self) -> Visits:
        return self._visits


class BlockSegments(SegmentTable):
    """The segments of an ordinary epoch, which visits each block with a member once.

    One pass over the bits finds them.
    """

    def __init__(self, members: RowSet, block_rows: int, most: int) -> None:
        self._members = members
        self._block_rows = block_rows
        self._stop_block = -(-members.end // block_rows)
        self.visits = 0
        self.length = 1
        first_blocks, rows_before = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        rows = 0
        for slab_start, counts in members.counted_slabs(block_rows, 0, self._stop_block):
            visited = _nonzero(counts)
            # The length is known only at the end. Each time that it grows, neighbouring segments join.
            length = segment_length(self.visits + len(visited), most)
            if length > self.length:
                joined = length // self.length
                first_blocks = [np.concatenate(first_blocks)[::joined]]
                rows_before = [np.concatenate(rows_before)[::joined]]
                self.length = length
            left_of_last_segment = -self.visits % length
            firsts = _as_array(visited[left_of_last_segment::length])
            before_firsts, slab_rows = _sums_before(counts, firsts)
            first_blocks.append(firsts + slab_start)
            rows_before.append(before_firsts + rows)
            self.visits += len(visited)
            rows += slab_rows
        self.first_blocks = np.concatenate(first_blocks)
        self.counts = np.diff(np.concatenate([*rows_before, [rows]]))

    def every_visit(self) -> Visits:
        if self.length == 1:
            return EachBlockOnce(self._members, self._block_rows, self.first_blocks, self.counts)
        return EachBlockOnce.of(self._members, self._block_rows)

    def visits_in(self, segments: Array) -> Visits:
        starts = self.first_blocks[segments]
        stops = np.append(self.first_blocks[1:], self._stop_block)[segments]
        found_blocks, found_counts = [], []
        for blocks, counts in self._counted(starts, stops):
            visited = counts > 0
            found_blocks.append(blocks[visited])
            found_counts.append(counts[visited])
        all_counts = np.concatenate(found_counts, dtype=np.int64)
        return EachBlockOnce(self._members, self._block_rows, np.concatenate(found_blocks), all_counts)

    def _counted(self, starts: Array, stops: Array) -> Iterator[tuple[Array, Array]]:
        """Yield blocks and their member counts in bounded portions, covering every visited block of these ranges."""
        widths = stops - starts
        offsets = offsets_of(widths)
        done = 0
        while done < len(starts):
            fitting = int(np.searchsorted(offsets, offsets[done] + _BLOCKS_AT_ONCE, side="right")) - 1
            if fitting > done:
                blocks = expand_ranges(starts[done:fitting], widths[done:fitting])
                yield blocks, self._members.counts_in(blocks, self._block_rows)
                done = fitting
            else:
                yield from self._counted_across_gaps(int(starts[done]), int(stops[done]))
                done += 1

    def _counted_across_gaps(self, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """The same for one segment that is so wide that most of its blocks hold no member."""
        for slab_start, counts in self._members.counted_slabs(self._block_rows, start, stop):
            visited = np.flatnonzero(counts > 0)
            yield visited + slab_start, counts[visited]


def _nonzero(counts: Array) -> Array | range:
    """The indices of the counts above zero. Usually that is all of them, and then a ``range`` saves listing them."""
    held = counts > 0
    return range(len(counts)) if held.all() else np.flatnonzero(held)


def _as_array(numbers: Array | range) -> Array:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers


def _sums_before(counts: Array, places: Array) -> tuple[Array, int]:
    """The sum of the counts before each of some ascending places, and the sum of all."""
    if not len(places):
        return places, int(counts.sum())
    before_first = int(counts[: places[0]].sum())
    sums = offsets_of(np.add.reduceat(counts, places, dtype=np.int64)) + before_first
    return sums[:-1], int(sums[-1])
