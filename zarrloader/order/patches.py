"""``patches-1``: how many patches a row has, and where each begins. docs/format.md specifies it."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.order.randomness import split_mix

ALGORITHM = "patches-1"
#: Small patches are dealt in blocks of about so many values, so that they share the chunks that are read for them.
_BLOCK_VALUES = 1 << 15
WINDOW_BLOCKS = 1024
#: Which of a patch's random numbers decides what. Those for the axes come last.
PREFERENCE, TILE, VALUE, FIRST_AXIS = range(4)


def patches_in_block(values_in_patch: int) -> int:
    return max(1, _BLOCK_VALUES // values_in_patch)


def grid_steps(patch: Array, overlap: float) -> Array:
    return np.maximum(1, patch - np.rint(patch * overlap).astype(np.int64))


def grid_counts(sizes: Array, patch: Array, steps: Array) -> Array:
    """For each row and axis, how many patches cover it."""
    return 1 - (patch - np.maximum(sizes, patch)) // steps


def last_origins(sizes: Array, patch: Array) -> Array:
    return np.maximum(sizes - patch, 0)


def grid_origins(numbers: Array, sizes: Array, patch: Array, steps: Array) -> Array:
    """Of the patches with these numbers in their rows' grids. The last on each axis ends where its row does."""
    counts, places = grid_counts(sizes, patch, steps), np.empty_like(sizes)
    for axis in reversed(range(len(patch))):
        numbers, places[:, axis] = np.divmod(numbers, counts[:, axis])
    return np.minimum(places * steps, last_origins(sizes, patch))


def random_origins(ids: Array, sizes: Array, patch: Array) -> Array:
    numbers = np.stack([split_mix(ids, FIRST_AXIS + axis) for axis in range(len(patch))], axis=1)
    return numbers % (last_origins(sizes, patch) + 1)


def preferences(ids: Array, shares: list[float]) -> Array:
    """For each patch, the number of the share that it falls in, or ``len(shares)`` for none."""
    return np.searchsorted(np.cumsum(shares), (split_mix(ids, PREFERENCE) >> 10) / 2**53, side="right")
