"""``weights-1``: an epoch of the usual length that draws rows in proportion to their weights.

A row that is due 2.3 draws gets 2, and a third in 30% of the epochs. Those fractions are gathered into as few blocks
as can hold them, so that a block is either read for much of what it has, or not at all.
"""

from __future__ import annotations

import hashlib

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.order.randomness import derive, permutation, raw_keys
from zarrloader.order.rowset import RowSet
from zarrloader.order.visits import DrawnVisits

ALGORITHM = "weights-1"
#: Draws are counted in so many parts, as integers, so that they add up exactly. It never changes.
_PARTS = 1 << 20
_SLAB_ROWS = 1 << 20


class WeightTable:
    """The draws that each row and each block is due in an epoch."""

    def __init__(self, members: RowSet, block_rows: int, weights: Array) -> None:
        """``weights`` is float64 by row number, and 0 outside the members. Its memory is taken over."""
        self.members = members
        self.block_rows = block_rows
        #: By row, in parts.
        self.due = _in_parts(weights, members.count)
        self.digest = hashlib.sha256(self.due.astype("<i8", copy=False).data).hexdigest()[:32]
        whole, fractions, largest = [], [], []
        for start, stop in spans(0, len(self.due), max(1, _SLAB_ROWS // block_rows) * block_rows):
            draws, parts = np.divmod(self.due[start:stop], _PARTS)
            edges = np.arange(0, stop - start, block_rows)
            whole.append(np.add.reduceat(draws, edges))
            fractions.append(np.add.reduceat(parts, edges))
            largest.append(np.maximum.reduceat(parts, edges))
        #: By block: the draws that are certain, and the parts that are left.
        self.whole, self.fractions = np.concatenate(whole), np.concatenate(fractions)
        #: The parts that a block has when its fractions are scaled up until the largest is a whole draw.
        self.room = (self.fractions * (_PARTS / np.maximum(np.concatenate(largest), 1))).astype(np.int64)


def _in_parts(weights: Array, draws: int) -> Array:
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
    def __init__(self, table: WeightTable, seed: str) -> None:
        self._table = table
        self._parts = _gathered(table.fractions, table.room, seed)
        # All parts lie end to end, and every `_PARTS`-th from a random one on is a draw.
        edges = offsets_of(self._parts) + int(raw_keys(derive(seed, "start"), 1)[0]) % _PARTS
        self._phases = edges[:-1] % _PARTS
        # Within a block they lie in a random order, or rows that alternate could all be passed over.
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


def _gathered(fractions: Array, room: Array, seed: str) -> Array:
    """The parts of each block in this epoch: none, or all that it has room for, but for one block.

    Neighbours duel in rounds. The winner takes as many of the other's parts as fit, and the odds are such that on
    average each keeps its own. This is the pivotal method of Deville and Tillé.
    """
    parts = fractions.copy()
    undecided = np.arange(len(parts))
    duel = 0
    while len(undecided := undecided[(parts[undecided] > 0) & (parts[undecided] < room[undecided])]) > 1:
        left, right = undecided[:-1:2], undecided[1::2]
        left_gains = np.minimum(room[left] - parts[left], parts[right])
        right_gains = np.minimum(room[right] - parts[right], parts[left])
        keys = (raw_keys(derive(seed, "duel", duel), len(left)) >> np.uint64(1)).view(np.int64)
        moved = np.where(keys % (left_gains + right_gains) < right_gains, left_gains, -right_gains)
        parts[left] += moved
        parts[right] -= moved
        duel += 1
    return parts
