"""``ratios-1`` for whole groups: a greedy placement, improved by moves and swaps.

It minimises the squared distance between each split's share of every class (and of all rows) and
the split's ratio. All arithmetic is in integers, so that every machine makes the same choices.
"""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.sampling.keys import derive, permutation

_GREEDY_GROUPS = 20_000
_CANDIDATES = 256


class _Shares:
    """Each group's share of every class, with its share of all rows as a last column."""

    def __init__(self, groups: Array, classes: Array, counts: Array) -> None:
        self.width = int(classes.max()) + 2
        self.one = (1 << 29) // int(np.ceil(np.sqrt(self.width)))
        self.offsets = offsets_of(np.bincount(groups))
        self.sizes = np.add.reduceat(counts, self.offsets[:-1])
        totals = np.zeros(self.width, np.int64)
        np.add.at(totals, classes, counts)
        self.groups, self.classes = groups, classes
        self.values = counts * self.one // totals[classes]
        self.overall = self.sizes * self.one // counts.sum()

    def dense(self, groups: Array) -> Array:
        lengths = self.offsets[groups + 1] - self.offsets[groups]
        cells = expand_ranges(self.offsets[groups], lengths)
        out = np.zeros((len(groups), self.width), np.int64)
        out[np.repeat(np.arange(len(groups)), lengths), self.classes[cells]] = self.values[cells]
        out[:, -1] = self.overall[groups]
        return out

    def totals(self, places: Array, splits: int) -> Array:
        """The shares that each split holds. Groups placed at -1 count for none."""
        out = np.zeros((splits + 1, self.width), np.int64)
        np.add.at(out, (places[self.groups], self.classes), self.values)
        np.add.at(out[:, -1], places, self.overall)
        return out[:-1]


def draw_groups(groups: Array, classes: Array, counts: Array, weights: list[int], seed: str) -> Array:
    """A split for each group, from (group, class, rows) cells sorted by group and numbered without gaps."""
    shares = _Shares(groups, classes, counts)
    total = len(shares.sizes)
    targets = shares.totals(np.zeros(total, np.int64), 1) * np.array(weights)[:, None] // sum(weights)
    stratified = shares.width > 2
    tries = int(np.clip(2000 // total, 1, 24)) if stratified else 1
    best: tuple[int, Array] | None = None
    for attempt in range(tries):
        order = permutation(derive(seed, "groups", attempt), total)
        if attempt == 0 and stratified:
            order = order[np.argsort(-shares.sizes[order], kind="stable")]
        places = _place(shares, order, weights, targets)
        cost = _improve(shares, places, targets, derive(seed, "improve", attempt))
        if best is None or cost < best[0]:
            best = cost, places
    assert best is not None
    return best[1]


def _place(shares: _Shares, order: Array, weights: list[int], targets: Array) -> Array:
    """Cut the order at the ratios; where classes matter, place the first groups one by one instead."""
    places = np.full(len(order), -1)
    careful = order[: _GREEDY_GROUPS if shares.width > 2 else 0]
    rest = order[len(careful) :]
    if len(rest):
        ends = np.cumsum(shares.sizes[rest])
        bounds = np.cumsum(weights)[:-1] * ends[-1] // sum(weights)
        places[rest] = np.searchsorted(bounds, ends - (shares.sizes[rest] + 1) // 2, side="right")
    excess = shares.totals(places, len(weights)) - targets
    for group in careful.tolist():
        cells = slice(shares.offsets[group], shares.offsets[group + 1])
        columns, values = shares.classes[cells], shares.values[cells]
        # Relative to its ratio, so that small splits get their part of the early groups too.
        split = int(np.argmin((excess[:, columns] @ values + excess[:, -1] * shares.overall[group]) // weights))
        excess[split, columns] += values
        excess[split, -1] += shares.overall[group]
        places[group] = split
    for split in range(len(weights)):
        held = np.bincount(places, minlength=len(weights))
        if not held[split] and held.max() > 1:
            donors = order[places[order] == held.argmax()]
            places[donors[np.argmin(shares.sizes[donors])]] = split
    return places


def _improve(shares: _Shares, places: Array, targets: Array, seed: str) -> int:
    """Make the best move or swap among some candidates until none helps, and return the cost."""
    splits, total = len(targets), len(places)
    excess = shares.totals(places, splits) - targets
    held = np.bincount(places, minlength=splits)
    shuffled = permutation(seed, total)
    for start in range(0, min(total, 16 * _CANDIDATES), _CANDIDATES):
        groups = shuffled[start : start + _CANDIDATES]
        vectors = shares.dense(groups)
        products = vectors @ vectors.T
        squares = np.diagonal(products)
        apart = squares[:, None] + squares[None, :] - 2 * products
        for _ in range(2 * _CANDIDATES):
            home = places[groups]
            pull = vectors @ excess.T
            gain = pull - pull[np.arange(len(groups)), home][:, None]
            moves = np.where((held[home] > 1)[:, None], gain + squares[:, None], 0)
            swaps = gain[:, home] + gain[:, home].T + apart
            if min(moves.min(), swaps.min()) >= 0:
                break
            if moves.min() <= swaps.min():
                changes = [divmod(int(moves.argmin()), splits)]
            else:
                a, b = divmod(int(swaps.argmin()), len(groups))
                changes = [(a, int(home[b])), (b, int(home[a]))]
            for item, split in changes:
                excess[home[item]] -= vectors[item]
                excess[split] += vectors[item]
                held[home[item]] -= 1
                held[split] += 1
                places[groups[item]] = split
    return int((excess * excess).sum())
