"""A rank's passes, cut into the loads in which rows are read and the groups in which batches are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.loader.budget import Budget
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps


class LoadRows(NamedTuple):
    """Consecutive rows of a rank's pass, which are read together."""

    rows: Array
    #: How many of the rank's rows come before them in the pass.
    before: int
    ends_pass: bool
    epoch: int
    steps: Steps
    #: For the source of a mix: how many of the rank's rows come before each in the mix's pass.
    slots: Array | None = None

    def places(self) -> Array:
        """The epoch and the position of each row."""
        positions = self.steps.positions(self.before, self.before + len(self.rows))
        return np.stack([np.full_like(positions, self.epoch), positions], axis=1)

    def divided(self, parts: int) -> list[LoadRows]:
        divided = []
        before = self.before
        for number, rows in enumerate(np.array_split(self.rows, parts), 1):
            ends_pass = self.ends_pass and number == parts
            slots = None if self.slots is None else self.slots[before - self.before :][: len(rows)]
            divided.append(self._replace(rows=rows, before=before, ends_pass=ends_pass, slots=slots))
            before += len(rows)
        return divided


def load_rows(order: Callable[[int], Epoch], epoch: int, steps: Steps, budget: Budget) -> Iterator[LoadRows]:
    """Pass after pass: a load for each window, unless the budget names a size."""
    sizes = None if budget.load_rows is None else growing(budget.piece_rows, budget.load_rows)
    while True:
        total = steps.own_before(steps.total)
        if total == 0:  # a rank may have no row at all
            yield LoadRows(np.zeros(0, np.int64), 0, True, epoch, steps)
        else:
            windows = steps.shares(order(epoch))
            before = 0
            for rows in windows if sizes is None else _recut(windows, total, sizes):
                yield LoadRows(rows, before, before + len(rows) == total, epoch, steps)
                before += len(rows)
        epoch += 1
        steps = steps.following()


def growing(size: int, largest: int) -> Iterator[int]:
    """A small load gives the first batch soon, and large ones keep the threads busy."""
    while True:
        yield size
        size = min(2 * size, largest)


def _recut(windows: Iterator[Array], total: int, sizes: Iterator[int]) -> Iterator[Array]:
    waiting = [np.zeros(0, np.int64)]
    while total:
        size = min(total, next(sizes))
        count = len(waiting[0])
        while count < size:
            waiting.append(next(windows))
            count += len(waiting[-1])
        rows = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
        yield rows[:size]
        waiting = [rows[size:]]
        total -= size


def group_sizes(steps: Steps, batches_in_group: int) -> Iterator[list[int]]:
    """The batch sizes of each group, pass after pass."""
    while True:
        for first, stop in spans(0, steps.count, batches_in_group):
            yield steps.sizes(first, stop)
        steps = steps.following()
