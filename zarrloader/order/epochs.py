"""The interface ``Epoch``, and the two basic epochs: store order and the shuffle.

An epoch is computed one window at a time, so its memory does not grow with the split. The shuffle is called spread,
because each window takes blocks from all over the store. docs/format.md specifies ``spread-1`` and ``spread-2``.

Within a window of L lanes, lane number i fills every L-th position with rows from blocks of its own. If the world size
divides L, each rank gets whole lanes, and so reads only its share of the blocks.
"""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.kernel import mix_lanes
from zarrloader.order.randomness import derive, raw_keys, sort_order
from zarrloader.order.visits import Visits

SPREAD_1 = "spread-1"
SPREAD_2 = "spread-2"
#: The golden section in thousandths, whose multiples spread most evenly around a circle. It must never change.
_GOLDEN_SECTION = 618


class Epoch(ABC):
    """The order of one epoch: a row number, or a sample's id, for each position. It is cut into windows."""

    #: How many positions and windows there are.
    size: int
    windows: int

    @abstractmethod
    def bounds(self, number: int) -> tuple[int, int]:
        """The window's first position, and the first position after the window."""

    @abstractmethod
    def window_at(self, position: int) -> int:
        """The number of the window that holds a position. For the end of the epoch, this is ``windows``."""

    @abstractmethod
    def window(self, number: int) -> Array:
        """The rows at a window's positions."""

    def rows(self) -> Array:
        out = np.empty(self.size, np.int64)
        for number in range(self.windows):
            start, stop = self.bounds(number)
            out[start:stop] = self.window(number)
        return out


class RewrittenEpoch(Epoch):
    """An epoch with the same window bounds as ``inner``, whose rows come from the function ``window``."""

    def __init__(self, inner: Epoch, window: Callable[[int], Array]) -> None:
        self.size, self.windows, self._inner, self._window = inner.size, inner.windows, inner, window

    def bounds(self, number: int) -> tuple[int, int]:
        return self._inner.bounds(number)

    def window_at(self, position: int) -> int:
        return self._inner.window_at(position)

    def window(self, number: int) -> Array:
        return self._window(number)


class ShuffledEpoch(Epoch):
    """A shuffled epoch, which a manifest can record by its blocks and its digest."""

    @abstractmethod
    def blocks(self) -> Array:
        """The block numbers in their shuffled order, as a manifest records them."""

    def digest(self) -> str:
        """A digest of the block order and of the first window. It tests every random step at the cost of one window."""
        digest = hashlib.sha256()
        for numbers in (self.blocks(), self._first_window()):
            digest.update(np.ascontiguousarray(numbers, "<i8").data)
        return digest.hexdigest()

    def _first_window(self) -> Array:
        return self.window(0)


class EpochWithBounds(Epoch):
    """An epoch with few enough windows to keep the first position of each in an array."""

    def __init__(self, starts: Array) -> None:
        self._starts = starts
        self.size = int(starts[-1] - starts[0])
        self.windows = len(starts) - 1

    def bounds(self, number: int) -> tuple[int, int]:
        return int(self._starts[number]), int(self._starts[number + 1])

    def window_at(self, position: int) -> int:
        return range_at(self._starts, position)


class StoreOrderEpoch(EpochWithBounds):
    """No shuffle: each window takes the next blocks."""

    def __init__(self, visits: Visits, window_blocks: int, start: int = 0) -> None:
        offsets = offsets_of(visits.counts)
        super().__init__(start + np.append(offsets[:-1:window_blocks], offsets[-1]))
        self._visits = visits
        self._step = window_blocks

    def window(self, number: int) -> Array:
        stop = min(len(self._visits.counts), (number + 1) * self._step)
        return self._visits.rows(np.arange(number * self._step, stop))


