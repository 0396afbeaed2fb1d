"""An order in which neighbours have like lengths. docs/format.md specifies ``length-1`` and ``length-2``.

It knows neither the batch size nor the world size, so any number of consecutive positions must suit each other.
Within a window, lengths therefore rise and fall in sweeps, each of which takes runs from all over the sorted window.
Each lane is sorted by itself, so that its samples stay with the rank that reads their blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of, power_of_two
from zarrloader.order.epochs import Epoch, RewrittenEpoch
from zarrloader.order.randomness import derive, raw_keys, sort_order

LENGTH_1, LENGTH_2 = "length-1", "length-2"
#: Lengths that agree in so many leading bits keep their random order, so that batches differ from epoch to epoch.
_SIGNIFICANT_BITS = 6
_SHORTEST_RUN, _LONGEST_RUN = 32, 256
_RUNS_IN_SWEEP = 64


def by_length(inner: Epoch, lengths_of: Callable[[Array], Array], seed: str, lanes: int) -> Epoch:
    """The epoch with each window in a new order. With one lane this is ``length-1``."""

    def window(number: int) -> Array:
        ids = inner.window(number)
        layers, rest = divmod(len(ids), lanes)
        if not layers:
            return ids
        # A column is a lane. Its first place goes to a filler, or else to its shortest sample, which comes last.
        classes = np.zeros((layers + 1) * lanes, np.uint16)
        classes[: len(ids)] = _length_classes(lengths_of(ids)) + 1
        shortest_first = np.argsort(classes.reshape(-1, lanes), axis=0, kind="stable") * lanes + np.arange(lanes)
        sizes = _run_sizes(inner.bounds(number)[0] // lanes, layers, lanes)
        ranks = _swept(len(sizes), derive(LENGTH_1, seed, number))
        sizes_by_rank = np.empty_like(sizes)
        sizes_by_rank[ranks] = sizes
        swept = shortest_first[1 + expand_ranges(offsets_of(sizes_by_rank)[ranks], sizes)]
        return ids[np.append(swept, shortest_first[0, :rest])]

    return RewrittenEpoch(inner, window)


def _length_classes(lengths: Array) -> Array:
    """They ascend with the lengths, and are narrow enough for NumPy to sort in one pass."""
    _, bits = np.frexp(lengths.astype(np.float64))
    dropped = np.maximum(0, bits - _SIGNIFICANT_BITS)
    return ((dropped << _SIGNIFICANT_BITS) + (lengths.astype(np.int64) >> dropped)).astype(np.uint16)


def _run_sizes(start: int, layers: int, lanes: int) -> Array:
    """In layers. Runs end at multiples of a power of two, which is where the usual steps end too."""
    positions = min(_LONGEST_RUN, max(_SHORTEST_RUN, power_of_two(math.isqrt(layers * lanes))))
    size, stop = power_of_two(max(1, positions // lanes)), start + layers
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
