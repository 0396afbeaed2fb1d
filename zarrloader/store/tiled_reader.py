"""``TiledReader``, which reads an array that is stored in tiles, and ``open_arrays``, which opens any arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of, spans
from zarrloader.kernel.plan import Ranges
from zarrloader.storage import Storage
from zarrloader.store.bands import bands_of
from zarrloader.store.boxes import RowBoxes, TileGrids, in_chunks, tile_grids
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import ArraySpec

#: Thin bands (see ``bands.py``) are read together, up to this many bytes.
_RUN_BYTES = 8 << 20


class TiledReader(ArrayReader):
    """Gives the same entries as if the array had no tiles. A ragged field's values can be read only in whole rows."""

    def __init__(self, storage: Storage, spec: ArraySpec, shapes: Callable[[], Array] | None, *others: Any) -> None:
        """``shapes`` is a function that reads the shape of every row, or None if all rows have one shape."""
        super().__init__(storage, spec.as_tiles, *others)
        self.spec, self._read_shapes = spec, shapes
        self._tiles = ArrayReader(storage, spec.as_tiles, *others)
        self._shards.name_rows = self._tiles._shards.name_rows = self._name_rows  # noqa: SLF001

    @property
    def as_tiles(self) -> ArrayReader:
        return self._tiles

    @cached_property
    def shapes(self) -> Array:
        if self._read_shapes:
            return self._read_shapes()
        return np.broadcast_to(np.array(self.spec.shape[1:], np.int64), (len(self), len(self.spec.tile)))

    @cached_property
    def first_tiles(self) -> Array:
        """The number of each row's first tile, followed by the total number of tiles."""
        return offsets_of(tile_grids(self.shapes, self.spec.tile).prod(axis=1))

    @cached_property
    def _first_entries(self) -> Array:
        return offsets_of(self.shapes.prod(axis=1)) // math.prod(self.spec.shape[1:])

    def boxes_in_chunks(self, rows: Array, boxes: RowBoxes) -> Ranges:
        tile = self.spec.tile
        stored = TileGrids(tile, self.first_tiles[rows], tile_grids(self.shapes[rows], tile))
        return in_chunks(boxes, stored, self.spec.typesize)

    def in_chunks(self, ranges: Ranges) -> Ranges:
        starts, firsts = ranges.starts, self._first_entries
        stops = starts + 1 if ranges.stops is None else ranges.stops
        self._require_within(starts, stops)
        low, high = np.searchsorted(firsts, [starts, stops])
        assert (firsts[low] == starts).all() and (firsts[high] == stops).all(), "a range ends inside a row"
        rows = expand_ranges(low, high - low)
        places = (ranges.places - starts).repeat(high - low) + firsts[rows]
        whole = RowBoxes.of_whole_rows(self.shapes[rows], places * math.prod(self.spec.shape[1:]))
        return self.boxes_in_chunks(rows, whole)

    def tiles_before(self, entries: Array) -> Array:
        """For each row that begins at one of these entries, the number of its first tile."""
        return self.first_tiles[np.searchsorted(self._first_entries, entries)]

    def runs(self, start: int, stop: int) -> Iterator[Array]:
        """The values of any consecutive entries as flat arrays. Memory stays bounded, however large the rows are."""
        in_entry, firsts = math.prod(self.spec.shape[1:]), self._first_entries
        low, high, least = start * in_entry, stop * in_entry, _RUN_BYTES // self.spec.typesize
        for row in range(np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop)):
            for band in bands_of([self.shapes[row].tolist()], self.spec.tile, int(firsts[row]) * in_entry, least=least):
                if band.values.start < high and band.values.stop > low:
                    out, shape = np.empty(len(band.values), self.spec.dtype), np.array([band.shape])
                    box = RowBoxes(np.array([band.origin]), shape, shape, np.zeros(1, np.int64))
                    self.read_into(out, self.boxes_in_chunks(np.array([row]), box))
                    yield out[max(0, low - band.values.start) : high - band.values.start]

    def foreground(self, row: int) -> Array:
        """For each of a row's tiles, how many values are neither zero nor missing.

        Only the shards' indexes are read.
        """
        in_shard = self.spec.as_tiles.shard_rows
        counts = [
            self._shards.index(start // in_shard).foreground[start % in_shard :][: stop - start]
            for start, stop in spans(int(self.first_tiles[row]), int(self.first_tiles[row + 1]), in_shard)
        ]
        return np.concatenate([np.zeros(0, np.int64), *counts])

    def _name_rows(self, first_tile: int, stop_tile: int) -> str:
        last_tile = min(stop_tile, self.first_tiles[-1]) - 1
        first, last = np.searchsorted(self.first_tiles, [first_tile, last_tile], "right") - 1
        return f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"


def open_arrays(storage: Storage, specs: Iterable[ArraySpec], *others: Any) -> dict[str, ArrayReader]:
    """A reader for each array, by path. ``specs`` must include all the arrays of each ragged field.

    ``others`` are the further arguments of ``ArrayReader``.
    """
    readers: dict[str, ArrayReader] = {}
    for spec in specs:
        shapes = partial(_ragged_shapes, readers, spec) if spec.ragged_tiles else None
        readers[spec.path] = (
            TiledReader(storage, spec, shapes, *others) if spec.tile else ArrayReader(storage, spec, *others)
        )
    return readers


def _ragged_shapes(readers: dict[str, ArrayReader], values: ArraySpec) -> Array:
    field = values.path.partition("/")[0]
    if len(values.shape) < len(values.tile):
        return readers[f"{field}/shapes"].slice()
    lengths = np.diff(readers[f"{field}/offsets"].slice())
    return np.column_stack([lengths, np.tile(np.array(values.shape[1:], np.int64), (len(lengths), 1))])