class Deal:
    """Shares items out at random among ``hands`` groups, as one deals cards. The items are blocks or segments.

    The items are taken in runs of ``hands`` consecutive ones, and each hand gets one random item of each run. So every
    hand has items from all over the store. ``counts`` has the number of rows in each item.
    """

    def __init__(self, counts: Array, seed: str, hands: int) -> None:
        self._items = len(counts)
        runs = -(-self._items // hands)
        keys = raw_keys(derive(seed, "deal"), runs * hands).reshape(runs, hands)
        # Column h lists hand h's items. The last run may be short: numbers past the end stand for none.
        self._dealt = sort_order(keys)
        self._dealt += np.arange(0, runs * hands, hands)[:, None]
        counts_then_zero = np.append(counts, 0)
        #: The number of rows in each hand.
        self.sizes: Array = counts_then_zero.take(self._dealt, mode="clip").sum(axis=0)

    def hand(self, number: int) -> Array:
        """The items of one hand, in ascending order."""
        dealt = self._dealt[:, number]
        return dealt if dealt[-1] < self._items else dealt[:-1]

    def every_hand(self) -> Array:
        """The items of all hands, one hand after the other."""
        dealt = self._dealt.T.reshape(-1)
        return dealt[dealt < self._items]


class SpreadEpoch(EpochWithBounds, ShuffledEpoch):
    """The shuffle: the blocks are dealt to the windows, and each window shuffles the rows of its blocks."""

    def __init__(self, visits: Visits, seed: str, *, windows: int, lanes: int, stride: int, start: int = 0) -> None:
        self._deal = Deal(visits.counts, seed, windows)
        super().__init__(start + offsets_of(self._deal.sizes))
        self._visits = visits
        self._seed = seed
        self._lanes = lanes
        #: The first window, if `digest` has computed it and the loader has not asked for it yet.
        self._digested: dict[int, Array] = {}
        longest_hand = -(-len(visits.counts) // windows)
        # NumPy sorts integers this narrow in one pass.
        unrotated_lanes = (np.arange(longest_hand) * stride % lanes).astype(np.uint16)
        self._arrangement = np.argsort(unrotated_lanes, kind="stable")
        self._lane_starts = offsets_of(np.bincount(unrotated_lanes, minlength=lanes))

    @classmethod
    def whole(cls, visits: Visits, seed: str, window_blocks: int, lanes: int, stride: int = 1) -> SpreadEpoch:
        """An epoch over all these visits, in as few windows as hold them. With a stride of 1, this is ``spread-1``."""
        windows = -(-len(visits.counts) // window_blocks)
        return cls(visits, seed, windows=windows, lanes=lanes if windows > 1 else 1, stride=stride)

    def blocks(self) -> Array:
        """The blocks in the order that windows take them."""
        return self._visits.blocks[self._deal.every_hand()]

    def window(self, number: int) -> Array:
        if number in self._digested:
            return self._digested.pop(number)
        start, stop = self.bounds(number)
        size = stop - start
        if size == 0:
            return np.zeros(0, np.int64)
        # One random key for each row, and a last one that rotates the lanes.
        keys = raw_keys(derive(self._seed, "window", number), size + 1)
        # Without this rotation, a rank would get the same parts of the store in every window.
        rotation = int(keys[size]) % self._lanes
        rows = self._visits.rows(self._lane_after_lane(self._deal.hand(number), rotation))
        return mix_lanes(rows, keys[:size], self._lanes, start)

    def _lane_after_lane(self, visits: Array, rotation: int) -> Array:
        """A window's visits, sorted by lane after the lanes are rotated by ``rotation``.

        A rotation only changes where the sorted list begins, so one sort serves every window.
        """
        first = self._lane_starts[-rotation % self._lanes]
        arrangement = np.concatenate([self._arrangement[first:], self._arrangement[:first]])
        if len(visits) < len(arrangement):
            arrangement = arrangement[arrangement < len(visits)]
        return visits[arrangement]

    def _first_window(self) -> Array:
        rows = self._digested[0] = self.window(0)  # the loader asks for it next
        return rows


def lane_stride(lanes: int) -> int:
    """How many lanes apart ``spread-2`` puts neighbouring blocks of a window.

    A batch that is smaller than the lane count comes from neighbouring lanes, so those must hold distant blocks.
    """
    stride = lanes * _GOLDEN_SECTION // 1000
    while math.gcd(stride, lanes) != 1:  # or some lanes would get no block
        stride += 1
    return stride


def range_at(starts: Array, position: int) -> int:
    """Given the ascending starts of some ranges, the number of the range that holds a position."""
    return int(np.searchsorted(starts, position, side="right")) - 1


def epoch_seed(algorithm: str, seed: int, split: str, epoch: int) -> str:
    return derive(algorithm, seed, split, epoch)
