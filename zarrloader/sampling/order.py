"""The order of an epoch, planned one window at a time. docs/format.md specifies ``spread-1``."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.sampling.keys import derive, raw_keys, sort_order
from zarrloader.sampling.rowset import RowSet


class Visits(Protocol):
    """What an epoch reads: visits to blocks, in store order, each of which yields some rows."""

    blocks: Array
    counts: Array

    def rows(self, visits: Array) -> Array:
        """The rows of each visit in turn."""
        ...


class EachBlockOnce:
    """The visits of an ordinary epoch: one to each block that holds any of the rows."""

    def __init__(self, members: RowSet, block_rows: int) -> None:
        self._members = members
        self._block_rows = block_rows
        counts = members.block_counts(block_rows)
        self.blocks: Array = np.flatnonzero(counts)
        self.counts = counts[self.blocks]

    def rows(self, visits: Array) -> Array:
        return self._members.rows_in(self.blocks[visits], self._block_rows)


class Epoch(ABC):
    """An order of rows, cut into windows."""

    #: Window ``w`` fills the positions from ``starts[w]`` up to ``starts[w + 1]``.
    starts: Array

    @abstractmethod
    def window(self, number: int) -> Array:
        """The rows at a window's positions."""

    @property
    def windows(self) -> int:
        return len(self.starts) - 1

    def window_at(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position, side="right")) - 1

    def rows(self) -> Array:
        out = np.empty(self.starts[-1], np.int64)
        for number in range(self.windows):
            out[self.starts[number] : self.starts[number + 1]] = self.window(number)
        return out


class StoreOrder(Epoch):
    """No shuffle: each window takes the next blocks."""

    def __init__(self, visits: Visits, window_blocks: int) -> None:
        self._visits = visits
        self._step = window_blocks
        offsets = offsets_of(visits.counts)
        self.starts = np.append(offsets[:-1:window_blocks], offsets[-1])

    def window(self, number: int) -> Array:
        stop = min(len(self._visits.counts), (number + 1) * self._step)
        return self._visits.rows(np.arange(number * self._step, stop))


class Spread(Epoch):
    """Every window takes one block from every stretch of the store, and mixes their rows."""

    def __init__(self, visits: Visits, seed: str, window_blocks: int, lanes: int) -> None:
        self._visits = visits
        self._seed = seed
        self._digested: dict[int, Array] = {}
        total = len(visits.counts)
        windows = max(1, -(-total // window_blocks))
        runs = -(-total // windows)
        self.lanes = lanes if windows > 1 else 1
        # A run is as many consecutive visits as there are windows. It deals one to each, at random.
        keys = raw_keys(derive(seed, "deal"), runs * windows).reshape(runs, windows)
        run_starts = np.arange(runs)[:, None] * windows
        # Row w lists window w's visits. The last run may be short: numbers past the end stand for none.
        self._dealt = (run_starts + sort_order(keys)).T
        counts_then_zero = np.append(visits.counts, 0)
        window_sizes = counts_then_zero.take(self._dealt, mode="clip").sum(axis=1)
        self.starts = offsets_of(window_sizes)

    def _real(self, dealt: Array) -> Array:
        """Without the numbers that stand for no visit."""
        return dealt[dealt < len(self._visits.counts)]

    def blocks(self) -> Array:
        """The blocks in the order that windows take them."""
        return self._visits.blocks[self._real(self._dealt.reshape(-1))]

    def window(self, number: int) -> Array:
        if number in self._digested:
            return self._digested.pop(number)
        visits = self._real(self._dealt[number])
        start, stop = self.starts[number : number + 2].tolist()
        size, lanes = stop - start, self.lanes
        # One key for each row, and a last one for the turn.
        keys = raw_keys(derive(self._seed, "window", number), size + 1)
        # Without the turn, a rank would get the same stretches of the store in every window.
        turn = int(keys[size]) % lanes
        lane_of = (np.arange(len(visits)) + turn) % lanes
        rows = self._visits.rows(visits[np.argsort(lane_of, kind="stable")])
        out = np.empty(size, np.int64)
        used = 0
        for lane in range(lanes):
            # A lane owns the positions of the epoch that equal its number, modulo the lanes.
            places = out[(lane - start) % lanes :: lanes]
            end = used + len(places)
            lane_rows = rows[used:end]
            if len(lane_rows) > 1:
                lane_rows = lane_rows.take(sort_order(keys[used:end]))
            places[:] = lane_rows
            used = end
        return out

    def digest(self) -> str:
        """Covers both random steps, the deal and a window's mixing, for the price of one window."""
        self._digested[0] = self.window(0)  # the loader asks for it next
        covered = np.concatenate([self.blocks(), self._digested[0]])
        return hashlib.sha256(covered.astype("<i8", copy=False).data).hexdigest()


def epoch_seed(seed: int, split: str, epoch: int) -> str:
    return derive("spread-1", seed, split, epoch)
