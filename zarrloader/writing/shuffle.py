"""Shuffles more rows than fit in memory, for ``--shuffle``, in two steps.

The new order is divided into piles, which are ranges of rows that fit in memory. First, ``ScatterTask``s read the
stream and sort its rows by pile, into pieces. Then a ``ShuffledPortion`` gathers one pile at a time from all those
pieces, and puts it in order.

A row's new position depends only on the seed. The memory budget and the number of workers set the size of the piles,
but cannot change the result.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of, power_of_two, spans
from zarrloader.order.randomness import derive, scatter
from zarrloader.rows import Dense
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.staging import PIECES
from zarrloader.writing.pieces import damaged_piece, decode_frame, encode_frame
from zarrloader.writing.row_tasks import WorkUnit
from zarrloader.writing.stream import SLAB_BYTES, Portion, Slab, SlabCutter, StoredField, join_slabs

_INT = np.dtype(np.int64)
#: The key under which a slab carries each row's new position in the store. No field can have this name.
_DESTINATION = ""
_MOST_PILE_BYTES = 512 << 20
#: Up to this many copies of a pile are in memory while it is joined, sorted and encoded.
_COPIES = 4
#: The extra memory for each row: its new position, its index in the sort, and temporary arrays.
_BOOKKEEPING_BYTES = 64


def pile_rows(task_bytes: int, row_bytes: float) -> int:
    return power_of_two(min(_MOST_PILE_BYTES, task_bytes / _COPIES) / (_BOOKKEEPING_BYTES + row_bytes))


@dataclass(frozen=True)
class Shuffle:
    """Gives each row its new position. A row stays between the two ``bounds`` that it is between.

    A new pile begins at each multiple of ``pile_rows``.
    """

    seed: int
    bounds: tuple[int, ...]
    pile_rows: int

    def destinations(self, start: int, stop: int) -> Array:
        rows, bounds = np.arange(start, stop), np.array(self.bounds)
        run = np.searchsorted(bounds, rows, side="right") - 1
        seed = derive("shuffle-1", self.seed, self.bounds[0])
        return bounds[run] + scatter(seed, rows - bounds[run], np.diff(bounds)[run], run)

    def piles(self) -> list[tuple[int, int]]:
        return list(spans(self.bounds[0], self.bounds[-1], self.pile_rows))

    def pile_of(self, row: int) -> int:
        return row // self.pile_rows - self.bounds[0] // self.pile_rows


@dataclass(frozen=True)
class ScatterTask:
    """Writes a piece for each of some units, with the unit's rows sorted by pile.

    Such a piece is a table of offsets, followed by a record for each pile. A record is again a table of offsets,
    followed by frames: one with the rows' new positions, and one for each array of each field.
    """

    storage: Storage
    fields: Sequence[StoredField]
    shuffle: Shuffle
    portion: Portion
    units: list[WorkUnit]

    def __call__(self) -> None:
        with closing(self.portion.slabs()) as slabs:
            cutter = SlabCutter(slabs)
            for start, stop, key in self.units:
                rows = join_slabs(list(cutter.take_exactly(stop - start)))
                self._write(key, rows, self.shuffle.destinations(start, stop))
                del rows

    def _write(self, key: str, rows: Slab, destinations: Array) -> None:
        order = np.argsort(destinations)
        ends = np.searchsorted(destinations[order], [stop for _, stop in self.shuffle.piles()])
        records = [self._record(rows, destinations, order[low:high]) for low, high in pairwise([0, *ends])]
        with self.storage.writer(key) as write:
            write([_offset_table(records), *records])

    def _record(self, rows: Slab, destinations: Array, chosen: Array) -> bytes:
        if not len(chosen):
            return b""
        frames = [encode_frame(destinations[chosen])]
        for field in self.fields:
            frames += map(encode_frame, field.layout.to_arrays(rows[field.name][chosen]))
        return b"".join([_offset_table(frames), *frames])


def _offset_table(items: list[bytes]) -> bytes:
    """Where each item begins and where the last one ends, if the items follow directly after this table."""
    offsets = offsets_of([len(item) for item in items])
    return (offsets + offsets.nbytes).tobytes()


@dataclass(frozen=True)
class ShuffledPortion:
    """Rows of the store in their shuffled order, from the pieces that ``ScatterTask`` wrote."""

    storage: Storage
    fields: Sequence[StoredField]
    shuffle: Shuffle
    keys: list[str]
    start: int
    stop: int

    def slabs(self) -> Generator[Slab, None, None]:
        step = max(1, int(SLAB_BYTES // sum(field.row_bytes for field in self.fields)))
        for low, high in spans(self.start, self.stop, self.shuffle.pile_rows):
            pile = self._read_pile(self.shuffle.pile_of(low))
            destinations = pile.pop(_DESTINATION).to_dense()
            order = np.argsort(destinations)
            first = int(destinations[order[0]])
            for start, stop in spans(low, high, step):
                chosen = order[start - first : stop - first]
                if not np.array_equal(destinations[chosen], np.arange(start, stop)):
                    raise damaged_piece(self.storage.name(PIECES))
                yield {name: rows[chosen] for name, rows in pile.items()}
            del pile

    def _read_pile(self, number: int) -> Slab:
        records = parallel_map(lambda key: self._read_record(key, number), self.keys, self.storage.threads)
        return join_slabs([record for record in records if record])

    def _read_record(self, key: str, number: int) -> Slab:
        with self.storage.open(key) as reader:
            start, stop = np.frombuffer(reader.read(number * _INT.itemsize, 2 * _INT.itemsize), _INT).tolist()
            data: Any = memoryview(reader.read(start, stop - start))
        if not data:
            return {}
        frame_count = 1 + sum(len(field.layout.arrays) for field in self.fields)
        frames = (data[low:high] for low, high in pairwise(np.frombuffer(data, _INT, frame_count + 1)))
        origin = self.storage.name(key)
        record: Slab = {_DESTINATION: Dense(decode_frame(next(frames), _INT, (), origin))}
        for field in self.fields:
            arrays = [decode_frame(next(frames), role.dtype, role.shape, origin) for role in field.layout.arrays]
            record[field.name] = field.layout.from_arrays(arrays)
        return record
