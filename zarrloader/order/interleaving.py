"""Decides which source supplies each position of a mix, and with which of its samples.

``MixedOrder`` calls it, and docs/format.md specifies the algorithms ``mix-1`` and ``mix-2``. A sample is identified
here by its turn: the number of samples that its source has supplied before it, over all the source's epochs. A layer is
one position of each lane.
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
#: An id in a mix has the source's number in this many low bits, and the turn in the bits above.
_SOURCE_BITS = 8
MOST_SOURCES = 1 << _SOURCE_BITS
#: A source that joined in the middle of a run has negative turns for the positions before that. If the mix is sent back
#: there, the source's epoch numbers wrap around at this number.
_EPOCHS = 1 << 62

# The numbers below decide the order, so they never change.
#: Every round of this many positions has each source's share. Within a round the sources come in random order, because
#: a fixed rotation would give some ranks the rows of only one source.
_ROUND = 16
#: `mix-1` draws its random numbers for this many positions at a time. It is also the largest window of a mix.
STRETCH = 1 << 16
#: After a cycle of this many layers, every lane has had the same number of samples from each source.
LAYERS_IN_CYCLE = 48
#: Weights that are not counts of rows become whole numbers that add up to about this.
_WHOLE_WEIGHT = 1 << 40


def integer_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """Integers in the proportions of the weights, so that the order does not depend on floating-point rounding."""
    shares = [weight / max(weights) for weight in weights]
    return tuple(round(share * (_WHOLE_WEIGHT // len(shares))) for share in shares)


def sources_and_turns(ids: Array) -> tuple[Array, Array]:
    """Take the ids of a mix apart."""
    return ids & (MOST_SOURCES - 1), ids >> _SOURCE_BITS


def _shared_out(weights: Sequence[int], totals: Sequence[int] | Array) -> Array:
    """A table by source and total: how many of the first ``total`` positions the source fills.

    The totals must be ascending and close together, or the arithmetic in int64 would overflow.
    """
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
    """For ``mix-1``: the source of each of ``size`` positions, from the position ``first`` on."""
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
    """All that decides the order of a mix. With one lane the algorithm is ``mix-1``, and otherwise ``mix-2``."""

    weights: tuple[int, ...]
    #: `sizes` has the number of samples in an epoch of each source, and `size` the number in an epoch of the mix.
    sizes: tuple[int, ...]
    size: int
    seed: int
    lanes: int = 1
    window: int = STRETCH
    #: Within a unit of this many positions, a source's turns may come out of order. Between two units, each source has
    #: supplied exactly its first turns, so one count for each source describes the place.
    unit: int = 1
    #: By source: how many more samples it has supplied than these weights would have taken since the start. It is zero
    #: unless a run resumed with other weights or sources.
    leads: tuple[int, ...] = ()
    #: The numbers of the sources that a saved mix had, in that mix's order, because rounding depends on the order. If
    #: it is empty, all sources count.
    listed: tuple[int, ...] = ()

    @property
    def sources(self) -> list[int]:
        return list(self.listed or range(len(self.weights)))

    def is_like(self, other: Interleaving) -> bool:
        """Whether two interleavings have the same sources with the same shares."""
        ours, theirs = ([Fraction(own, sum(each.weights)) for own in each.weights] for each in (self, other))
        return ours == theirs and len(self.sources) == len(other.sources)

    @property
    def last_unit(self) -> int:
        """The position at which the last unit begins.

        That unit also takes the positions left after the whole layers.
        """
        most_left_over = 1 if self.lanes == 1 else len(self.sources) * self.lanes
        return max(0, self.size - most_left_over) // self.unit * self.unit

    def unit_around(self, position: int) -> tuple[int, int]:
        """The start and stop of the unit that holds a position. Between two units, both are the position itself."""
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

    def continued_from(self, epoch: int, position: int, turns: Sequence[int]) -> Interleaving:
        """A copy that continues from a position at which the sources have supplied ``turns`` samples."""
        leads = np.array(turns) - replace(self, leads=()).turns_at(epoch, position)
        return replace(self, leads=tuple(leads.tolist()))

    def ids(self, epoch: int, start: int, stop: int) -> Array:
        """The ids at the positions from ``start`` to ``stop``, which must be whole units within one window."""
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

    # In the methods below, a source's number is its index in `sources`.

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
        """How many of the mix's first ``positions`` each source fills, counted over all epochs."""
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
        """The source at each position of some layers.

        The sources alternate evenly along a cycle of layers, and each lane enters that cycle at a random place.
        """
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
        """Reorder ``ids`` in place, so that a source finishes one of its epochs before it begins the next.

        Lanes are a little out of step, so a sample could otherwise come again before all the others had come once.
        """
        sizes = np.array(self.sizes)
        for source in np.flatnonzero(firsts // sizes < (stops - 1) // sizes):
            sources, turns = sources_and_turns(ids)
            own = np.flatnonzero(sources == source)
            epochs = turns[own] // sizes[source]
            early_or_late = own[epochs != np.sort(epochs)]
            ids[early_or_late] = np.sort(ids[early_or_late])


class MixedEpoch(Epoch):
    """One epoch of a mix. After a resume with other weights, ``earlier`` holds up to the position ``change``."""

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
    """Looks up a source's samples by their turns. It caches one window, so it is quick while the turns ascend."""

    def __init__(self, epochs: Callable[[int], Epoch], size: int) -> None:
        self._epochs, self._size = lru_cache(1)(epochs), size
        self._window = 0, np.zeros(0, np.int64)

    def parts(self, turns: Array, places: Array) -> Iterator[tuple[int, Array, Array]]:
        """Look up ``turns``, grouped by the source's own windows.

        For each window, yield its first turn, the ids of the wanted samples in it, and their entries of ``places``.
        """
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
    """The turns of those ids of a mix that belong to one source, and their indices in ``ids``."""
    places = np.flatnonzero(ids & (MOST_SOURCES - 1) == source)
    return ids[places] >> _SOURCE_BITS, places
