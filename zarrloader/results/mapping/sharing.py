"""Divides the batches of a ``map`` among the ranks, and says which ones this rank computes next.

Each rank has a share of consecutive batches, but no rank depends on another. If a rank shows no progress, the others
take over its share a little at a time, whether it is late, dead or stuck, or never calls ``map`` at all. If it was only
slow, some batches are computed twice.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.ranks import Ranks
from zarrloader.results.mapping.calls import MapCall
from zarrloader.store.lease import PATIENCE_SECONDS
from zarrloader.text import notice

#: A share is taken over in this many steps. Before each step, the rank checks whether the owner has turned up.
_STEPS_IN_SHARE = 8
#: If batches are slow, a rank gets the time of this many batches to show progress.
_BATCHES_OF_PATIENCE = 3


class RankShares:
    def __init__(self, unfinished: Array, ranks: Ranks) -> None:
        """``unfinished`` is a mask of the batches that neither the store nor any ended call has the results of."""
        self._rank, self._world_size, _ = ranks
        numbers = np.append(np.flatnonzero(unfinished), len(unfinished))
        inner = numbers[-((1 - len(numbers)) * np.arange(1, self._world_size) // self._world_size)].tolist()
        self._shares = list(pairwise([0, *inner, len(unfinished)]))
        self._step = -(-len(numbers) // (self._world_size * _STEPS_IN_SHARE))
        self._began, self._has_said_so = time.monotonic(), False

    def next_batches(self, missing: Array, others: Sequence[MapCall], batch_seconds: float) -> range:
        """The batches to compute next. ``others`` are the other ranks' calls.

        The range is empty if all the ``missing`` batches belong to ranks that are making progress.
        """
        if own := _first_stretch(missing, *self._shares[self._rank]):
            return own
        progressed = [self._began] * self._world_size
        for call in (call for call in others if call.task.rank in range(self._world_size)):
            progressed[call.task.rank] = max(progressed[call.task.rank], call.progressed)
        deadline = time.monotonic() - max(PATIENCE_SECONDS, _BATCHES_OF_PATIENCE * batch_seconds)
        for rank, (low, high) in enumerate(self._shares):
            if progressed[rank] < deadline and missing[low:high].any():
                self._say_once(rank)
                # If several ranks take over the same share, they begin at different places in it.
                start = low + (high - low) * self._rank // self._world_size
                return (_first_stretch(missing, start, high) or _first_stretch(missing, low, high))[: self._step]
        return range(0)

    def _say_once(self, rank: int) -> None:
        if not self._has_said_so:
            self._has_said_so = True
            notice(
                f"Rank {rank} of {self._world_size} shows no progress, so rank {self._rank} takes over its batches. "
                "Where only one rank calls map, pass world_size=1."
            )


def _first_stretch(missing: Array, low: int, high: int) -> range:
    if not missing[low:high].any():
        return range(0)
    first = low + int(missing[low:high].argmax())
    return range(first, first + int(np.append(missing[first:high], False).argmin()))
