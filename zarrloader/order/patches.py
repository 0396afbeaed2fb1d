"""The algorithm ``patches-1``: how many patches a row has, and where each begins. docs/format.md specifies it.

A patch's origin is its first corner. In these functions, ``sizes`` has a line for each row and a column for each axis,
and ``patch`` has the patch's size along each axis. ``samples/patches.py`` calls them.
"""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.order.randomness import split_mix

ALGORITHM = "patches-1"
#: Small patches are shuffled in blocks of about this many values, so that they share the chunks that are read.
_BLOCK_VALUES = 1 << 15
WINDOW_BLOCKS = 1024
#: A patch's id seeds a stream of random numbers. These are the indices in that stream of the number for each decision.
PREFERENCE, TILE, VALUE, FIRST_AXIS = range(4)


def patches_in_block(values_in_patch: int) -> int:
    return max(1, _BLOCK_VALUES // values_in_patch)


def grid_steps(patch: Array, overlap: float) -> Array:
    """The distance between the origins of neighbouring patches along each axis."""
    return np.maximum(1, patch - np.rint(patch * overlap).astype(np.int64))


def grid_counts(sizes: Array, patch: Array, steps: Array) -> Array:
    """For each row and axis, how many patches cover it."""
    return 1 - (patch - np.maximum(sizes, patch)) // steps


def last_origins(sizes: Array, patch: Array) -> Array:
    return np.maximum(sizes - patch, 0)


def grid_origins(numbers: Array, sizes: Array, patch: Array, steps: Array) -> Array:
    """The origins of the patches with these numbers in their rows' grids. The last on an axis ends with its row."""
    counts, places = grid_counts(sizes, patch, steps), np.empty_like(sizes)
    for axis in reversed(range(len(patch))):
        numbers, places[:, axis] = np.divmod(numbers, counts[:, axis])
    return np.minimum(places * steps, last_origins(sizes, patch))


def random_origins(ids: Array, sizes: Array, patch: Array) -> Array:
    numbers = np.stack([split_mix(ids, FIRST_AXIS + axis) for axis in range(len(patch))], axis=1)
    return numbers % (last_origins(sizes, patch) + 1)


def preferences(ids: Array, shares: list[float]) -> Array:
    """For each patch, the index of the entry of ``prefer`` that applies to it, or ``len(shares)`` if none does."""
    return np.searchsorted(np.cumsum(shares), (split_mix(ids, PREFERENCE) >> 10) / 2**53, side="right")
