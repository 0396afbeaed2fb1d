"""``mix-1``: which source gives the row at each position of a mix. docs/format.md specifies it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from zarrloader.arrays import Array
from zarrloader.sampling.keys import derive, raw_keys, sort_order
from zarrloader.sampling.order import Epoch

ALGORITHM = "mix-1"
# The numbers below decide the order, so they never change.
#: After each round of positions, every source has given its share. Within it they come in a random order, since
#: taking turns would give some ranks the rows of one source alone.
_ROUND = 16
#: The positions that are planned at a time.
STRETCH = 1 << 16
#: Weights that are not counts of rows become whole numbers that add up to about this.
_WHOLE_WEIGHT = 1 << 40

#: Each source's reader looks ahead through the same stretches.
_KEPT_STRETCHES = 384


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    shares = [weight / max(weights) for weight in weights]
    return tuple(round(share * (_WHOLE_WEIGHT // len(shares))) for share in shares)


class Interleaving:
    def __init__(self, weights: Sequence[int], epoch_rows: int, seed: str) -> None:
        self._weights = weights
        self.shares = [weight / sum(weights) for weight in weights]
        self.epoch_rows = epoch_rows
        self._seed = seed
        self.sources_in = lru_cache(_KEPT_STRETCHES)(self._sources_in)

    def _shared_out(self, totals: Array) -> Array:
        """For each source, how many it has of so many positions. The totals are ascending and close together."""
        shares = np.zeros((len(self._weights), len(totals)), np.int64)
        left, left_weight = totals, sum(self._weights)
        for source, weight in enumerate(self._weights):
            if weight:
                # Rounded to the nearest. The large product is Python's, which cannot overflow.
                base, rest = divmod(2 * int(left[0]) * weight + left_weight, 2 * left_weight)
                shares[source] = base + (rest + 2 * (left - left[0]) * weight) // (2 * left_weight)
                left, left_weight = left - shares[source], left_weight - weight
        return shares

    def _sources_in(self, epoch: int, stretch: int) -> Array:
        sources = len(self._weights)
        size = min(STRETCH, self.epoch_rows - stretch * STRETCH)
        edges = np.append(np.arange(0, size, _ROUND), size)
        rounds = len(edges) - 1
        counts = np.diff(self._shared_out(epoch * self.epoch_rows + stretch * STRETCH + edges))
        # A short last round is filled up with a number that is no source's.
        in_turn = np.full(rounds * _ROUND, sources, np.min_scalar_type(sources))
        in_turn[:size] = np.tile(np.arange(sources, dtype=in_turn.dtype), rounds).repeat(counts.T.reshape(-1))
        keys = raw_keys(derive(self._seed, epoch, stretch), len(in_turn)).reshape(rounds, _ROUND)
        mixed = in_turn.take((sort_order(keys) + edges[:-1, None]).reshape(-1))
        return mixed if size == len(mixed) else mixed[mixed < sources]

    def given_before(self, epoch: int, position: int) -> Array:
        """How many rows each source has given before a position, over all epochs."""
        stretch, within = divmod(position, STRETCH)
        given = self._shared_out(np.array([epoch * self.epoch_rows + stretch * STRETCH]))[:, 0]
        if within:
            given += np.bincount(self.sources_in(epoch, stretch)[:within], minlength=len(given))
        return given


class Sources(Epoch):
    """In place of a row, each position has the number of its source. A window is a stretch."""

    def __init__(self, interleaving: Interleaving, epoch: int) -> None:
        self._interleaving = interleaving
        self._epoch = epoch
        self.size = interleaving.epoch_rows
        self.windows = -(-self.size // STRETCH)

    def bounds(self, number: int) -> tuple[int, int]:
        return number * STRETCH, min(self.size, (number + 1) * STRETCH)

    def window_at(self, position: int) -> int:
        return position // STRETCH if position < self.size else self.windows

    def window(self, number: int) -> Array:
        return self._interleaving.sources_in(self._epoch, number)


class Turns(Sources):
    """Each position of one source has how many rows that has given before, and the others have -1."""

    def __init__(self, interleaving: Interleaving, epoch: int, source: int) -> None:
        super().__init__(interleaving, epoch)
        self._source = source

    def window(self, number: int) -> Array:
        sources = super().window(number)
        places = np.flatnonzero(sources == self._source)
        first = self._interleaving.given_before(self._epoch, number * STRETCH)[self._source]
        turns = np.full(len(sources), -1, np.int64)
        turns[places] = np.arange(first, first + len(places))
        return turns
