"""The second pass for a ragged field that is cut into tiles.

Its shards end after so many tiles, while the data id goes by the shards that it would have without tiles. So some tasks
write the tiles, and others take the digests of the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.store import tiles
from zarrloader.store.bands import TileBand, TileCutter, bands_of
from zarrloader.store.boxes import tile_grids
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import ArraySpec, Shard
from zarrloader.store.tiled_reader import TiledReader
from zarrloader.store.writer import digest_of_values
from zarrloader.writing.destination import Destination, ExpectedPiece
from zarrloader.writing.pending import PendingArray
from zarrloader.writing.pieces import PieceWriter

#: Rows that vary only along their first axis are cut along it anyway, which is enough if their entries are small.
_MOST_VALUES_IN_SMALL_ENTRY = 2048


def may_have_tiles(layout: RaggedLayout) -> bool:
    is_cut_well = not layout.has_shapes and math.prod(layout.entry_shape) <= _MOST_VALUES_IN_SMALL_ENTRY
    return layout.field.kind in ("number", "time") and not is_cut_well


def filled_shapes(layout: RaggedLayout, values: PendingArray, sizes: PendingArray) -> Iterator[Array]:
    """The shapes of the new rows that have values. ``sizes`` is the layout's last array: shapes, or else offsets."""
    end = values.start
    for part in sizes.read(sizes.start, sizes.stop):
        if not layout.has_shapes:
            lengths, end = np.diff(part, prepend=end), part[-1]
            part = np.column_stack([lengths, np.tile(layout.entry_shape, (len(lengths), 1))])
        yield part[part.all(axis=1)]


def shapes_if_large(shapes: Iterable[Array], values: PendingArray) -> Array | None:
    """All the shapes, or None as soon as they are too many for large rows, since they may not fit in memory."""
    most = values.stop * values.in_entry * values.dtype.itemsize // tiles.LEAST_SAMPLE_BYTES
    parts = []
    for part in shapes:
        parts.append(part)
        if (most := most - len(part)) < 0:
            return None
    return np.concatenate(parts) if parts else None


@dataclass(frozen=True)
class PendingTiles:
    """The tiles of rows whose values wait in pieces. Has what an assembly task needs of a ``PendingArray``."""

    values: PendingArray
    shapes: Array
    tile: tuple[int, ...]
    #: The numbers that the first row's first value and first tile get in the store.
    first_value: int
    start: int

    @property
    def stop(self) -> int:
        return int(self._first_tiles(self.shapes)[-1])

    def _first_tiles(self, shapes: Array) -> Array:
        return self.start + offsets_of(tile_grids(shapes, self.tile).prod(axis=1))

    def around(self, start: int, stop: int) -> PendingTiles:
        """Only the rows that have some of these tiles."""
        firsts = self._first_tiles(self.shapes)
        low, high = np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop)
        first, end = (self.first_value + offsets_of(self.shapes.prod(axis=1))[[low, high]]).tolist()
        values = self.values.around(first // self.values.in_entry, end // self.values.in_entry)
        return PendingTiles(values, self.shapes[low:high], self.tile, first, int(firsts[low]))

    def read(self, start: int, stop: int) -> Iterator[Array]:
        every: Iterable[TileBand] = bands_of(self.shapes.tolist(), self.tile, self.first_value, self.start)
        bands = [band for band in every if band.tiles.start < stop and band.tiles.stop > start]
        cutter, at = TileCutter(bands, self.tile), bands[0].tiles.start
        for run in self.values.runs(bands[0].values.start, bands[-1].values.stop):
            for cut in cutter.add(run):
                yield cut[max(0, start - at) : max(0, stop - at)]
                at += len(cut)


@dataclass(frozen=True)
class DigestTask:
    """Takes the digest of the values that one shard would have without tiles."""

    destination: Destination
    values: PendingArray
    spec: ArraySpec
    shard: int
    key: str
    #: The shapes of the rows from before an append, if some of these values are theirs.
    old_shapes: Array | None

    @property
    def expected(self) -> ExpectedPiece:
        return ExpectedPiece(self.key, {}, self.shard)

    def __call__(self) -> None:
        spec, old_length = self.spec, self.destination.old_length(self.spec.path)
        start, stop = self.shard * spec.shard_rows, min((self.shard + 1) * spec.shard_rows, spec.shape[0])
        runs = self.values.runs(max(start, old_length) * self.values.in_entry, stop * self.values.in_entry)
        if (shapes := self.old_shapes) is not None:
            reader = TiledReader(self.destination.target, self.destination.old_arrays[spec.path], lambda: shapes)
            runs = chain(reader.runs(start, old_length), runs)
        digest = digest_of_values(runs)
        with self.destination.repository.writer(self.key) as write:
            PieceWriter(write).finish({spec.path: Shard(0, "", digest)}, {})
