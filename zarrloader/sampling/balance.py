"""``balance-1``: an epoch of the usual length in which every class is drawn equally often."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, distinct, expand_ranges, offsets_of, rank_within, spans
from zarrloader.sampling.keys import derive, permutation, raw_keys
from zarrloader.sampling.rowset import RowSet

ALGORITHM = "balance-1"


class ClassTable:
    """How many rows of each class each block holds. A cell is one (block, class) pair with any."""

    def __init__(self, members: RowSet, block_rows: int, labels: Array, classes: int) -> None:
        self.members, self.block_rows, self.labels, self.classes = members, block_rows, labels, classes
        cells, counts = [], []
        for start, stop in spans(0, members.end, max(1, (1 << 21) // block_rows) * block_rows):
            found = np.unique(self.cell_of(np.flatnonzero(members.mask(start, stop)) + start), return_counts=True)
            cells.append(found[0])
            counts.append(found[1])
        self.cells, self.counts = np.concatenate(cells), np.concatenate(counts)

    def cell_of(self, rows: Array) -> Array:
        return rows // self.block_rows * self.classes + self.labels[rows]


class BalancedVisits:
    """Each row is drawn ``quota // class size`` times; whole blocks, chosen afresh, make up the rest.

    A block with more draws than rows is visited several times. Its visits are neighbours in store
    order, so the spread order deals them to different windows.
    """

    def __init__(self, table: ClassTable, seed: str) -> None:
        self._table = table
        block, label = np.divmod(table.cells, table.classes)
        sizes = np.zeros(table.classes, np.int64)
        np.add.at(sizes, label, table.counts)
        present = np.flatnonzero(sizes)
        share, spare = divmod(table.members.count, len(present))
        quota = np.zeros(table.classes, np.int64)
        quota[present] = share + (permutation(derive(seed, "quota"), len(present)) < spare)
        self._rounds, rest = np.divmod(quota, np.maximum(sizes, 1))

        priority = permutation(derive(seed, "blocks"), int(block[-1]) + 1)[block]
        order = np.lexsort((priority, label))
        before = offsets_of(table.counts[order])[:-1] - offsets_of(sizes)[label[order]]
        self._extra = np.empty_like(table.counts)
        self._extra[order] = np.clip(rest[label[order]] - before, 0, table.counts[order])
        self._turn = int(raw_keys(derive(seed, "turn"), 1)[0] >> np.uint64(2))

        self._draws = np.zeros(int(block[-1]) + 1, np.int64)
        np.add.at(self._draws, block, self._rounds[label] * table.counts + self._extra)
        self._times = -(-self._draws // table.block_rows)
        self.blocks: Array = np.repeat(np.arange(len(self._draws)), self._times)
        self._nth = expand_ranges(np.zeros_like(self._times), self._times)
        times = self._times[self.blocks]
        self.counts: Array = (self._draws[self.blocks] - self._nth + times - 1) // times

    def rows(self, visits: Array) -> Array:
        table, blocks = self._table, self.blocks[visits]
        wanted = distinct(blocks)
        rows = table.members.rows_in(wanted, table.block_rows)
        cells = np.searchsorted(table.cells, table.cell_of(rows))
        extra = (rank_within(cells) + self._turn) % table.counts[cells] < self._extra[cells]
        ends = np.cumsum(self._rounds[table.labels[rows]] + extra)
        # Visit n of t takes every t-th of its block's draws, so it holds the block's classes in proportion.
        counts = self.counts[visits]
        firsts = offsets_of(self._draws[wanted])[np.searchsorted(wanted, blocks)] + self._nth[visits]
        steps = expand_ranges(np.zeros_like(counts), counts) * np.repeat(self._times[blocks], counts)
        return rows[np.searchsorted(ends, np.repeat(firsts, counts) + steps, side="right")]
