"""The part of the assembly that is special to a ragged field in tiles.

The shards of such a field end after a fixed number of tiles. But the data id is computed from the shards that the field
would have without tiles. So some tasks write the tiles, and ``DigestTask``s compute the digests of those imagined
shards.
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

#: Rows that vary only along their first axis are cut into chunks along it anyway. They need no tiles unless one entry
#: has more values than this.
_MOST_VALUES_IN_SMALL_ENTRY = 2048


def may_have_tiles(layout: RaggedLayout) -> bool:
    is_cut_well = not layout.has_shapes and math.prod(layout.entry_shape) <= _MOST_VALUES_IN_SMALL_ENTRY
    return layout.field.kind in ("number", "time") and not is_cut_well


def filled_shapes(layout: RaggedLayout, values: PendingArray, sizes: PendingArray) -> Iterator[Array]:
    """The shapes of the new rows that are not empty. ``sizes`` is the layout's last array, of shapes or of offsets."""
    end = values.start
    for part in sizes.read(sizes.start, sizes.stop):
        if not layout.has_shapes:
            lengths, end = np.diff(part, prepend=end), part[-1]
            part = np.column_stack([lengths, np.tile(layout.entry_shape, (len(lengths), 1))])
        yield part[part.all(axis=1)]


def shapes_if_large(shapes: Iterable[Array], values: PendingArray) -> Array | None:
    """All the shapes, or None if the rows are too small for tiles.

    The count shows that early, before the shapes of very many small rows have filled the memory.
    """
    most = values.stop * values.in_entry * values.dtype.itemsize // tiles.LEAST_SAMPLE_BYTES
    parts = []
    for part in shapes:
        parts.append(part)
        if (most := most - len(part)) < 0:
            return None
    return np.concatenate(parts) if parts else None


@dataclass(frozen=True)
class PendingTiles:
    """The tiles of rows whose values wait in pieces. An ``AssemblyTask`` reads this as it would a ``PendingArray``."""

    values: PendingArray
    shapes: Array
    tile: tuple[int, ...]
    #: The numbers, in the stored array, of the first row's first value and of its first tile.
    first_value: int
    start: int

    @property
    def stop(self) -> int:
        return int(self._first_tiles(self.shapes)[-1])

    def _first_tiles(self, shapes: Array) -> Array:
        return self.start + offsets_of(tile_grids(shapes, self.tile).prod(axis=1))

    def around(self, start: int, stop: int) -> PendingTiles:
        """The same, with only the rows that have some of the tiles from ``start`` to ``stop``."""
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
    """Computes the digest of the values that one shard would have if the field had no tiles."""

    destination: Destination
    values: PendingArray
    spec: ArraySpec
    shard: int
    key: str
    #: The shapes of the rows from before an append. They are needed if that shard begins with some of their values.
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
