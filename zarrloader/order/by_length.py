"""The algorithms ``length-1`` and ``length-2``, behind ``group_by_length``. docs/format.md specifies them.

They reorder each window so that neighbouring samples have similar lengths and need little padding. An order knows
neither the batch size nor the world size, so this must hold for any number of consecutive positions. The sorted window
is therefore cut into short runs, which are arranged in sweeps: lengths rise through one sweep and fall through the
next. Each lane is sorted separately, so that its samples stay with the rank that reads their blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of, power_of_two
from zarrloader.order.epochs import Epoch, RewrittenEpoch
from zarrloader.order.randomness import derive, raw_keys, sort_order

LENGTH_1, LENGTH_2 = "length-1", "length-2"
#: Lengths that agree in this many leading bits keep their random order, so that batches differ from epoch to epoch.
_SIGNIFICANT_BITS = 6
_SHORTEST_RUN, _LONGEST_RUN = 32, 256
_RUNS_IN_SWEEP = 64


def by_length(inner: Epoch, lengths_of: Callable[[Array], Array], seed: str, lanes: int) -> Epoch:
    """The epoch ``inner`` with each window reordered by length.

    With one lane this is ``length-1``, else ``length-2``.
    """

    def window(number: int) -> Array:
        ids = inner.window(number)
        layers, rest = divmod(len(ids), lanes)
        if not layers:
            return ids
        # Lay the window out as a table with a column for each lane. In a lane that has one sample more than the others,
        # the shortest sample is set aside for the window's end. In the other lanes a filler of class 0 is set aside.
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
    """Small integers that ascend with the lengths. They fit 16 bits, so NumPy sorts them in one pass."""
    _, bits = np.frexp(lengths.astype(np.float64))
    dropped = np.maximum(0, bits - _SIGNIFICANT_BITS)
    return ((dropped << _SIGNIFICANT_BITS) + (lengths.astype(np.int64) >> dropped)).astype(np.uint16)


def _run_sizes(start: int, layers: int, lanes: int) -> Array:
    """The size of each run, counted in layers. A layer is one position of each lane.

    Runs end at multiples of a power of two, because steps of the usual batch sizes end there too.
    """
    positions = min(_LONGEST_RUN, max(_SHORTEST_RUN, power_of_two(math.isqrt(layers * lanes))))
    size, stop = power_of_two(max(1, positions // lanes)), start + layers
    edges = np.arange((start // size + 1) * size, stop, size)
    return np.diff(edges, prepend=start, append=stop)


def _swept(runs: int, seed: str) -> Array:
    """For each run in the new order, its rank by length.

    The ranks rise and fall in turn. The number of sweeps is even, so every window begins and ends with short samples.
    """
    sweeps = 2 * -(-runs // (2 * _RUNS_IN_SWEEP))
    levels = -(-runs // sweeps)
    dealt = sort_order(raw_keys(seed, levels * sweeps).reshape(levels, sweeps))
    ranks = (dealt + sweeps * np.arange(levels)[:, None]).T
    ranks[1::2] = ranks[1::2, ::-1]
    return ranks[ranks < runs]
