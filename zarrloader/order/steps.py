"""Cuts the positions of an epoch into steps, and shares each step among the ranks.

A step is one batch on every rank. A pass is one iteration of a loader, from some position to the end of the epoch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.order.epochs import Epoch

Last = Literal["keep", "drop", "pad"]


@dataclass(frozen=True)
class Steps:
    """One rank's part of a pass over the positions from ``start`` up to ``total``.

    Two kinds of number occur here. A position counts the samples of all ranks from the start of the epoch. An own
    number counts only this rank's samples, from the start of the pass.
    """

    total: int
    start: int
    batch_size: int
    rank: int
    world_size: int
    last: Last
    #: If True, a rank's batch is one slice of the step. If False, it is every `world_size`-th position of the step. The
    #: batches have the same sizes either way.
    sliced: bool = False
    epoch: int = 0

    @property
    def _step_rows(self) -> int:
        """The number of positions that all ranks together take in a step."""
        return self.batch_size * self.world_size

    @cached_property
    def count(self) -> int:
        """The number of steps, which is the same on every rank."""
        whole, rest = divmod(self.total - self.start, self._step_rows)
        if self.last == "drop" or rest == 0:
            return whole
        if self.last == "pad" or rest >= self.world_size:
            return whole + 1
        if self.total < self.world_size:
            raise UsageError(
                f"The pass has {rest} rows for {self.world_size} ranks, so some rank would get an empty "
                'batch. Use last="pad", or fewer ranks.'
            )
        # Fewer rows are left than there are ranks, so those rows join the last whole step, if the pass has one.
        return max(whole, 1)

    @property
    def empty_batches(self) -> int:
        """How many ranks get a batch of no rows. Some do when a pass resumes with fewer rows left than ranks."""
        left = self.total - self.start
        if self.last != "keep" or self.count == 0:
            return 0
        return max(0, self.world_size - left)

    @cached_property
    def stop(self) -> int:
        """The first position that the pass leaves out."""
        if self.last == "drop":
            return self.start + self.count * self._step_rows
        return self.total

    def position(self, done: int) -> int:
        """Where the epoch stands after ``done`` steps."""
        if done >= self.count:
            return self.total
        return self.start + done * self._step_rows

    def own_before(self, position: int) -> int:
        """How many of the pass's positions before ``position`` belong to this rank."""
        position = min(position, self.stop)
        if not self.sliced:
            return len(range(self._first_own(self.start), position, self.world_size))
        if position <= self.start:
            return 0
        step = min((position - self.start) // self._step_rows, self.count - 1)
        own = self._slice_of(step)
        return step * self.batch_size + len(range(own.start, min(position, own.stop)))

    def edge(self, step: int) -> int:
        """How many of this rank's rows in the pass come before a step."""
        own = self.own_before(self.total)
        return own if step >= self.count else min(own, step * self.batch_size)

    def sizes(self, first: int, stop: int) -> list[int]:
        """This rank's batch size in each step from ``first`` to ``stop``. Only the last step of a pass may differ."""
        if stop < self.count:
            return [self.batch_size] * (stop - first)
        return [self.edge(step + 1) - self.edge(step) for step in range(first, stop)]

    def positions(self, first: int, stop: int) -> Array:
        """The positions of this rank's samples with the own numbers from ``first`` to ``stop``."""
        own = np.arange(first, stop)
        if not self.sliced or not len(own):
            return self._first_own(self.start) + own * self.world_size
        step = np.minimum(own // self.batch_size, self.count - 1)
        in_whole_steps = self.start + step * self._step_rows + self.rank * self.batch_size
        return np.where(step < self.count - 1, in_whole_steps, self._last_slice.start) + own - step * self.batch_size

    def own_rows_by_window(self, epoch: Epoch) -> Iterator[Array]:
        """Yield this rank's rows, window by window, from the start of the pass. Windows without any are skipped."""
        for number in range(epoch.window_at(self.start), epoch.windows):
            low, high = epoch.bounds(number)
            own = range(self.own_before(low), self.own_before(high))
            if len(own):
                yield self._share(epoch.window(number), low, own)

    def _share(self, window: Array, low: int, own: range) -> Array:
        """The rows with the own numbers ``own``, out of a window whose first position is ``low``."""
        if len(own) == len(window):
            return window
        if self.sliced:
            return np.concatenate(list(self._slices(window, low, own)), axis=None)
        first = self._first_own(max(low, self.start))
        rows = window[first - low :: self.world_size]
        return rows[: len(own)].copy()  # a view would keep every rank's rows alive

    def _first_own(self, position: int) -> int:
        """If steps are not sliced: the first position from this one on that equals the rank, modulo the world size."""
        return position + (self.rank - position) % self.world_size

    def _slice_of(self, step: int) -> range:
        """If steps are sliced: this rank's positions in a step."""
        if step == self.count - 1:
            return self._last_slice
        first = self.position(step) + self.rank * self.batch_size
        return range(first, first + self.batch_size)

    @cached_property
    def _last_slice(self) -> range:
        """This rank's positions in the last step, which may be short or long, so that its batches differ in size."""
        step_start = self.position(self.count - 1)

        def batch_size(rank: int) -> int:
            return len(range(step_start + (rank - step_start) % self.world_size, self.stop, self.world_size))

        first = step_start + sum(map(batch_size, range(self.rank)))
        return range(first, first + batch_size(self.rank))

    def _slices(self, window: Array, low: int, own: range) -> Iterator[Array]:
        """Yield the rows for ``_share`` as views.

        Consecutive whole batches come as one table, so there are few views.
        """
        last_step = self.count - 1
        done = own.start
        while done < own.stop:
            step = min(done // self.batch_size, last_step)
            into_batch = done - step * self.batch_size
            positions = self._slice_of(step)[into_batch:]
            rest = window[positions.start - low :]
            whole_batches = min(own.stop // self.batch_size, last_step) - step
            if into_batch == 0 and whole_batches > 0:
                piece = sliding_window_view(rest, self.batch_size)[:: self._step_rows][:whole_batches]
            else:
                piece = rest[: len(positions)]
            yield piece
            done += piece.size
