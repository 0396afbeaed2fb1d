"""Visits, which say what an epoch reads before it is shuffled.

A visit is one reading of one block, and yields some of that block's rows. An ordinary epoch visits each block of its
split once. A balanced or weighted epoch visits some blocks several times, and others not at all.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from zarrloader.arrays import Array, distinct, expand_ranges, offsets_of
from zarrloader.order.rowset import RowSet, whole_blocks


class Visits(Protocol):
    """A list of visits in store order. For each visit, ``blocks`` has its block and ``counts`` its number of rows."""

    blocks: Array
    counts: Array

    def rows(self, visits: Array) -> Array:
        """The rows of the visits with these indices, one visit after the other."""
        ...


class EachBlockOnce:
    """The visits of an ordinary epoch: one to each of some blocks, for all the members that it holds."""

    def __init__(self, members: RowSet, block_rows: int, blocks: Array, counts: Array) -> None:
        self._members = members
        self._block_rows = block_rows
        self.blocks = blocks
        self.counts = counts

    @classmethod
    def of(cls, members: RowSet, block_rows: int) -> EachBlockOnce:
        """The visits to every block that holds a member. The result takes memory for each block."""
        counts = members.block_counts(block_rows)
        blocks = np.flatnonzero(counts)
        return cls(members, block_rows, blocks, counts[blocks])

    def rows(self, visits: Array) -> Array:
        blocks = self.blocks[visits]
        if self.counts[visits].sum() == len(blocks) * self._block_rows:
            return whole_blocks(blocks, self._block_rows)
        return self._members.rows_in(blocks, self._block_rows)


class SomeVisits:
    """Some of the visits of another list, numbered from 0."""

    def __init__(self, visits: Visits, chosen: Array) -> None:
        self._visits = visits
        self._chosen = chosen
        self.blocks: Array = visits.blocks[chosen]
        self.counts: Array = visits.counts[chosen]

    def rows(self, visits: Array) -> Array:
        return self._visits.rows(self._chosen[visits])


class DrawnVisits(ABC):
    """The visits of an epoch that draws some rows several times and others not at all.

    A block with more draws than rows is visited several times. Its visits are neighbours in store
    order, so the spread order deals them to different windows.
    """

    def __init__(self, members: RowSet, block_rows: int, block_draws: Array) -> None:
        self._members = members
        self._block_rows = block_rows
        # By block: its draws, and the visits that they take.
        self._draws = block_draws
        self._times = -(-block_draws // block_rows)
        # By visit: its block, which of the block's visits it is, and its draws.
        self.blocks: Array = np.repeat(np.arange(len(block_draws)), self._times)
        self._nth = _count_up(self._times)
        times = self._times[self.blocks]
        self.counts: Array = (block_draws[self.blocks] - self._nth + times - 1) // times

    @abstractmethod
    def _draws_of(self, rows: Array) -> Array:
        """How often each row is drawn. ``rows`` are the members of whole blocks, in ascending order."""

    def rows(self, visits: Array) -> Array:
        blocks = self.blocks[visits]
        wanted = distinct(blocks)
        rows = self._members.rows_in(wanted, self._block_rows)
        # Think of these blocks' draws as one list, in which each row stands as often as it is drawn.
        row_ends = np.cumsum(self._draws_of(rows))
        block_starts = offsets_of(self._draws[wanted])[np.searchsorted(wanted, blocks)]
        # Visit n of t takes every t-th of its block's draws, so it holds the block's rows in proportion.
        counts = self.counts[visits]
        firsts = np.repeat(block_starts + self._nth[visits], counts)
        strides = np.repeat(self._times[blocks], counts)
        draws = firsts + _count_up(counts) * strides
        return rows[np.searchsorted(row_ends, draws, side="right")]


def _count_up(counts: Array) -> Array:
    """``arange(count)`` for each count, concatenated."""
    return expand_ranges(np.zeros_like(counts), counts)
