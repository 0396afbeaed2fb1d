"""Lists the classes in some batches of an epoch, for the report's pictures of how well the batches are mixed.

Three orders are compared: the store's own, the loader's, and a true shuffle.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.manifest.labels import Labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.order.epochs import Epoch
from zarrloader.order.randomness import derive, scatter
from zarrloader.order.rowset import RowSet
from zarrloader.order.visits import EachBlockOnce

_SHOWN_BATCHES = 120
#: Batches are taken from at most this many windows, because a window must be planned in full to get any of its batches.
_MOST_WINDOWS = 12
#: ``_RowLookup`` lists all the rows of a block to find one of them, so its blocks are small.
_LOOKUP_BLOCK_ROWS = 64


class BatchClasses(NamedTuple):
    """The classes in the batches of the order called ``name``."""

    name: str
    #: An array of batches by rows, with the sorted class codes of each batch.
    batches: Array


def classes_by_order(split: SplitView, labels: Labels, batch_size: int) -> list[BatchClasses]:
    batch_size = min(batch_size, split.rows)
    lookup = _RowLookup(split.members)

    def codes_at(positions: Array) -> Array:
        return np.stack([labels.codes[lookup.rows_at(batch)] for batch in positions])

    in_order = _spaced_batches(split.rows, batch_size)
    shuffled = scatter(derive("report"), in_order.reshape(-1), split.rows).reshape(in_order.shape)
    orders = {
        "Store order": codes_at(in_order),
        "zarrloader's order": _batches_of(split.shuffled(0), labels, batch_size),
        "A true shuffle": codes_at(shuffled),
    }
    return [BatchClasses(name, np.sort(batches, axis=1)) for name, batches in orders.items()]


def evenly_spaced(last: int, count: int) -> Array:
    """``count`` whole numbers from 0 to ``last``. They repeat if there are too few."""
    return np.linspace(0, last, count).astype(np.int64)


def _spaced_batches(rows: int, batch_size: int) -> Array:
    """The positions of evenly spaced batches among so many rows, as an array of batches by positions."""
    batches = rows // batch_size
    numbers = evenly_spaced(batches - 1, min(_SHOWN_BATCHES, batches))
    return numbers[:, None] * batch_size + np.arange(batch_size)


def _batches_of(epoch: Epoch, labels: Labels, batch_size: int) -> Array:
    windows = np.unique(evenly_spaced(epoch.windows - 1, _MOST_WINDOWS)).tolist()
    codes = np.concatenate([labels.codes[epoch.window(number)] for number in windows])
    if len(codes) < batch_size:
        codes = np.resize(codes, batch_size)
    return codes[_spaced_batches(len(codes), batch_size)]


class _RowLookup:
    """Finds the n-th row of a split in store order, without listing all the split's rows."""

    def __init__(self, members: RowSet) -> None:
        self._blocks = EachBlockOnce.of(members, _LOOKUP_BLOCK_ROWS)
        self._block_starts = offsets_of(self._blocks.counts)

    def rows_at(self, positions: Array) -> Array:
        owners = np.searchsorted(self._block_starts, positions, side="right") - 1
        within = positions - self._block_starts[owners]
        needed, which = np.unique(owners, return_inverse=True)
        starts_in_needed = offsets_of(self._blocks.counts[needed])
        return self._blocks.rows(needed)[starts_in_needed[which] + within]
