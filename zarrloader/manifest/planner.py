"""Connects a manifest's order settings to the algorithms in the package ``order``."""

from __future__ import annotations

from zarrloader.manifest.model import Order
from zarrloader.order import balance, weights
from zarrloader.order.epochs import SPREAD_1, Epoch, ShuffledEpoch, SpreadEpoch, epoch_seed
from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.order.segments import MOST_SEGMENTS, BlockSegments, SegmentTable, VisitSegments
from zarrloader.order.window_groups import spread_2, store_order

#: Store order mixes nothing, so its windows are this many times smaller than the manifest's.
_STORE_ORDER_SHRINK = 4


class EpochPlanner:
    """Plans any epoch of one split. Making it takes a pass over the members, so keep it between epochs."""

    def __init__(self, order: Order, members: RowSet, split: str) -> None:
        self._order = order
        self._split = split
        # A split that fits one window is never cut into groups of windows.
        self._most_segments = max(MOST_SEGMENTS, order.window_blocks)
        self._segments = BlockSegments(members, order.block_rows, self._most_segments)

    @property
    def blocks(self) -> int:
        """How many blocks hold any of the split's rows."""
        return self._segments.visits

    def seed_of(self, epoch: int, seed: int | None = None) -> str:
        """The seed of one epoch. If ``seed`` is given, it is used in place of the manifest's seed."""
        return epoch_seed(self._order.algorithm, self._order.seed if seed is None else seed, self._split, epoch)

    def shuffled(self, epoch: int, seed: int | None = None) -> ShuffledEpoch:
        return self._spread(self._segments, self.seed_of(epoch, seed))

    def balanced(self, table: balance.ClassTable, epoch: int, seed: int) -> ShuffledEpoch:
        key = derive(balance.ALGORITHM, seed, self._split, epoch)
        return self._spread(VisitSegments(balance.BalancedVisits(table, key), self._most_segments), key)

    def weighted(self, table: weights.WeightTable, epoch: int, seed: int) -> ShuffledEpoch:
        key = derive(weights.ALGORITHM, seed, self._split, epoch)
        return self._spread(VisitSegments(weights.WeightedVisits(table, key), self._most_segments), key)

    def in_store_order(self) -> Epoch:
        return store_order(self._segments, max(1, self._order.window_blocks // _STORE_ORDER_SHRINK))

    def _spread(self, segments: SegmentTable, key: str) -> ShuffledEpoch:
        order = self._order
        if order.algorithm == SPREAD_1:
            return SpreadEpoch.whole(segments.every_visit(), key, order.window_blocks, order.lanes)
        return spread_2(segments, key, order.window_blocks, order.lanes)
