"""Draws splits for single rows, under ``ratios-1`` and ``ratios-2``.

First a table of quotas says how many rows of each class go to each split. Every split gets its exact count, and every
class is within one row of its ratio. Then a seeded permutation of each class decides which rows those are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, rank_within
from zarrloader.order.randomness import derive, permutation, scatter

#: Ratios count to one part in this many, which keeps rows times weights within int64. It never changes.
_RESOLUTION = 10**6


def integer_ratios(ratios: Sequence[float]) -> list[int]:
    """Integers in the ratios' proportions, so that no rounding error decides where a row goes."""
    fractions = [Fraction(repr(ratio)).limit_denominator(_RESOLUTION) for ratio in ratios]
    common_denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    scale = min(common_denominator, _RESOLUTION)
    return [max(1, round(fraction * scale)) for fraction in fractions]


class _Rounding(NamedTuple):
    """(class, split) tables of exact shares: their whole parts, their remainders, and which are rounded up."""

    floors: Array
    remainders: Array
    up: Array

    def counts(self) -> Array:
        return np.where(self.up, self.floors + 1, self.floors)


def _largest_remainders(sizes: Array, weights: list[int]) -> _Rounding:
    """Round each class's shares by themselves, so that they add up to its size."""
    floors, remainders = np.divmod(sizes[:, None] * np.array(weights), sum(weights))
    largest_first = np.argsort(-remainders, axis=1, kind="stable")
    ranks = np.argsort(largest_first, axis=1, kind="stable")
    left_over = sizes - floors.sum(axis=1)
    return _Rounding(floors, remainders, up=ranks < left_over[:, None])


def quotas(sizes: Array, weights: list[int], seed: str) -> Array:
    """For ``ratios-1``: the rows by class and split.

    Each is the exact share rounded up or down, and the totals are exact.
    """
    rounding = _largest_remainders(sizes, weights)
    totals = _largest_remainders(sizes.sum(keepdims=True), weights).counts()[0]
    wanted_ups = totals - rounding.floors.sum(axis=0)
    ties = permutation(derive(seed, "ties"), len(sizes))
    # Rounding each class alone misses the totals. Pass round-ups from splits that have too many to
    # splits that have too few, sparing cells whose share is a whole number for as long as possible.
    for allowed in (rounding.remainders > 0, np.ones_like(rounding.up)):
        while True:
            surplus = np.count_nonzero(rounding.up, axis=0) - wanted_ups
            path = _shortest_path(rounding.up, allowed, surplus)
            if not path:
                break
            most = min(surplus[path[0]], -surplus[path[-1]])
            _pass_along(path, most, rounding, allowed, ties)
    return rounding.counts()


def _shortest_path(up: Array, allowed: Array, surplus: Array) -> list[int]:
    """A path of splits from one with too many round-ups to one with too few. Each can pass one to the next."""
    can_take = ~up & allowed
    paths = {int(split): [int(split)] for split in np.flatnonzero(surplus > 0)}
    queue = list(paths)
    for split in queue:  # it grows as the search goes on
        if surplus[split] < 0:
            return paths[split]
        classes_that_can_give = up[:, split]
        takers = np.flatnonzero(can_take[classes_that_can_give].any(axis=0))
        for taker in takers.tolist():
            if taker not in paths:
                paths[taker] = [*paths[split], taker]
                queue.append(taker)
    return []


def _pass_along(path: list[int], most: int, rounding: _Rounding, allowed: Array, ties: Array) -> None:
    """Move up to ``most`` round-ups over each step of a path, in the classes where that errs least."""
    up, remainders = rounding.up, rounding.remainders
    steps = list(pairwise(path))
    able = [np.flatnonzero(up[:, giver] & ~up[:, taker] & allowed[:, taker]) for giver, taker in steps]
    count = min(most, *map(len, able))
    for (giver, taker), classes in zip(steps, able):
        cost = remainders[classes, giver] - remainders[classes, taker]
        cheapest_first = np.lexsort((ties[classes], cost))
        chosen = classes[cheapest_first[:count]]
        up[chosen, giver] = False
        up[chosen, taker] = True


def restoring_quotas(sizes: Array, held: Array, weights: list[int], seed: str) -> Array:
    """For ``ratios-2``: the new rows by class and split that bring the old ones, ``held``, nearest to the ratios."""
    whole = sum(weights)
    # How many rows each class lacks in each split, multiplied by `whole` to keep the numbers integers.
    lacking = (held.sum(axis=1) + sizes)[:, None] * np.array(weights) - whole * held
    table = np.zeros_like(held)
    present = np.flatnonzero(sizes)
    for number in present.tolist():
        # Where a split has too many already, the others share the new rows in proportion to what they lack.
        wanted = np.maximum(lacking[number], 0).tolist()
        table[number] = [int(sizes[number]) * own // sum(wanted) for own in wanted]
    lacking -= whole * table

    # Hand out the rows that rounding down has left, one at a time. Of the splits that lack rows of that class, the one
    # that lacks most overall gets the row.
    lacking_in_all = lacking.sum(axis=0)
    for number in present[permutation(derive(seed, "ties"), len(present))].tolist():
        for _ in range(sizes[number] - table[number].sum()):
            able = np.flatnonzero(lacking[number] > 0)
            split = able[np.argmax(lacking_in_all[able])]
            table[number, split] += 1
            lacking[number, split] -= whole
            lacking_in_all[split] -= whole
    return table


class RowDraw:
    """Draws a split for each row. Call it with the classes of the rows, some at a time and in ascending row order.

    ``sizes`` has the rows in each class. If ``held`` gives the earlier rows by class and split, the algorithm is
    ``ratios-2``, and otherwise ``ratios-1``.
    """

    def __init__(self, sizes: Array, weights: list[int], seed: str, held: Array | None = None) -> None:
        self._sizes = sizes
        self._seed = derive(seed, "rows")
        present = sizes > 0
        # Classes are numbered among those present, so codes that an append adds change nothing.
        self._numbers = np.cumsum(present) - 1
        # Think of the pool as sorted by class, and of each class as cut into its splits.
        if held is None:
            table = quotas(sizes[present], weights, seed)
        else:
            table = restoring_quotas(sizes, held, weights, seed)[present]
        self._bounds = np.cumsum(table.reshape(-1))
        self._firsts = np.cumsum(sizes) - sizes
        self._seen = np.zeros(len(sizes), np.int64)
        self._splits = len(weights)

    def __call__(self, classes: Array) -> Array:
        ranks = self._seen[classes] + rank_within(classes)
        self._seen += np.bincount(classes, minlength=len(self._seen))
        places = scatter(self._seed, ranks, self._sizes[classes], self._numbers[classes])
        cells = np.searchsorted(self._bounds, self._firsts[classes] + places, side="right")
        return cells % self._splits
