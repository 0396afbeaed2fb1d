"""What an epoch reads: visits to blocks."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from zarrloader.arrays import Array
from zarrloader.sampling.rowset import RowSet, whole_blocks


class Visits(Protocol):
    """Visits to blocks, in store order, each of which yields some rows."""

    blocks: Array
    counts: Array

    def rows(self, visits: Array) -> Array:
        """The rows of each visit in turn."""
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
        """To every block that holds a member. This takes memory for each block."""
        counts = members.block_counts(block_rows)
        blocks = np.flatnonzero(counts)
        return cls(members, block_rows, blocks, counts[blocks])

    def rows(self, visits: Array) -> Array:
        blocks = self.blocks[visits]
        if self.counts[visits].sum() == len(blocks) * self._block_rows:
            return whole_blocks(blocks, self._block_rows)
        return self._members.rows_in(blocks, self._block_rows)


class SomeVisits:
    """A choice among other visits, numbered afresh."""

    def __init__(self, visits: Visits, chosen: Array) -> None:
        self._visits = visits
        self._chosen = chosen
        self.blocks: Array = visits.blocks[chosen]
        self.counts: Array = visits.counts[chosen]

    def rows(self, visits: Array) -> Array:
        return self._visits.rows(self._chosen[visits])
