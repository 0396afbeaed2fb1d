"""Which source gives which of its samples at each position of a mix. docs/format.md specifies ``mix-1`` and ``mix-2``.

A source's samples are known here by their turn: how many it has given before, over all its epochs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zarrloader.arrays import Array, offsets_of
from zarrloader.order.epochs import Epoch
from zarrloader.order.randomness import derive, permutation, raw_keys, sort_order

MIX_1, MIX_2 = "mix-1", "mix-2"
#: An id in a mix has the source's number in so many low bits, and the turn above them.
_SOURCE_BITS = 8
MOST_SOURCES = 1 << _SOURCE_BITS
#: A source that joined in the middle of a run has no epoch for the positions before that. If the mix is sent back
#: there, the source counts down from here.
_EPOCHS = 1 << 62

# The numbers below decide the order, so they never change.
#: So many consecutive positions have every source's share. Within them the sources come in a random order, since
#: taking turns would give some ranks the rows of one source alone.
_ROUND = 16
#: The positions whose random numbers are drawn at a time in ``mix-1``, and the most that a window has.
STRETCH = 1 << 16
#: A layer has one position of each lane. After so many layers, every lane has had the same sources.
LAYERS_IN_CYCLE = 48
#: Weights that are not counts of rows become whole numbers that add up to about this.
_WHOLE_WEIGHT = 1 << 40


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    shares = [weight / max(weights) for weight in weights]
    return tuple(round(share * (_WHOLE_WEIGHT // len(shares))) for share in shares)


def sources_and_turns(ids: Array) -> tuple[Array, Array]:
    return ids & (MOST_SOURCES - 1), ids >> _SOURCE_BITS


def _shared_out(weights: Sequence[int], totals: Sequence[int] | Array) -> Array:
    """For each source, how many it has of so many positions. The totals are ascending and close together."""
    shares = np.zeros((len(weights), len(totals)), np.int64)
    left, left_weight = np.asarray(totals), sum(weights)
    for source, weight in enumerate(weights):
        if weight:
            # Rounded to the nearest. The large product is Python's, which cannot overflow.
            base, rest = divmod(2 * int(left[0]) * weight + left_weight, 2 * left_weight)
            shares[source] = base + (rest + 2 * (left - left[0]) * weight) // (2 * left_weight)
            left, left_weight = left - shares[source], left_weight - weight
    return shares


@lru_cache(2)  # a window may be a part of a stretch
def _sources_in_stretch(weights: tuple[int, ...], first: int, size: int, seed: str) -> Array:
    edges = np.append(np.arange(0, size, _ROUND), size)
    rounds, sources = len(edges) - 1, len(weights)
    counts = np.diff(_shared_out(weights, first + edges))
    # A short last round is filled up with a number that is no source's.
    in_turn = np.full(rounds * _ROUND, sources, np.min_scalar_type(sources))
    in_turn[:size] = np.tile(np.arange(sources, dtype=in_turn.dtype), rounds).repeat(counts.T.reshape(-1))
    keys = raw_keys(seed, len(in_turn)).reshape(rounds, _ROUND)
    mixed = in_turn.take((sort_order(keys) + edges[:-1, None]).reshape(-1))
    return mixed if size == len(mixed) else mixed[mixed < sources]


@dataclass(frozen=True)
class Interleaving:
    """With one lane this is ``mix-1``, and otherwise ``mix-2``."""

    weights: tuple[int, ...]
    #: The samples in an epoch of each source, and the positions in an epoch of the mix.
    sizes: tuple[int, ...]
    size: int
    seed: int
    lanes: int = 1
    window: int = STRETCH
    #: At multiples of this, the positions so far hold all of each source's turns up to some turn.
    unit: int = 1
    #: How many more samples each source has given than these weights would have taken from the start.
    leads: tuple[int, ...] = ()
    #: The sources that a saved mix had, in its order, on which the sharing out depends. By default it is all of them.
    listed: tuple[int, ...] = ()

    @property
    def sources(self) -> list[int]:
        return list(self.listed or range(len(self.weights)))

    def is_like(self, other: Interleaving) -> bool:
        """Whether the two have the same sources with the same shares."""
        ours, theirs = ([Fraction(own, sum(each.weights)) for own in each.weights] for each in (self, other))
        return ours == theirs and len(self.sources) == len(other.sources)

    @property
    def last_unit(self) -> int:
        """Where the last unit begins. It is long enough to have all that is left over after the whole layers."""
        most_left_over = 1 if self.lanes == 1 else len(self.sources) * self.lanes
        return max(0, self.size - most_left_over) // self.unit * self.unit

    def unit_around(self, position: int) -> tuple[int, int]:
        """Where the unit that has a position starts and stops. Both are the position if it lies between two."""
        start = min(position // self.unit * self.unit, self.last_unit)
        if position in (start, self.size):
            return position, position
        return start, self.size if start == self.last_unit else start + self.unit

    def turns_at(self, epoch: int, position: int) -> Array:
        """How many samples each source has given before a position that lies between two units."""
        if position == self.size:
            epoch, position = epoch + 1, 0
        if self.lanes > 1:
            own = self._due(epoch * self.size)
            own += _shared_out(self._layers(epoch), [position // self.lanes])[:, 0] * self.lanes
        else:
            start = position // STRETCH * STRETCH
            own = self._due(epoch * self.size + start)
            own += np.bincount(self._stretch(epoch, start)[: position - start], minlength=len(own))
        turns = np.zeros(len(self.weights), np.int64) + (self.leads or 0)
        turns[self.sources] += own
        return turns

    def going_on(self, epoch: int, position: int, turns: Sequence[int]) -> Interleaving:
        """The same, where the sources have given so many samples before a position."""
        leads = np.array(turns) - replace(self, leads=()).turns_at(epoch, position)
        return replace(self, leads=tuple(leads.tolist()))

    def ids(self, epoch: int, start: int, stop: int) -> Array:
        """For whole units that lie within one window."""
        firsts = self.turns_at(epoch, start)
        if self.lanes == 1:
            return self._ids(self._stretch(epoch, start)[start % STRETCH :][: stop - start], firsts)
        layers, stops = self._layers(epoch), self.turns_at(epoch, stop)
        first, last = start // self.lanes, min(stop // self.lanes, sum(layers))
        ids = self._ids(self._sources_in_layers(epoch, layers, first, last), firsts, self.lanes)
        if stop == self.size:
            left_over, before_rest = self._due_in(epoch) % self.lanes, stops.copy()
            before_rest[self.sources] -= left_over
            rest = np.arange(len(left_over)).repeat(left_over)
            ids = np.append(ids, self._ids(rest[permutation(derive(self.seed, epoch, "rest"), len(rest))], before_rest))
        self._finish_epochs_first(ids, firsts, stops)
        return ids

    # From here on, a source's number is its place in `sources`.

    def _ids(self, sources: Array, firsts: Array, lanes: int = 1) -> Array:
        """Each position takes the next turn of its source in its lane. ``firsts`` are the sources' first turns."""
        numbers = np.array(self.sources)[:, None]
        groups = sources.astype(np.min_scalar_type(numbers.size * lanes)).reshape(-1, lanes) * lanes
        groups = (groups + np.arange(lanes, dtype=groups.dtype)).reshape(-1)
        counts = np.bincount(groups, minlength=numbers.size * lanes)
        step = lanes << _SOURCE_BITS
        first_ids = (((firsts[numbers] + np.arange(lanes)) << _SOURCE_BITS) + numbers).reshape(-1)
        in_groups = (first_ids - offsets_of(counts)[:-1] * step).repeat(counts) + np.arange(0, len(groups) * step, step)
        ids = np.empty(len(groups), np.int64)
        ids[np.argsort(groups, kind="stable")] = in_groups
        return ids

    @property
    def _listed_weights(self) -> tuple[int, ...]:
        return tuple(self.weights[source] for source in self.sources)

    def _due(self, positions: int) -> Array:
        return _shared_out(self._listed_weights, [positions])[:, 0]

    def _due_in(self, epoch: int) -> Array:
        return self._due((epoch + 1) * self.size) - self._due(epoch * self.size)

    def _stretch(self, epoch: int, position: int) -> Array:
        number = position // STRETCH
        size, seed = min(STRETCH, self.size - number * STRETCH), derive(str(self.seed), epoch, number)
        return _sources_in_stretch(self._listed_weights, epoch * self.size + number * STRETCH, size, seed)

    def _layers(self, epoch: int) -> list[int]:
        """How many whole layers of the epoch each source fills."""
        return list((self._due_in(epoch) // self.lanes).tolist())

    def _sources_in_layers(self, epoch: int, layers: list[int], first: int, stop: int) -> Array:
        """The sources take turns evenly along a cycle, and each lane enters that cycle at a place of its own."""
        in_turn = np.diff(_shared_out(layers, np.arange(first, stop + 1))).argmax(axis=0).astype(np.uint8)
        cycles, rounds = -(-len(in_turn) // LAYERS_IN_CYCLE), -(-self.lanes // _ROUND)
        seed, skipped = derive(self.seed, epoch, "lanes"), first // LAYERS_IN_CYCLE * rounds * _ROUND
        keys = raw_keys(seed, cycles * rounds * _ROUND, skipped).reshape(cycles, rounds, _ROUND)
        entries = (sort_order(keys) + _ROUND * np.arange(rounds)[:, None]).reshape(cycles, rounds * _ROUND)
        entries = entries[entries < self.lanes].reshape(cycles, self.lanes)
        starts = np.arange(cycles)[:, None] * LAYERS_IN_CYCLE
        lengths = np.minimum(LAYERS_IN_CYCLE, len(in_turn) - starts)
        twice_round = in_turn[starts + np.arange(2 * LAYERS_IN_CYCLE) % lengths]
        by_lane = sliding_window_view(twice_round, LAYERS_IN_CYCLE, axis=1)[
            np.arange(cycles)[:, None], entries % lengths
        ]
        return by_lane.transpose(0, 2, 1).reshape(-1)[: len(in_turn) * self.lanes]

    def _finish_epochs_first(self, ids: Array, firsts: Array, stops: Array) -> None:
        """Lanes are a little out of step, but no sample may come again before its source has given all the others."""
        sizes = np.array(self.sizes)
        for source in np.flatnonzero(firsts // sizes < (stops - 1) // sizes):
            sources, turns = sources_and_turns(ids)
            own = np.flatnonzero(sources == source)
            epochs = turns[own] // sizes[source]
            early_or_late = own[epochs != np.sort(epochs)]
            ids[early_or_late] = np.sort(ids[early_or_late])


class MixedEpoch(Epoch):
    """A run that resumes with other weights keeps its ``earlier`` interleaving up to the position ``change``."""

    def __init__(self, plan: Interleaving, epoch: int, earlier: Interleaving | None = None, change: int = 0) -> None:
        self._plan, self._epoch, self._earlier, self._change = plan, epoch, earlier, change
        self.size, self.windows = plan.size, plan.last_unit // plan.window + 1

    def bounds(self, number: int) -> tuple[int, int]:
        return number * self._plan.window, self.size if number == self.windows - 1 else (number + 1) * self._plan.window

    def window_at(self, position: int) -> int:
        return min(position // self._plan.window, self.windows - 1) if position < self.size else self.windows

    def window(self, number: int) -> Array:
        start, stop = self.bounds(number)
        if self._earlier is None or self._change <= start:
            return self._plan.ids(self._epoch, start, stop)
        ids = self._earlier.ids(self._epoch, start, min(stop, self._change))
        return np.concatenate([ids, self._plan.ids(self._epoch, self._change, stop)]) if self._change < stop else ids


class SourceCursor:
    """Finds a source's samples by their turns. It keeps one window, so it is quick for turns that ascend."""

    def __init__(self, epochs: Callable[[int], Epoch], size: int) -> None:
        self._epochs, self._size = lru_cache(1)(epochs), size
        self._window = 0, np.zeros(0, np.int64)

    def parts(self, turns: Array, places: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each of the source's windows that has some of the turns: its first turn, their ids, and their places."""
        while len(turns):
            (first, ids), earliest = self._window, int(turns.min())
            if not 0 <= earliest - first < len(ids):
                number, position = divmod(earliest, self._size)
                epoch = self._epochs(number % _EPOCHS)
                window = epoch.window_at(position)
                first, ids = self._window = number * self._size + epoch.bounds(window)[0], epoch.window(window)
            if turns.max() < first + len(ids):
                yield first, ids.take(turns - first), places
                return
            inside = turns < first + len(ids)
            yield first, ids[turns[inside] - first], places[inside]
            turns, places = turns[~inside], places[~inside]


def turns_of(source: int, ids: Array) -> tuple[Array, Array]:
    """A source's turns among some ids of a mix, and the place of each."""
    places = np.flatnonzero(ids & (MOST_SOURCES - 1) == source)
    return ids[places] >> _SOURCE_BITS, places
