"""The algorithm ``balance-1``, behind the loader's option ``balance``.

An epoch keeps its usual length and draws every class equally often, so it repeats the rows of small classes and leaves
out some rows of large ones. ``EpochPlanner`` shuffles the visits that this module chooses.
"""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, offsets_of, rank_within, spans
from zarrloader.order.randomness import derive, permutation, raw_keys
from zarrloader.order.rowset import RowSet
from zarrloader.order.visits import DrawnVisits

ALGORITHM = "balance-1"
#: Classes are counted in this many rows at a time, which bounds the memory that counting takes.
_COUNTED_ROWS = 1 << 21


class ClassTable:
    """How many rows of each class each block holds. A cell is a (block, class) pair that has at least one row."""

    def __init__(
        self, members: RowSet, block_rows: int, labels: Array, classes: int, missing: int | None = None
    ) -> None:
        """``labels`` has a class number for each row.

        Rows with the class ``missing`` have no label, and are drawn once.
        """
        self.missing = missing
        self.members = members
        self.block_rows = block_rows
        self.labels = labels
        self.classes = classes
        cells, counts = [], []
        blocks_at_once = max(1, _COUNTED_ROWS // block_rows)
        for start, stop in spans(0, members.end, blocks_at_once * block_rows):
            rows = np.flatnonzero(members.mask(start, stop)) + start
            found_cells, found_counts = np.unique(self.cell_of(rows), return_counts=True)
            cells.append(found_cells)
            counts.append(found_counts)
        self.cells = np.concatenate(cells)
        self.counts = np.concatenate(counts)

    def cell_of(self, rows: Array) -> Array:
        return rows // self.block_rows * self.classes + self.labels[rows]


class BalancedVisits(DrawnVisits):
    """The draws of one balanced epoch.

    Each row is drawn ``quota // class size`` times. The rest of a class's quota comes from whole blocks, which are
    chosen anew in each epoch, so that few blocks are read for only a row or two.
    """

    def __init__(self, table: ClassTable, seed: str) -> None:
        self._table = table
        cell_block, cell_class = np.divmod(table.cells, table.classes)
        block_count = int(cell_block[-1]) + 1
        class_sizes = np.zeros(table.classes, np.int64)
        np.add.at(class_sizes, cell_class, table.counts)

        # By class: how often every row is drawn, and how many rows are drawn once more.
        quotas = _class_quotas(class_sizes, table.missing, seed)
        self._rounds, rest = np.divmod(quotas, np.maximum(class_sizes, 1))
        # By cell: how many of its rows are drawn once more. The random offset `_rotation` decides which rows those are.
        priority = permutation(derive(seed, "blocks"), block_count)[cell_block]
        self._extra = _fill_cells(rest, table.counts, cell_class, priority, class_sizes)
        key = raw_keys(derive(seed, "turn"), 1)[0]
        self._rotation = int(key >> np.uint64(2))  # small enough to add to without overflowing int64

        block_draws = np.zeros(block_count, np.int64)
        np.add.at(block_draws, cell_block, self._rounds[cell_class] * table.counts + self._extra)
        super().__init__(table.members, table.block_rows, block_draws)

    def _draws_of(self, rows: Array) -> Array:
        table = self._table
        cells = np.searchsorted(table.cells, table.cell_of(rows))
        place_in_cell = (rank_within(cells) + self._rotation) % table.counts[cells]
        draws = self._rounds[table.labels[rows]]
        return np.where(place_in_cell < self._extra[cells], draws + 1, draws)


def _class_quotas(class_sizes: Array, missing: int | None, seed: str) -> Array:
    """How many draws each class gets: an equal share of the labelled rows. Random classes get the remainder."""
    present = np.flatnonzero(class_sizes)
    present = present[present != missing]
    quotas = class_sizes.copy()
    if len(present):
        share, spare = divmod(int(class_sizes[present].sum()), len(present))
        lucky = permutation(derive(seed, "quota"), len(present)) < spare
        quotas[present] = np.where(lucky, share + 1, share)
    return quotas


def _fill_cells(wanted: Array, cell_sizes: Array, cell_class: Array, priority: Array, class_sizes: Array) -> Array:
    """How many rows each cell supplies, if each class takes its ``wanted`` rows from its cells in order of priority."""
    order = np.lexsort((priority, cell_class))
    classes, sizes = cell_class[order], cell_sizes[order]
    before_in_class = offsets_of(sizes)[:-1] - offsets_of(class_sizes)[classes]
    given = np.empty_like(cell_sizes)
    given[order] = np.clip(wanted[classes] - before_in_class, 0, sizes)
    return given
