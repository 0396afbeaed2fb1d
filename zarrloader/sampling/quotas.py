"""``ratios-1`` for single rows: exact counts per split, and within one row per class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from zarrloader.arrays import Array, rank_within
from zarrloader.sampling.keys import derive, permutation, scatter


def whole_weights(ratios: Sequence[float]) -> list[int]:
    """Integers in the ratios' proportions, so that no rounding error decides where a row goes."""
    fractions = [Fraction(repr(ratio)).limit_denominator(10**6) for ratio in ratios]
    scale = min(math.lcm(*(fraction.denominator for fraction in fractions)), 10**6)
    return [max(1, round(fraction * scale)) for fraction in fractions]


def _largest_remainders(sizes: Array, weights: list[int]) -> tuple[Array, Array, Array]:
    floors, remainders = np.divmod(sizes[:, None] * np.array(weights), sum(weights))
    ranks = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1, kind="stable")
    return floors, ranks < (sizes - floors.sum(axis=1))[:, None], remainders


def quotas(sizes: Array, weights: list[int], seed: str) -> Array:
    """A (class, split) table whose cells are exact shares rounded up or down, with exact totals."""
    floors, up, remainders = _largest_remainders(sizes, weights)
    total_floors, total_up, _ = _largest_remainders(sizes.sum(keepdims=True), weights)
    wanted = (total_floors + total_up)[0] - floors.sum(axis=0)
    ties = permutation(derive(seed, "ties"), len(sizes))
    # Rounding each class alone misses the totals. Pass round-ups from splits that have too many to
    # splits that have too few, sparing cells whose share is a whole number for as long as possible.
    for allowed in (remainders > 0, np.ones_like(up)):
        while path := _shortest_path(up, allowed, surplus := up.sum(axis=0) - wanted):
            able = [np.flatnonzero(up[:, a] & ~up[:, b] & allowed[:, b]) for a, b in zip(path, path[1:])]
            count = min(surplus[path[0]], -surplus[path[-1]], *map(len, able))
            for a, b, classes in zip(path, path[1:], able):
                cost = remainders[classes, a] - remainders[classes, b]
                chosen = classes[np.lexsort((ties[classes], cost))[:count]]
                up[chosen, a], up[chosen, b] = False, True
    return floors + up


def _shortest_path(up: Array, allowed: Array, surplus: Array) -> list[int]:
    paths = {int(split): [int(split)] for split in np.flatnonzero(surplus > 0)}
    queue = list(paths)
    for split in queue:
        if surplus[split] < 0:
            return paths[split]
        for other in np.flatnonzero((~up & allowed)[up[:, split]].any(axis=0)).tolist():
            if other not in paths:
                paths[other] = [*paths[split], other]
                queue.append(other)
    return []


class RowDraw:
    """Draws a split for each row of a pool that is shown to it in ascending portions."""

    def __init__(self, sizes: Array, weights: list[int], seed: str) -> None:
        self._sizes, self._seed = sizes, derive(seed, "rows")
        # Classes are numbered among those present, so codes that an append adds change nothing.
        self._numbers = np.cumsum(sizes > 0) - 1
        self._bounds = np.cumsum(quotas(sizes[sizes > 0], weights, seed).reshape(-1))
        self._firsts = np.cumsum(sizes) - sizes
        self._seen = np.zeros(len(sizes), np.int64)
        self._splits = len(weights)

    def __call__(self, classes: Array) -> Array:
        ranks = self._seen[classes] + rank_within(classes)
        self._seen += np.bincount(classes, minlength=len(self._seen))
        places = scatter(self._seed, ranks, self._sizes[classes], self._numbers[classes])
        return np.searchsorted(self._bounds, self._firsts[classes] + places, side="right") % self._splits
