"""Steps that are cut by a budget of tokens. docs/format.md specifies ``tokens-1``.

A layer is as many consecutive positions as there are ranks, so each rank has one row of it. A step is whole layers.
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

#: How many epochs are cut to find a number of steps that all will do with: as many as are quick to cut.
_TRIAL_ROWS = 1 << 20
_FEWEST_TRIALS, _TELLING_TRIALS, _MOST_TRIALS = 2, 16, 32
#: Cuts of the epoch under way and of the next.
_KEPT_EPOCHS = 2


class TokenBudget(NamedTuple):
    """What one rank's batch may hold."""

    tokens: int
    rows: int
    #: Whether each row counts as the longest.
    padded: bool
    multiple: int

    @property
    def longest_row(self) -> int:
        return self.tokens // self.multiple * self.multiple


def rounded_up(length: int | Array, multiple: int) -> Array:
    return np.asarray(-(-length // multiple) * multiple)


def step_edges(lengths: Array, budget: TokenBudget, world_size: int, keeps_rest: bool) -> Array:
    """The edges of steps that each take as many layers as fit. No row is longer than the budget."""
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
    # For each layer, the most layers in a step that has it.
    for most in np.minimum(budget.rows, budget.tokens // widths).astype(np.int32).data:
        if most < room:
            room = most
        if taken >= room:
            edges.append(edges[-1] + taken)
            room, taken = most, 0
        taken += 1
    return [*edges, len(layers)] if taken else edges


def _summed_edges(layers: Array, budget: TokenBudget) -> list[int]:
    # For each layer, where a step that begins with it ends.
    ends = np.minimum(len(layers), np.arange(len(layers)) + budget.rows)
    for of_a_rank in layers.T:
        totals = offsets_of(of_a_rank)
        ends = np.minimum(ends, np.searchsorted(totals, totals[:-1] + budget.longest_row, "right") - 1)
    edges = [0]
    while edges[-1] < len(layers):
        edges.append(int(ends[edges[-1]]))
    return edges


def _with_a_row_for_each_rank(edges: Array, world_size: int) -> Array:
    """A last step that is less than a layer takes rows from the steps before it. One layer always fits."""
    latest = edges[-1] - world_size * np.arange(len(edges))[::-1]
    return np.minimum(edges, latest) if latest[0] >= 0 else edges


def _divided(edges: Array, steps: int, world_size: int) -> Array:
    """Halve the steps with the most rows until there are so many, or none can be halved."""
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
        #: Gives the length at each position of an epoch.
        self._lengths_of = lengths_of
        self._is_shuffled, self._budget, self._world_size, self._drops = is_shuffled, budget, world_size, drops
        self._lock = threading.Lock()
        self._steps: int | None = None
        self._epochs: dict[int, Array] = {}

    def edges(self, epoch: int, start: int) -> Array:
        """From a position on. If a step of the whole epoch ends there, the later ones stay as they are."""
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
        """The most that some epochs need, and a margin for the others."""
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
    """Ranks share the positions as always. ``batch_size`` is the most rows in a batch."""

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
