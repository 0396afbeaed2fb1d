"""Builds the epochs of ``spread-2`` and of store order, also for splits with too many blocks to list in memory.

In most splits a segment (see ``segments.py``) is a single block, and the epochs of ``epochs.py`` serve as they are. In
a very large split a segment has several blocks, and the windows are planned one group at a time.
"""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.order.epochs import Deal, Epoch, ShuffledEpoch, SpreadEpoch, StoreOrderEpoch, lane_stride, range_at
from zarrloader.order.randomness import derive
from zarrloader.order.segments import SegmentTable


def spread_2(segments: SegmentTable, seed: str, window_blocks: int, lanes: int) -> ShuffledEpoch:
    if segments.length == 1:
        return SpreadEpoch.whole(segments.every_visit(), seed, window_blocks, lanes, lane_stride(lanes))
    return SpreadEpochInGroups(segments, seed, window_blocks, lanes)


def store_order(segments: SegmentTable, window_blocks: int) -> Epoch:
    if segments.length == 1:
        return StoreOrderEpoch(segments.every_visit(), window_blocks)
    return StoreOrderEpochInGroups(segments, window_blocks)


class EpochInGroups(Epoch):
    """An epoch whose windows are planned in groups, of which only the current one is in memory.

    A group has as many segments as a window has blocks, and as many windows as a segment has visits. The segments' row
    counts say where every group starts, so the other groups need not be planned.
    """

    def __init__(self, segments: SegmentTable, group_starts: Array, windows: int) -> None:
        self._segments = segments
        self._group_starts = group_starts
        self._in_use: tuple[int, Epoch] | None = None
        self.size = int(group_starts[-1])
        self.windows = windows

    @abstractmethod
    def _plan(self, group: int, start: int) -> Epoch:
        """A group's windows, the first of which begins at the position ``start``."""

    def _group(self, group: int) -> Epoch:
        in_use = self._in_use
        if in_use is None or in_use[0] != group:
            in_use = self._in_use = None  # frees one group before the next is made
            in_use = self._in_use = group, self._plan(group, int(self._group_starts[group]))
        return in_use[1]

    def bounds(self, number: int) -> tuple[int, int]:
        group, within = divmod(number, self._segments.length)
        return self._group(group).bounds(within)

    def window(self, number: int) -> Array:
        group, within = divmod(number, self._segments.length)
        return self._group(group).window(within)

    def window_at(self, position: int) -> int:
        if position >= self.size:
            return self.windows
        group = range_at(self._group_starts, position)
        return group * self._segments.length + self._group(group).window_at(position)


class StoreOrderEpochInGroups(EpochInGroups):
    """The same windows as those of ``StoreOrderEpoch``, planned one group at a time."""

    def __init__(self, segments: SegmentTable, window_blocks: int) -> None:
        offsets = offsets_of(segments.counts)
        group_starts = np.append(offsets[:-1:window_blocks], offsets[-1])
        super().__init__(segments, group_starts, windows=-(-segments.visits // window_blocks))
        self._window_blocks = window_blocks

    def _plan(self, group: int, start: int) -> Epoch:
        first = group * self._window_blocks
        stop = min(first + self._window_blocks, len(self._segments.counts))
        return StoreOrderEpoch(self._segments.visits_in(np.arange(first, stop)), self._window_blocks, start)


class SpreadEpochInGroups(EpochInGroups, ShuffledEpoch):
    """Segments are dealt to the groups, and each window of a group takes one block from each of its segments."""

    def __init__(self, segments: SegmentTable, seed: str, window_blocks: int, lanes: int) -> None:
        groups = -(-len(segments.counts) // window_blocks)
        self._deal = Deal(segments.counts, seed, groups)
        super().__init__(segments, offsets_of(self._deal.sizes), windows=groups * segments.length)
        self._seed = seed
        self._lanes = lanes

    def _plan(self, group: int, start: int) -> Epoch:
        return SpreadEpoch(
            self._segments.visits_in(self._deal.hand(group)),
            derive(self._seed, "group", group),
            windows=self._segments.length,
            lanes=self._lanes,
            stride=lane_stride(self._lanes),
            start=start,
        )

    def blocks(self) -> Array:
        """The first block of each segment, in the order that groups take them."""
        return self._segments.first_blocks[self._deal.every_hand()]
