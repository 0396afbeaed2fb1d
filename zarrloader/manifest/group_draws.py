"""Draws splits for whole groups, such as all the rows of one patient, under ``ratios-1`` and ``ratios-2``.

The groups are placed greedily, and the result is improved by moves and swaps. The cost to minimise is the squared
distance between each split's ratio and its share of every class and of all rows. All arithmetic is in integers, so that
every machine makes the same choices. A cell is the rows of one group in one class.
"""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, distinct, expand_ranges, offsets_of
from zarrloader.order.randomness import derive, permutation

# The numbers below bound the time that a draw takes. They also decide its result, so they never change.
#: At most this many groups are placed one by one. The others are cut at the ratios.
_GREEDY_GROUPS = 20_000
#: Every move and swap is weighed within a set of `_CANDIDATES` groups. The next two numbers bound the sets, and the
#: changes in each set.
_CANDIDATES = 256
_CANDIDATE_SETS = 16
_MOST_CHANGES = 2 * _CANDIDATES
#: A few groups are hard to balance and quick to place, so they get more attempts: this many placements in all.
_PLACEMENTS = 2000
_MOST_ATTEMPTS = 24
#: Shares are scaled so that a vector of ones has this length. Sums of a few products of such vectors then fit in int64.
_FULL_LENGTH = 1 << 29

_UNPLACED = -1


class _GroupShares:
    """Each group's share of every class, with its share of all rows as a last column."""

    def __init__(self, groups: Array, classes: Array, counts: Array) -> None:
        class_count = int(classes.max()) + 1
        self.stratified = class_count > 1
        self.width = class_count + 1
        # The integer that stands for a share of 1.
        one = _FULL_LENGTH // int(np.ceil(np.sqrt(self.width)))
        class_sizes = np.zeros(self.width, np.int64)
        np.add.at(class_sizes, classes, counts)
        # By cell.
        self.groups = groups
        self.classes = classes
        self.values = counts * one // class_sizes[classes]
        # By group.
        self.offsets = offsets_of(np.bincount(groups))
        self.sizes = np.add.reduceat(counts, self.offsets[:-1])
        self.overall = self.sizes * one // counts.sum()

    def dense(self, groups: Array) -> Array:
        """The shares of these groups, as a table with a line for each group."""
        lengths = self.offsets[groups + 1] - self.offsets[groups]
        cells = expand_ranges(self.offsets[groups], lengths)
        out = np.zeros((len(groups), self.width), np.int64)
        out[np.repeat(np.arange(len(groups)), lengths), self.classes[cells]] = self.values[cells]
        out[:, -1] = self.overall[groups]
        return out

    def totals(self, places: Array, splits: int) -> Array:
        """The shares that each split holds, if ``places`` has the split of each group.

        Unplaced groups count for none.
        """
        # Unplaced groups have the index -1, which is a spare last row that is then dropped.
        out = np.zeros((splits + 1, self.width), np.int64)
        np.add.at(out, (places[self.groups], self.classes), self.values)
        np.add.at(out[:, -1], places, self.overall)
        return out[:-1]

    def targets(self, weights: list[int]) -> Array:
        """The shares that each split would hold if the ratios were met exactly."""
        everything = self.totals(np.zeros(len(self.sizes), np.int64), 1)
        return everything * np.array(weights)[:, None] // sum(weights)


