"""The algorithm ``weights-1``: an epoch of the usual length that draws rows in proportion to their weights.

A row whose weight is worth 2.3 draws is drawn twice in every epoch, and a third time in 30% of the epochs. In each
epoch those extra draws are concentrated in as few blocks as can hold them, so that a block is either read for many of
its rows or not at all.
"""

from __future__ import annotations

import hashlib

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.order.randomness import derive, permutation, raw_keys
from zarrloader.order.rowset import RowSet
from zarrloader.order.visits import DrawnVisits

ALGORITHM = "weights-1"
#: One draw is this many parts. Counting parts as integers makes fractions add up exactly. It must never change.
_PARTS = 1 << 20
_SLAB_ROWS = 1 << 20


class WeightTable:
    """The expected number of draws in an epoch, for each row and for each block."""

    def __init__(self, members: RowSet, block_rows: int, weights: Array) -> None:
        """``weights`` has a float64 for each row number, and 0 for rows that are not members. It is overwritten."""
        self.members = members
        self.block_rows = block_rows
        #: The expected draws of each row, in parts.
        self.due = _in_parts(weights, members.count)
        self.digest = hashlib.sha256(self.due.astype("<i8", copy=False).data).hexdigest()[:32]
        whole, fractions, largest = [], [], []
        for start, stop in spans(0, len(self.due), max(1, _SLAB_ROWS // block_rows) * block_rows):
            draws, parts = np.divmod(self.due[start:stop], _PARTS)
            edges = np.arange(0, stop - start, block_rows)
            whole.append(np.add.reduceat(draws, edges))
            fractions.append(np.add.reduceat(parts, edges))
            largest.append(np.maximum.reduceat(parts, edges))
        #: By block: the whole draws, which happen in every epoch, and the sum of the remaining fractions, in parts.
        self.whole, self.fractions = np.concatenate(whole), np.concatenate(fractions)
        #: By block: the most parts that it can take in one epoch. Its rows' fractions are scaled up together, until the
        #: largest is a whole draw.
        self.room = (self.fractions * (_PARTS / np.maximum(np.concatenate(largest), 1))).astype(np.int64)


def _in_parts(weights: Array, draws: int) -> Array:
    """Scale the weights, in place, to integers that add up to exactly ``draws * _PARTS``."""
    weights /= weights.max()
    slabs = list(spans(0, len(weights), _SLAB_ROWS))
    # A running sum is the same on every processor, which NumPy's `sum` does not promise.
    total = np.cumsum([np.cumsum(weights[start:stop])[-1] for start, stop in slabs])[-1]
    due = weights.view(np.int64)
    for start, stop in slabs:
        due[start:stop] = np.rint(weights[start:stop] * (draws * _PARTS / total))
    # What rounding has lost or gained is shared out, a part at a time.
    while lacking := draws * _PARTS - int(due.sum()):
        for start, stop in slabs:
            rows = start + np.flatnonzero(due[start:stop])[: abs(lacking)]
            due[rows] += np.sign(lacking)
            lacking -= int(np.sign(lacking)) * len(rows)
    return due


class WeightedVisits(DrawnVisits):
    """The draws of one weighted epoch."""

    def __init__(self, table: WeightTable, seed: str) -> None:
        self._table = table
        self._parts = _concentrated_parts(table.fractions, table.room, seed)
        # Think of all parts as laid end to end. Every `_PARTS`-th of them, from a random start, is a draw.
        edges = offsets_of(self._parts) + int(raw_keys(derive(seed, "start"), 1)[0]) % _PARTS
        self._phases = edges[:-1] % _PARTS
        # Within a block the rows' parts lie in random order. Otherwise a regular pattern of rows could always be
        # missed.
        self._arrangement = permutation(derive(seed, "lineup"), min(table.block_rows, len(table.due)))
        super().__init__(table.members, table.block_rows, table.whole + np.diff(edges // _PARTS))

    def _draws_of(self, rows: Array) -> Array:
        table = self._table
        draws, fractions = np.divmod(table.due[rows], _PARTS)
        blocks, places = np.divmod(rows, table.block_rows)
        order = np.argsort(blocks * table.block_rows + self._arrangement[places])
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        running = offsets_of(fractions[order])
        before_block = np.repeat(running[firsts], np.diff(firsts, append=len(rows)))

        def draws_within(parts: Array) -> Array:
            share = (parts - before_block) / np.maximum(table.fractions[blocks], 1)
            return (self._phases[blocks] + (share * self._parts[blocks]).astype(np.int64)) // _PARTS

        draws[order] += draws_within(running[1:]) - draws_within(running[:-1])
        return draws


def _concentrated_parts(fractions: Array, room: Array, seed: str) -> Array:
    """The parts that each block gets in this epoch. All blocks but one get either none, or all that they have room for.

    This is the pivotal method of Deville and Tillé. Neighbouring blocks are paired in rounds. One of each pair takes as
    many of the other's parts as fit, with odds such that on average each block keeps its own parts.
    """
    parts = fractions.copy()
    undecided = np.arange(len(parts))
    round_number = 0
    while len(undecided := undecided[(parts[undecided] > 0) & (parts[undecided] < room[undecided])]) > 1:
        left, right = undecided[:-1:2], undecided[1::2]
        left_gains = np.minimum(room[left] - parts[left], parts[right])
        right_gains = np.minimum(room[right] - parts[right], parts[left])
        keys = (raw_keys(derive(seed, "duel", round_number), len(left)) >> np.uint64(1)).view(np.int64)
        moved = np.where(keys % (left_gains + right_gains) < right_gains, left_gains, -right_gains)
        parts[left] += moved
        parts[right] -= moved
        round_number += 1
    return parts
