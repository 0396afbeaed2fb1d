"""The rows of an array that is stored in tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.kernel.plan import Ranges
from zarrloader.storage import Storage
from zarrloader.store.boxes import Boxes, TileGrids, in_chunks, tile_grids
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import ArraySpec


class TiledReader(ArrayReader):
    """Gives the same entries as if the array had no tiles. The values of a ragged field come only in whole rows."""

    def __init__(self, storage: Storage, spec: ArraySpec, shapes: Callable[[], Array] | None, *others: Any) -> None:
        """``shapes`` reads the shape of every row. It is None where all have one shape."""
        super().__init__(storage, spec.as_tiles, *others)
        self.spec, self._read_shapes = spec, shapes
        self._shards.name_rows = self._name_rows

    @cached_property
    def _shapes(self) -> Array:
        if self._read_shapes:
            return self._read_shapes()
        return np.broadcast_to(np.array(self.spec.shape[1:], np.int64), (len(self), len(self.spec.tile)))

    @cached_property
    def first_tiles(self) -> Array:
        """The number of each row's first tile, and then the count of all."""
        return offsets_of(tile_grids(self._shapes, self.spec.tile).prod(axis=1))

    @cached_property
    def _first_entries(self) -> Array:
        return offsets_of(self._shapes.prod(axis=1)) // math.prod(self.spec.shape[1:])

    def boxes_in_chunks(self, rows: Array, boxes: Boxes) -> Ranges:
        tile = self.spec.tile
        stored = TileGrids(tile, self.first_tiles[rows], tile_grids(self._shapes[rows], tile))
        return in_chunks(boxes, stored, self.spec.typesize)

    def in_chunks(self, ranges: Ranges) -> Ranges:
        starts, firsts = ranges.starts, self._first_entries
        stops = starts + 1 if ranges.stops is None else ranges.stops
        self._require_within(starts, stops)
        low, high = np.searchsorted(firsts, [starts, stops])
        assert (firsts[low] == starts).all() and (firsts[high] == stops).all(), "a range ends inside a row"
        rows = expand_ranges(low, high - low)
        places = (ranges.places - starts).repeat(high - low) + firsts[rows]
        whole = Boxes.of_whole_rows(self._shapes[rows], places * math.prod(self.spec.shape[1:]))
        return self.boxes_in_chunks(rows, whole)

    def _name_rows(self, first_tile: int, stop_tile: int) -> str:
        last_tile = min(stop_tile, self.first_tiles[-1]) - 1
        first, last = np.searchsorted(self.first_tiles, [first_tile, last_tile], "right") - 1
        return f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
