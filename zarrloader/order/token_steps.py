"""Steps whose size follows from ``max_tokens``. docs/format.md specifies the algorithm, ``tokens-1``.

A layer is as many consecutive positions as there are ranks, so each rank has one row of it. A step consists of whole
layers. The edges of steps are the positions at which they begin and end.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.order.steps import Steps

#: To find a number of steps that suffices for every epoch, some epochs are cut on trial: as many as add up to this many
#: rows. With fewer than `_TELLING_TRIALS`, the margin comes from a formula and not from the trials' spread.
_TRIAL_ROWS = 1 << 20
_FEWEST_TRIALS, _TELLING_TRIALS, _MOST_TRIALS = 2, 16, 32
#: The edges of the current epoch and of the next are cached.
_KEPT_EPOCHS = 2


class TokenBudget(NamedTuple):
    """What one rank's batch may hold."""

    tokens: int
    rows: int
    #: Whether rows are padded, so that each costs as many tokens as the longest of its batch.
    padded: bool
    #: The loader's `pad_multiple`.
    multiple: int

    @property
    def longest_row(self) -> int:
        return self.tokens // self.multiple * self.multiple


def rounded_up(length: int | Array, multiple: int) -> Array:
    return np.asarray(-(-length // multiple) * multiple)


def step_edges(lengths: Array, budget: TokenBudget, world_size: int, keeps_rest: bool) -> Array:
    """The edges of steps that each take as many layers as fit the budget. No single row may exceed the budget."""
    count = len(lengths) if keeps_rest else len(lengths) // world_size * world_size
    layers = np.pad(lengths[:count], (0, -count % world_size)).reshape(-1, world_size)
    edges = _padded_edges(layers, budget) if budget.padded else _summed_edges(layers, budget)
    positions = np.minimum(count, np.array(edges, np.int64) * world_size)
    return _with_a_row_for_each_rank(positions, world_size)


def _padded_edges(layers: Array, budget: TokenBudget) -> list[int]:
    widths = np.maximum(1, rounded_up(layers.max(axis=1, initial=0).astype(np.int64), budget.multiple))
    edges = [0]
    room = budget.rows
    taken = 0
    # `most` is the largest number of layers that a step can have if it includes this layer.
    for most in np.minimum(budget.rows, budget.tokens // widths).astype(np.int32).data:
        if most < room:
            room = most
        if taken >= room:
            edges.append(edges[-1] + taken)
            room, taken = most, 0
        taken += 1
    return [*edges, len(layers)] if taken else edges


def _summed_edges(layers: Array, budget: TokenBudget) -> list[int]:
    # For each layer: if a step began with that layer, the layer before which the step would end.
    ends = np.minimum(len(layers), np.arange(len(layers)) + budget.rows)
    for of_a_rank in layers.T:
        totals = offsets_of(of_a_rank)
        ends = np.minimum(ends, np.searchsorted(totals, totals[:-1] + budget.longest_row, "right") - 1)
    edges = [0]
    while edges[-1] < len(layers):
        edges.append(int(ends[edges[-1]]))
    return edges


def _with_a_row_for_each_rank(edges: Array, world_size: int) -> Array:
    """If the last step has less than one layer, move rows into it from the steps before. One layer always fits."""
    latest = edges[-1] - world_size * np.arange(len(edges))[::-1]
    return np.minimum(edges, latest) if latest[0] >= 0 else edges


def _divided(edges: Array, steps: int, world_size: int) -> Array:
    """Halve the steps with the most rows until there are ``steps`` steps, or until none can be halved."""
    while (lacking := steps + 1 - len(edges)) > 0:
        layers = np.diff(edges) // world_size
        chosen = np.argsort(-layers, kind="stable")[:lacking]
        chosen = chosen[layers[chosen] > 1]
        if not len(chosen):
            break
        edges = np.sort(np.concatenate([edges, edges[chosen] + layers[chosen] // 2 * world_size]))
    return edges


class TokenCutter:
    """Cuts every epoch into the same number of steps, because trainers ask for that number only once."""

    def __init__(
        self, lengths_of: Callable[[int], Array], is_shuffled: bool, budget: TokenBudget, world_size: int, drops: bool
    ) -> None:
        #: Given an epoch's number, this returns the length of the sample at each position.
        self._lengths_of = lengths_of
        self._is_shuffled, self._budget, self._world_size, self._drops = is_shuffled, budget, world_size, drops
        self._lock = threading.Lock()
        self._steps: int | None = None
        self._epochs: dict[int, Array] = {}

    def edges(self, epoch: int, start: int) -> Array:
        """The edges from the position ``start`` on.

        If a step of the whole epoch ends there, the later steps are kept.
        """
        whole = self._whole(epoch if self._is_shuffled else 0)
        step = int(np.searchsorted(whole, start))
        if step < len(whole) and whole[step] == start:
            return whole[step:]
        return start + self._cut(self._lengths_of(epoch)[start:])

    def _cut(self, lengths: Array) -> Array:
        return step_edges(lengths, self._budget, self._world_size, keeps_rest=not self._drops)

    def _whole(self, epoch: int) -> Array:
        with self._lock:
            if epoch not in self._epochs:
                if self._steps is None:
                    self._steps = self._enough_steps() if self._is_shuffled else 0
                edges = _divided(self._cut(self._lengths_of(epoch)), self._steps, self._world_size)
                self._epochs = dict([*self._epochs.items(), (epoch, edges)][-_KEPT_EPOCHS:])
            return self._epochs[epoch]

    def _enough_steps(self) -> int:
        """The most steps that any of the trial epochs needs, plus a margin for the other epochs."""
        first = self._lengths_of(0)
        counts = [len(self._cut(first)) - 1]
        if first.min() == first.max():
            return counts[0]
        trials = min(_MOST_TRIALS, max(_FEWEST_TRIALS, _TRIAL_ROWS // len(first)))
        counts += [len(self._cut(self._lengths_of(epoch))) - 1 for epoch in range(1, trials)]
        most = max(counts)
        if trials < _TELLING_TRIALS:
            return most + 3 * math.isqrt(most) // 2
        return most + (most - min(counts)) // 2 + (most > 1)


@dataclass(frozen=True, kw_only=True)
class TokenSteps(Steps):
    """Steps that end where the token budget is used up. Here ``batch_size`` is the most rows that a batch may have."""

    cutter: TokenCutter = field(repr=False)

    @cached_property
    def _edges(self) -> Array:
        return self.cutter.edges(self.epoch, self.start)

    @cached_property
    def count(self) -> int:
        return len(self._edges) - 1

    @property
    def empty_batches(self) -> int:
        if self.last != "keep" or self.count == 0:
            return 0
        return max(0, self.world_size - int(self._edges[-1] - self._edges[-2]))

    @cached_property
    def stop(self) -> int:
        return int(self._edges[-1])

    def position(self, done: int) -> int:
        return self.total if done >= self.count else int(self._edges[done])

    def edge(self, step: int) -> int:
        return self.own_before(self.position(step))

    def sizes(self, first: int, stop: int) -> list[int]:
        own = (self._edges[first : stop + 1] - self.rank - 1) // self.world_size
        return np.diff(own).tolist()
