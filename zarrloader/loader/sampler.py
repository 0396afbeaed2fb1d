"""The sampler that users see as ``loader.sampler``."""

from __future__ import annotations

from collections.abc import Iterator

from zarrloader.arrays import Array
from zarrloader.loader.traversal import Traversal


class Sampler:
    """Yields the row numbers of each batch of a loader's next pass, without reading data.

    Iterating it does not move the loader; ``set_epoch`` moves both.
    """

    def __init__(self, traversal: Traversal) -> None:
        self._traversal = traversal

    def __len__(self) -> int:
        return self._traversal.steps().count

    def __iter__(self) -> Iterator[Array]:
        return self._traversal.upcoming_rows()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current epoch keeps the position."""
        self._traversal.set_epoch(epoch)
