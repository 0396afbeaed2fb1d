"""The classes in each batch across an epoch, under three orders."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.manifest.labels import Labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.summary import sampled_scores
from zarrloader.sampling.keys import derive, scatter
from zarrloader.sampling.mixing import mixing_score
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.rowset import RowSet
from zarrloader.sampling.visits import EachBlockOnce

#: Enough batches for a steady score, however large the split is.
SCORED_BATCHES = 2000
_SHOWN_BATCHES = 120
#: Each window has to be planned in full to show any of its batches.
_MOST_WINDOWS = 12
#: Small, so that finding a split's n-th row expands few others.
_LOOKUP_BLOCK_ROWS = 64


class Strip(NamedTuple):
    name: str
    #: One row for each batch shown: its class codes, sorted.
    batches: Array
    score: float


def strips(split: SplitView, labels: Labels, batch_size: int) -> list[Strip]:
    batch_size = min(batch_size, split.rows)
    sizes = labels.sizes(split.members)
    lookup = _RowLookup(split.members)

    def by_positions(name: str, positions: Array) -> Strip:
        codes = np.stack([labels.codes[lookup.rows_at(batch)] for batch in positions])
        return _strip(name, codes, mixing_score([codes.reshape(-1)], sizes, batch_size))

    in_order = _spaced_batches(split.rows, batch_size, SCORED_BATCHES)
    shuffled = scatter(derive("report"), in_order.reshape(-1), split.rows).reshape(in_order.shape)
    epoch = split.shuffled(0)
    (score,) = sampled_scores(epoch, labels, sizes, [batch_size])
    return [
        by_positions("Store order", in_order),
        _strip("zarrloader's order", _batches_of(epoch, labels, batch_size), score),
        by_positions("A true shuffle", shuffled),
    ]


def evenly_spaced(last: int, count: int) -> Array:
    """``count`` whole numbers from 0 to ``last``. They repeat if there are too few."""
    return np.linspace(0, last, count).astype(np.int64)


def _spaced_batches(rows: int, batch_size: int, most: int) -> Array:
    """The positions of evenly spaced batches among so many rows, one batch to a row."""
    batches = rows // batch_size
    numbers = evenly_spaced(batches - 1, min(most, batches))
    return numbers[:, None] * batch_size + np.arange(batch_size)


def _batches_of(epoch: Epoch, labels: Labels, batch_size: int) -> Array:
    windows = np.unique(evenly_spaced(epoch.windows - 1, _MOST_WINDOWS)).tolist()
    codes = np.concatenate([labels.codes[epoch.window(number)] for number in windows])
    if len(codes) < batch_size:
        codes = np.resize(codes, batch_size)
    return codes[_spaced_batches(len(codes), batch_size, _SHOWN_BATCHES)]


def _strip(name: str, batches: Array, score: float) -> Strip:
    shown = batches[evenly_spaced(len(batches) - 1, min(_SHOWN_BATCHES, len(batches)))]
    return Strip(name, np.sort(shown, axis=1), score)


class _RowLookup:
    """A split's rows by their position in store order, without listing them all."""

    def __init__(self, members: RowSet) -> None:
        self._blocks = EachBlockOnce.of(members, _LOOKUP_BLOCK_ROWS)
        self._block_starts = offsets_of(self._blocks.counts)

    def rows_at(self, positions: Array) -> Array:
        owners = np.searchsorted(self._block_starts, positions, side="right") - 1
        within = positions - self._block_starts[owners]
        needed, which = np.unique(owners, return_inverse=True)
        starts_in_needed = offsets_of(self._blocks.counts[needed])
        return self._blocks.rows(needed)[starts_in_needed[which] + within]
