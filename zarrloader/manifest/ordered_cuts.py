"""The algorithms ``ordered-1`` and ``ordered-2``, behind ``split(ordered=True)``.

Each series is cut into stretches of consecutive rows, one for each split, so that a model is tested on later rows than
it was trained on.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from zarrloader.arrays import Array, rank_within, spans
from zarrloader.errors import ManifestError
from zarrloader.manifest.model import TIME_GAP
from zarrloader.manifest.row_draws import integer_ratios
from zarrloader.store.schema import PROVENANCE
from zarrloader.store.store import Store

#: The source files and source rows of this many rows are compared at a time.
_SLAB_ROWS = 1 << 20
#: In a shuffled store, half of the rows lay before their predecessor in the sources, and otherwise hardly any did.
#: Above this share, a store counts as shuffled.
_SHUFFLED_SHARE = 0.25


class OrderedCuts:
    """Tells which stretch each row belongs to. The rows must be given in ascending order.

    ``sizes`` has the number of rows in each series. A ``continued`` series has earlier rows that were cut before an
    append, so all its new rows join the last stretch. In any other stretch they would let a model train on the future
    of its test rows.
    """

    def __init__(self, sizes: Array, ratios: Sequence[float], continued: Array) -> None:
        *self._ends, self._total = accumulate(integer_ratios(ratios))
        self._sizes = np.where(continued, 0, sizes)
        self._seen = np.zeros(len(sizes), np.int64)

    def place(self, series: Array) -> tuple[Array, Array]:
        """Given each row's series, return the number of its stretch, and how many rows are left until that ends."""
        series = series.astype(np.int64)
        places = self._seen[series] + rank_within(series)
        self._seen += np.bincount(series, minlength=len(self._seen))
        sizes = self._sizes[series]
        stretches = np.zeros(len(series), np.int64)
        ends = sizes
        for end in reversed(self._ends):
            nearest_row = (2 * sizes * end + self._total) // (2 * self._total)
            stretches += places >= nearest_row
            ends = np.where(places < nearest_row, nearest_row, ends)
        return stretches, ends - places


def in_time_gap(gap: str, series: Array, stretches: Array, times: Array) -> Array:
    """Which rows are no more than ``gap`` before the first time of a later stretch of their series."""
    parts = re.fullmatch(TIME_GAP, gap)
    assert parts
    span = np.array(int(parts[1]), f"m8[{parts[2].replace('min', 'm')}]")
    # A series that is too short to have a later stretch gets one from the next append, right after its last time.
    next_time = np.full(int(series.max()) + 1, "NaT", times.dtype)
    np.fmax.at(next_time, series, times)
    found = np.zeros(len(times), bool)
    for stretch in range(int(stretches.max()), -1, -1):
        own = stretches == stretch
        found[own] = times[own] >= next_time[series[own]] - span
        np.fmin.at(next_time, series[own], times[own])
    return found


def looks_shuffled(files: Array, numbers: Array) -> bool:
    """Whether the source files and source rows of consecutive rows show a shuffle, which a store does not record."""
    back_in_file = (files[1:] == files[:-1]) & (numbers[1:] < numbers[:-1])
    steps_back = np.count_nonzero(back_in_file | (files[1:] < files[:-1]))
    return bool(steps_back > max(1, _SHUFFLED_SHARE * len(files)))


def require_source_order(store: Store, start: int, stop: int) -> None:
    for low, high in spans(start, stop, _SLAB_ROWS):
        if looks_shuffled(*(store.slice(field, low, high).to_dense() for field in store.pick(PROVENANCE))):
            raise ManifestError(
                f"The rows of {store.storage.url} were shuffled when they were stored, so --ordered would give "
                "each split a random share. Ingest without --shuffle, or split by time: --holdout 'FIELD>=VALUE'."
            )
