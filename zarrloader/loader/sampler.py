"""Gives the row numbers of a loader's passes without reading data, for ``Loader.sampler`` and for ``add_fields``."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.order import OrderStage
from zarrloader.order.steps import Steps

_MOST_RECENT_PASSES = 8


class _SampledLoader(Protocol):
    """The part of ``BatchStream`` that a sampler needs. That class imports this module, so it cannot be named here."""

    def pass_length(self) -> int: ...
    def upcoming_rows(self) -> Iterator[Array]: ...
    def set_epoch(self, epoch: int) -> None: ...


class Sampler:
    """Yields the row numbers of each batch of a loader's next pass, without reading data.

    Iterating it does not move the loader; ``set_epoch`` moves both.
    """

    def __init__(self, stream: _SampledLoader) -> None:
        self._stream = stream

    def __len__(self) -> int:
        return self._stream.pass_length()

    def __iter__(self) -> Iterator[Array]:
        return self._stream.upcoming_rows()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current epoch keeps the position."""
        self._stream.set_epoch(epoch)


@dataclass(eq=False)
class PassRows:
    """The row numbers of one rank's pass, computed on request.

    It holds no batch and no thread, so it is cheap to keep.
    """

    order: OrderStage
    steps: Steps
    #: How many batches the loader has yielded so far.
    yielded: int = 0

    def rows(self) -> Iterator[Array]:
        """Yield the row numbers, one window at a time."""
        return map(self.order.rows, self.steps.own_rows_by_window(self.order.epoch(self.steps.epoch)))

    def batches(self) -> Iterator[Array]:
        """Yield the row numbers, one batch at a time."""
        parts, rows = self.rows(), np.zeros(0, np.int64)
        for size in self.steps.sizes(0, self.steps.count):
            while len(rows) < size:
                rows = np.concatenate([rows, next(parts)])
            yield rows[:size]
            rows = rows[size:]


#: The latest passes of this process's loaders. `add_fields` uses them to notice values that are in a loader's order and
#: not in the store's.
latest_passes: deque[PassRows] = deque(maxlen=_MOST_RECENT_PASSES)


def recent_passes(url: str) -> list[PassRows]:
    """The remembered passes over one repository, the latest first."""
    passes = reversed(latest_passes.copy())
    return [each for each in passes if any(samples.store.storage.url == url for samples in each.order.samples)]
