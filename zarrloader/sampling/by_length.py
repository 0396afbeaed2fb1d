"""An order in which neighbours have like lengths. docs/format.md specifies ``length-1``.

It knows neither the batch size nor the world size, so that any number of consecutive positions must suit each other.
Within a window, lengths therefore rise and fall in sweeps, each of which takes runs from all over the sorted window.
"""

from __future__ import annotations

import math

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of, power_of_two
from zarrloader.sampling.keys import derive, raw_keys, sort_order
from zarrloader.sampling.order import Epoch

ALGORITHM = "length-1"
#: Lengths that agree in so many leading bits keep their random order, so that batches differ from epoch to epoch.
_SIGNIFICANT_BITS = 6
_SHORTEST_RUN, _LONGEST_RUN = 32, 256
_RUNS_IN_SWEEP = 64


class ByLength(Epoch):
    """Another epoch, with the rows of each window in a new order. ``lengths`` is indexed by row number."""

    def __init__(self, inner: Epoch, lengths: Array, seed: str) -> None:
        self._inner, self._lengths, self._seed = inner, lengths, seed
        self.size, self.windows = inner.size, inner.windows

    def bounds(self, number: int) -> tuple[int, int]:
        return self._inner.bounds(number)

    def window_at(self, position: int) -> int:
        return self._inner.window_at(position)

    def window(self, number: int) -> Array:
        rows = self._inner.window(number)
        if not len(rows):
            return rows
        shortest_first = rows[np.argsort(_length_classes(self._lengths[rows]), kind="stable")]
        sizes = _run_sizes(*self.bounds(number))
        ranks = _swept(len(sizes), derive(ALGORITHM, self._seed, number))
        sizes_by_rank = np.empty_like(sizes)
        sizes_by_rank[ranks] = sizes
        return shortest_first[expand_ranges(offsets_of(sizes_by_rank)[ranks], sizes)]


def _length_classes(lengths: Array) -> Array:
    """They ascend with the lengths, and are narrow enough for NumPy to sort in one pass."""
    _, bits = np.frexp(lengths.astype(np.float64))
    dropped = np.maximum(0, bits - _SIGNIFICANT_BITS)
    return ((dropped << _SIGNIFICANT_BITS) + (lengths.astype(np.int64) >> dropped)).astype(np.uint16)


def _run_sizes(start: int, stop: int) -> Array:
    """Runs end at multiples of a power of two, which is where the usual steps end too."""
    size = min(_LONGEST_RUN, max(_SHORTEST_RUN, power_of_two(math.isqrt(stop - start))))
    edges = np.arange((start // size + 1) * size, stop, size)
    return np.diff(edges, prepend=start, append=stop)


def _swept(runs: int, seed: str) -> Array:
    """The runs' ranks by length, up and down in turn. With an even number of sweeps, windows meet at short rows."""
    sweeps = 2 * -(-runs // (2 * _RUNS_IN_SWEEP))
    levels = -(-runs // sweeps)
    dealt = sort_order(raw_keys(seed, levels * sweeps).reshape(levels, sweeps))
    ranks = (dealt + sweeps * np.arange(levels)[:, None]).T
    ranks[1::2] = ranks[1::2, ::-1]
    return ranks[ranks < runs]