def draw_groups(groups: Array, classes: Array, counts: Array, weights: list[int], seed: str) -> Array:
    """The algorithm ``ratios-1``: return the number of a split for each group.

    ``groups``, ``classes`` and ``counts`` have an entry for each cell, sorted by group. Groups and classes are numbered
    without gaps.
    """
    shares = _GroupShares(groups, classes, counts)
    total = len(shares.sizes)
    targets = shares.targets(weights)
    attempts = int(np.clip(_PLACEMENTS // total, 1, _MOST_ATTEMPTS)) if shares.stratified else 1
    results = []
    for attempt in range(attempts):
        order = permutation(derive(seed, "groups", attempt), total)
        if attempt == 0 and shares.stratified:
            # Largest first leaves the small groups to even things out.
            order = order[np.argsort(-shares.sizes[order], kind="stable")]
        places = _place(shares, order, weights, targets)
        cost = _improve(shares, places, targets, derive(seed, "improve", attempt))
        results.append((cost, places))
    _, best = min(results, key=lambda result: result[0])
    return best


def restore_groups(groups: Array, classes: Array, counts: Array, held: Array, weights: list[int], seed: str) -> Array:
    """The algorithm ``ratios-2``: place new groups so that old and new rows together come closest to the ratios.

    ``held`` counts the old rows, with a line for each class and a column for each split. ``classes`` index its lines.
    """
    new_groups = int(groups.max()) + 1
    # The old rows of each split are treated as one more group, which never moves.
    splits_held, classes_held = np.nonzero(held.T)
    holders = distinct(splits_held)
    groups = np.concatenate([groups, new_groups + np.searchsorted(holders, splits_held)])
    classes = np.concatenate([classes, classes_held])
    counts = np.concatenate([counts, held[classes_held, splits_held]])
    shares = _GroupShares(groups, np.searchsorted(distinct(classes), classes), counts)

    targets = shares.targets(weights)
    places = np.concatenate([np.full(new_groups, _UNPLACED), holders])
    order = permutation(derive(seed, "groups"), new_groups)
    greedy, rest = order[:_GREEDY_GROUPS], order[_GREEDY_GROUPS:]
    if len(rest):
        places[rest] = _cut_at_ratios(shares.sizes[rest], weights)
    _place_greedily(shares, greedy, places, weights, targets)
    _improve(shares, places, targets, derive(seed, "improve"), movable=new_groups)
    return places[:new_groups]


def _place(shares: _GroupShares, order: Array, weights: list[int], targets: Array) -> Array:
    """A first placement of the groups in ``order``. If classes matter, the first groups are placed greedily."""
    places = np.full(len(order), _UNPLACED)
    greedy_count = _GREEDY_GROUPS if shares.stratified else 0
    greedy, rest = order[:greedy_count], order[greedy_count:]
    if len(rest):
        places[rest] = _cut_at_ratios(shares.sizes[rest], weights)
    _place_greedily(shares, greedy, places, weights, targets)
    _fill_empty_splits(shares, order, places, len(weights))
    return places


def _cut_at_ratios(sizes: Array, weights: list[int]) -> Array:
    """Lay groups end to end, and give each to the split in which its middle falls."""
    ends = np.cumsum(sizes)
    middles = ends - (sizes + 1) // 2
    bounds = np.cumsum(weights)[:-1] * ends[-1] // sum(weights)
    return np.searchsorted(bounds, middles, side="right")


def _place_greedily(shares: _GroupShares, groups: Array, places: Array, weights: list[int], targets: Array) -> None:
    """Give each group in turn to the split that most lacks what the group holds."""
    excess = shares.totals(places, len(weights)) - targets
    for group in groups.tolist():
        cells = slice(shares.offsets[group], shares.offsets[group + 1])
        columns, values = shares.classes[cells], shares.values[cells]
        overlap = excess[:, columns] @ values + excess[:, -1] * shares.overall[group]
        # Divide by each split's weight, so that small splits get their part of the early groups too.
        split = int(np.argmin(overlap // weights))
        excess[split, columns] += values
        excess[split, -1] += shares.overall[group]
        places[group] = split


def _fill_empty_splits(shares: _GroupShares, order: Array, places: Array, splits: int) -> None:
    """Give each empty split the smallest group of the split that has the most groups."""
    for split in range(splits):
        held = np.bincount(places, minlength=splits)
        if held[split] == 0 and held.max() > 1:
            donors = order[places[order] == held.argmax()]
            smallest = donors[np.argmin(shares.sizes[donors])]
            places[smallest] = split


def _improve(shares: _GroupShares, places: Array, targets: Array, seed: str, movable: int | None = None) -> int:
    """Change ``places`` by the best move or swap among some candidates until none helps, and return the cost.

    With ``movable``, only the first ``movable`` groups may move, and a split may be left without any of them.
    """
    splits, total = len(targets), movable or len(places)
    excess = shares.totals(places, splits) - targets
    held = np.bincount(places, minlength=splits) + (movable is not None)
    shuffled = permutation(seed, total)
    for start in range(0, min(total, _CANDIDATE_SETS * _CANDIDATES), _CANDIDATES):
        groups = shuffled[start : start + _CANDIDATES]
        candidates = _MoveCandidates(shares.dense(groups))
        for _ in range(_MOST_CHANGES):
            homes = places[groups]
            moves = candidates.best_change(homes, excess, held)
            if not moves:
                break
            for candidate, split in moves:
                home = homes[candidate]
                excess[home] -= candidates.vectors[candidate]
                excess[split] += candidates.vectors[candidate]
                held[home] -= 1
                held[split] += 1
                places[groups[candidate]] = split
    return int((excess * excess).sum())


class _MoveCandidates:
    """Some groups' shares, and what moving or swapping them would do to the cost.

    Moving a vector v from split a to split b changes the cost by twice v . (excess[b] - excess[a]) + v . v.
    A swap moves the difference of two vectors.
    """

    def __init__(self, vectors: Array) -> None:
        self.vectors = vectors
        products = vectors @ vectors.T
        self._squares = np.diagonal(products)
        self._squared_distances = self._squares[:, None] + self._squares[None, :] - 2 * products

    def best_change(self, homes: Array, excess: Array, held: Array) -> list[tuple[int, int]]:
        """Pairs of a candidate and its new split: one for a move, two for a swap, and none if nothing helps."""
        pull = self.vectors @ excess.T
        pull_at_home = pull[np.arange(len(homes)), homes]
        slope = pull - pull_at_home[:, None]
        may_leave = held[homes] > 1  # no split is left without a group
        move_costs = np.where(may_leave[:, None], slope + self._squares[:, None], 0)
        swap_costs = slope[:, homes] + slope[:, homes].T + self._squared_distances
        best_move, best_swap = move_costs.min(), swap_costs.min()
        if min(best_move, best_swap) >= 0:
            return []
        if best_move <= best_swap:
            candidate, split = divmod(int(move_costs.argmin()), len(excess))
            return [(candidate, split)]
        first, second = divmod(int(swap_costs.argmin()), len(homes))
        return [(first, int(homes[second])), (second, int(homes[first]))]
