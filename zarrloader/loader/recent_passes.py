"""The latest passes of this process's loaders, by which ``add_fields`` notices values that are in a loader's order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from zarrloader.arrays import Array
from zarrloader.loader.traversal import Traversal
from zarrloader.sampling.steps import Steps

_MOST_PASSES = 8


@dataclass(eq=False)
class RecentPass:
    """It holds no batch and no thread, and its row numbers are worked out only when they are asked for."""

    #: Of the repositories that it reads. Only a mix has several.
    urls: tuple[str, ...]
    traversal: Traversal
    epoch: int
    steps: Steps
    #: How many batches it has yielded so far.
    yielded: int = 0

    def rows(self) -> Iterator[Array]:
        """The row numbers of its samples in turn, some at a time."""
        return self.traversal.own_rows(self.epoch, self.steps)


_recent: deque[RecentPass] = deque(maxlen=_MOST_PASSES)


def remember_pass(urls: tuple[str, ...], traversal: Traversal, epoch: int, steps: Steps) -> RecentPass:
    begun = RecentPass(urls, traversal, epoch, steps)
    _recent.append(begun)
    return begun


def recent_passes(url: str) -> list[RecentPass]:
    """Those over one repository, the latest first."""
    return [each for each in reversed(_recent.copy()) if url in each.urls]
