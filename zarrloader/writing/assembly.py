"""The second pass of a write, called the assembly. It builds the shards that need all rows to have been seen.

The first pass has left the values of small, sparse, ragged and text fields in pieces (see ``pieces.py``). Only now are
their lengths and categories known. ``AssemblyPlanner`` chooses each array's chunks and codec, and makes an
``AssemblyTask`` for each of its shards.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import TEXT, Array, spans, text_array
from zarrloader.order.randomness import derive
from zarrloader.store.bands import trial_tiles
from zarrloader.store.codecs import NONE, Codec, choose_codec, choose_tile_codec, for_sparse_values
from zarrloader.store.layouts import ArrayRole, EntryKind, RaggedLayout
from zarrloader.store.schema import CODES, ArraySpec, Field, RaggedTiles, categories_path, features_path, is_encoded
from zarrloader.store.staging import PIECES
from zarrloader.store.store import Store
from zarrloader.store.tiled_reader import TiledReader
from zarrloader.store.tiles import choose_tile
from zarrloader.writing.destination import Destination, ExpectedPiece
from zarrloader.writing.geometry import Geometry, array_spec, text_chunk_rows
from zarrloader.writing.pending import PendingArray, StagedFrame
from zarrloader.writing.pieces import PieceWriter, Receipt
from zarrloader.writing.ragged_tiles import DigestTask, PendingTiles, filled_shapes, may_have_tiles, shapes_if_large
from zarrloader.writing.specs import TextAs
from zarrloader.writing.stream import StoredField
from zarrloader.writing.vocabulary import NewCategories, WrittenTexts, may_be_categories

#: A codec is tried on this many bytes from the start of an array, and on as many from its middle.
_TRIAL_BYTES = 64 << 10


@dataclass(frozen=True)
class AssemblyTask:
    """Writes one shard of one array."""

    destination: Destination
    values: PendingArray | PendingTiles
    spec: ArraySpec
    shard: int
    key: str
    #: The range of new entries, or of new tiles, that go into the shard.
    start: int
    stop: int

    @property
    def expected(self) -> ExpectedPiece:
        return ExpectedPiece(self.key, {self.spec.path: self.spec}, self.shard)

    def __call__(self) -> None:
        spec = self.spec
        with self.destination.shard_writer(spec, self.shard) as writer:
            for values in self._portions():
                writer.append(values)
        with self.destination.repository.writer(self.key) as write:
            PieceWriter(write).finish({spec.path: writer.shard}, {})

    def _portions(self) -> Iterator[Array]:
        values = self.values
        if self.spec.tile and isinstance(values, PendingArray):  # the writer cuts the tiles from flat runs
            return values.runs(self.start * values.in_entry, self.stop * values.in_entry)
        return values.read(self.start, self.stop)


@dataclass(frozen=True)
class FieldAssembly:
    """The plan for one field: its final type, its arrays that are not written yet, and the tasks that write them."""

    field: Field
    arrays: list[ArraySpec]
    tasks: list[AssemblyTask | DigestTask]


@dataclass(frozen=True)
class AssemblyPlanner:
    """Plans the second pass, field by field, from the receipts of the first."""

    destination: Destination
    geometry: Geometry
    base: Store | None
    #: The receipts of the first pass, by the key of their piece and in row order.
    receipts: Mapping[str, Receipt]
    #: The number of rows that the store has after the write.
    rows: int
    #: The fingerprint of the whole write, which the keys of the assembly's pieces contain.
    fingerprint: str

    def plan(self, stored: StoredField) -> FieldAssembly:
        field = stored.layout.field
        vocabulary = self._vocabulary(stored)
        arrays: list[ArraySpec] = []
        tasks: list[AssemblyTask | DigestTask] = []
        for role, values in self._pending_arrays(stored, vocabulary):
            tiles = self._ragged_tiles(stored, values) if role.entry_kind is EntryKind.VALUE else None
            spec = self._spec(stored, role, values, tiles)
            arrays.append(spec)
            tasks += self._tasks(spec, tiles or values)
            tasks += self._digest_tasks(spec, values) if tiles else ()
        if vocabulary is not None:
            field = replace(field, dtype=CODES, kind="category")
        return FieldAssembly(field, arrays, tasks)

    def _vocabulary(self, stored: StoredField) -> NewCategories | None:
        if stored.spec.text_as is TextAs.CODES:
            return NewCategories([text_array(stored.spec.categories)], None)
        if not may_be_categories(stored.spec):
            return None
        (role,) = stored.layout.arrays
        key = f"{PIECES}/categories-{self.fingerprint}-{derive(stored.name)}"
        texts = WrittenTexts(stored.spec, self._from_pieces(stored, role), list(self.receipts.values()), key)
        old = self.base.arrays[categories_path(stored.name)].slabs() if self.base else ()
        return texts.choose_categories(old, self.rows)

    def _pending_arrays(
        self, stored: StoredField, vocabulary: NewCategories | None
    ) -> Iterator[tuple[ArrayRole, PendingArray]]:
        name = stored.name
        if vocabulary is not None:
            yield self._names(categories_path(name), f"{name}_category", vocabulary.new)
        if stored.spec.features and self.base is None:
            yield self._names(features_path(name), f"{name}_feature", [text_array(stored.spec.features)])
        if stored.direct:
            return
        for role in stored.layout.arrays:
            values = self._from_pieces(stored, role)
            if vocabulary is not None and vocabulary.coder is not None:
                yield replace(role, dtype=CODES), replace(values, coder=vocabulary.coder)
            else:
                yield role, values

    def _names(self, path: str, dimension: str, new: list[StagedFrame | Array]) -> tuple[ArrayRole, PendingArray]:
        """An array of category names or of feature names, with the names that it gains."""
        values = PendingArray(self.destination.repository, self.destination.old_length(path), new, TEXT)
        return ArrayRole(path, TEXT, (), (dimension,), EntryKind.ROW), values

    def _from_pieces(self, stored: StoredField, role: ArrayRole) -> PendingArray:
        """The entries that the first pass has left in pieces for one array."""
        main = stored.layout.arrays[0]
        in_entry = math.prod(main.shape) if stored.is_staged_flat else 1
        start = self.destination.old_length(role.path)
        offsets = role.entry_kind is EntryKind.OFFSET
        parts: list[StagedFrame | Array] = [np.zeros(1, role.dtype)] if offsets and start == 0 else []
        values_before = self.destination.old_length(main.path)
        for key, receipt in self.receipts.items():
            shift = values_before if offsets else 0
            parts += [StagedFrame(key, frame, shift) for frame in receipt.frames[role.path] if frame.entries]
            values_before += receipt.entries(main.path) // in_entry
        is_flat = stored.is_staged_flat and role == main
        return PendingArray(self.destination.repository, start, parts, role.dtype, role.shape, is_flat=is_flat)

    def _ragged_tiles(self, stored: StoredField, values: PendingArray) -> PendingTiles | None:
        layout = stored.layout
        if not isinstance(layout, RaggedLayout):
            return None
        path = layout.arrays[0].path
        shapes = filled_shapes(layout, values, self._from_pieces(stored, layout.arrays[-1]))
        if old := self.destination.old_arrays.get(path):
            if not old.tile:
                return None
            first_value = old.shape[0] * math.prod(old.shape[1:])
            return PendingTiles(values, np.concatenate(list(shapes)), old.tile, first_value, old.as_tiles.shape[0])
        large = shapes_if_large(shapes, values) if may_have_tiles(layout) else None
        if large is None or not (tile := choose_tile(large, values.dtype.itemsize)):
            return None
        return PendingTiles(values, large, tile, 0, 0)

    def _spec(
        self, stored: StoredField, role: ArrayRole, values: PendingArray, tiles: PendingTiles | None
    ) -> ArraySpec:
        field, length = stored.layout.field, values.stop
        if old := self.destination.old_arrays.get(role.path):
            counts = RaggedTiles(tiles.stop, old.as_tiles.shard_rows) if tiles else None
            return replace(old, shape=(length, *role.shape), shards=(), ragged_tiles=counts)
        tile = tiles.tile if tiles else stored.tile if role.path == field.name else ()
        if tiles:
            trials = trial_tiles(tiles.shapes, tile, values.runs)
            codec, _ = choose_tile_codec(self.geometry.settings.codec, trials, stored.spec.source_share)
        else:
            codec = stored.codec if tile else self._codec(field, role, values)
        if role.entry_kind is EntryKind.VALUE and field.layout == "ragged":
            chunk, shard = self.geometry.ragged_array_shape(role, length / self.rows)
        elif role.entry_kind is EntryKind.VALUE:
            # The field's dtype is used for the indices too, so that the chunks of the two arrays line up.
            chunk, shard = self.geometry.value_array_shape(length / self.rows, field.dtype)
        else:
            chunk, shard = self.geometry.small_array_shape(role, length, codec)
        if role.dtype == TEXT:
            chunk = text_chunk_rows(shard, values.characters / max(1, length))
        counts = RaggedTiles(tiles.stop, self.geometry.tiles_in_ragged_shard(tile, role.dtype)) if tiles else None
        spec = array_spec(role, length, chunk, shard, codec, stored.spec.edition)
        return replace(spec, tile=tile, ragged_tiles=counts)

    def _codec(self, field: Field, role: ArrayRole, values: PendingArray) -> Codec:
        asked = self.geometry.settings.codec
        trials = [] if role.dtype == TEXT else _trial_chunks(values)
        if asked == "auto" and role.entry_kind is EntryKind.VALUE and is_encoded(field):
            return NONE
        codec, _ = choose_codec("fast" if asked == "auto" else asked, trials)
        if asked == "auto" and role.entry_kind is EntryKind.VALUE and field.layout == "sparse" and codec.compresses:
            return for_sparse_values(codec, trials)
        return codec

    def _tasks(self, spec: ArraySpec, values: PendingArray | PendingTiles) -> Iterator[AssemblyTask]:
        destination = self.destination.for_arrays({spec.path: spec})
        described = json.dumps(spec.zarr())
        in_shard = spec.ragged_tiles.in_shard if spec.ragged_tiles else spec.shard_rows
        for start, stop in spans(values.start, values.stop, in_shard):
            key = f"{PIECES}/shard-{self.fingerprint}-{derive(spec.path, start, described)}"
            yield AssemblyTask(destination, values.around(start, stop), spec, start // in_shard, key, start, stop)

    def _digest_tasks(self, spec: ArraySpec, values: PendingArray) -> Iterator[DigestTask]:
        destination = self.destination.for_arrays({spec.path: spec})
        for start, stop in spans(values.start, values.stop, spec.shard_rows):
            key = f"{PIECES}/digest-{self.fingerprint}-{derive(spec.path, start, stop)}"
            old = self.base.arrays[spec.path] if self.base and start % spec.shard_rows else None
            shapes = old.shapes if isinstance(old, TiledReader) else None
            yield DigestTask(destination, values.around(start, stop), spec, start // spec.shard_rows, key, shapes)


def _trial_chunks(values: PendingArray) -> list[Array]:
    """Entries to try codecs on. They are chosen by position, because the cuts between frames depend on ``memory``."""
    if not values.stop:
        return []
    count = max(1, _TRIAL_BYTES // (values.dtype.itemsize * int(np.prod(values.shape))))
    middle = values.stop // 2 // count * count
    return [np.concatenate(list(values.read(start, min(values.stop, start + count)))) for start in sorted({0, middle})]
