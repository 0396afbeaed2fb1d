"""How the positions of an epoch are cut into steps and shared between ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.sampling.order import Epoch

Last = Literal["keep", "drop", "pad"]


@dataclass(frozen=True)
class Steps:
    """One rank's part of a pass over the positions from ``start`` up to ``total``."""

    total: int
    start: int
    batch_size: int
    rank: int
    world_size: int
    last: Last

    @property
    def _step_rows(self) -> int:
        """The positions that all ranks together take in a step."""
        return self.batch_size * self.world_size

    @cached_property
    def count(self) -> int:
        """The number of steps, which is the same on every rank."""
        whole, rest = divmod(self.total - self.start, self._step_rows)
        if self.last == "drop" or rest == 0:
            return whole
        if self.last == "pad" or rest >= self.world_size:
            return whole + 1
        if whole == 0:
            raise UsageError(
                f"The pass has {rest} rows for {self.world_size} ranks, so some rank would get an empty "
                'batch. Use last="pad", or fewer ranks.'
            )
        return whole  # too few are left for every rank to get one, so they join the last batches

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

    def _first_own(self, position: int) -> int:
        """The rank's first position from this one on. It owns those that equal it, modulo the world size."""
        return position + (self.rank - position) % self.world_size

    def own_before(self, position: int) -> int:
        """How many of the pass's positions before this one are the rank's."""
        first = self._first_own(self.start)
        return len(range(first, min(position, self.stop), self.world_size))

    def edge(self, step: int) -> int:
        """How many of the rank's rows come before a step."""
        own = self.own_before(self.total)
        return own if step >= self.count else min(own, step * self.batch_size)

    def shares(self, epoch: Epoch) -> Iterator[Array]:
        """The rank's rows of each window that has any, starting at the pass's first position."""
        for number in range(epoch.window_at(self.start), epoch.windows):
            low, high = int(epoch.starts[number]), int(epoch.starts[number + 1])
            count = self.own_before(high) - self.own_before(low)
            if count:
                first = self._first_own(max(low, self.start))
                own = epoch.window(number)[first - low :: self.world_size]
                yield own[:count].copy()  # a view would keep every rank's rows alive
