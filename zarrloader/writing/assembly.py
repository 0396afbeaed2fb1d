"""The second pass of a write: shards that need all rows to have been seen. Vocabularies, sparse and small fields."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import TEXT, Array, spans, text_array
from zarrloader.order.keys import derive
from zarrloader.store.codecs import NONE, Codec, choose_codec, for_sparse_values
from zarrloader.store.layouts import ArrayRole, Grain
from zarrloader.store.schema import CODES, ArraySpec, Field, categories_path, features_path, is_encoded
from zarrloader.store.staging import PIECES
from zarrloader.store.store import Store
from zarrloader.writing.destination import Destination, Expected
from zarrloader.writing.geometry import Geometry, array_spec, text_chunk_rows
from zarrloader.writing.pending import PendingArray, StagedFrame
from zarrloader.writing.pieces import PieceWriter, Receipt
from zarrloader.writing.specs import TextAs
from zarrloader.writing.stream import StoredField
from zarrloader.writing.vocabulary import Vocabulary, WrittenTexts, may_be_categories

#: A codec is tried on this much from the start of an array, and as much from its middle.
_TRIAL_BYTES = 64 << 10


@dataclass(frozen=True)
class AssemblyTask:
    """Writes one shard of one array."""

    destination: Destination
    values: PendingArray
    spec: ArraySpec
    shard: int
    key: str

    @property
    def expected(self) -> Expected:
        return Expected(self.key, {self.spec.path: self.spec}, self.shard)

    def __call__(self) -> None:
        spec = self.spec
        start = max(self.shard * spec.shard_rows, self.destination.old_length(spec.path))
        stop = min((self.shard + 1) * spec.shard_rows, spec.shape[0])
        with self.destination.shard_writer(spec, self.shard) as writer:
            for values in self.values.read(start, stop):
                writer.append(values)
        with self.destination.repository.writer(self.key) as write:
            PieceWriter(write).finish({spec.path: writer.shard}, {})


@dataclass(frozen=True)
class FieldAssembly:
    """A field as its rows have shown it to be, its arrays that are not written yet, and their tasks."""

    field: Field
    arrays: list[ArraySpec]
    tasks: list[AssemblyTask]


@dataclass(frozen=True)
class AssemblyPlanner:
    destination: Destination
    geometry: Geometry
    base: Store | None
    #: The row tasks' receipts by piece, in row order.
    receipts: Mapping[str, Receipt]
    #: The rows of the store after the write.
    rows: int
    #: Of the whole write.
    fingerprint: str

    def plan(self, stored: StoredField) -> FieldAssembly:
        field = stored.layout.field
        vocabulary = self._vocabulary(stored)
        arrays: list[ArraySpec] = []
        tasks: list[AssemblyTask] = []
        for role, values in self._pending_arrays(stored, vocabulary):
            spec = self._spec(field, role, values, stored.spec.edition)
            arrays.append(spec)
            tasks += self._tasks(spec, values)
        if vocabulary is not None:
            field = replace(field, dtype=CODES, kind="category")
        return FieldAssembly(field, arrays, tasks)

    def _vocabulary(self, stored: StoredField) -> Vocabulary | None:
        if stored.spec.text_as is TextAs.CODES:
            return Vocabulary([text_array(stored.spec.categories)], None)
        if not may_be_categories(stored.spec):
            return None
        (role,) = stored.layout.arrays
        key = f"{PIECES}/categories-{self.fingerprint}-{derive(stored.name)}"
        texts = WrittenTexts(stored.spec, self._staged(role, role.path), list(self.receipts.values()), key)
        old = self.base.arrays[categories_path(stored.name)].slabs() if self.base else ()
        return texts.settle(old, self.rows)

    def _pending_arrays(
        self, stored: StoredField, vocabulary: Vocabulary | None
    ) -> Iterator[tuple[ArrayRole, PendingArray]]:
        name = stored.name
        if vocabulary is not None:
            yield self._names(categories_path(name), f"{name}_category", vocabulary.new)
        if stored.spec.features and self.base is None:
            yield self._names(features_path(name), f"{name}_feature", [text_array(stored.spec.features)])
        if stored.direct:
            return
        for role in stored.layout.arrays:
            values = self._staged(role, values_path=stored.layout.arrays[0].path)
            if vocabulary is not None and vocabulary.coder is not None:
                yield replace(role, dtype=CODES), replace(values, coder=vocabulary.coder)
            else:
                yield role, values

    def _names(self, path: str, dimension: str, new: list[StagedFrame | Array]) -> tuple[ArrayRole, PendingArray]:
        values = PendingArray(self.destination.repository, self.destination.old_length(path), new, TEXT)
        return ArrayRole(path, TEXT, (), (dimension,), Grain.ROW), values

    def _staged(self, role: ArrayRole, values_path: str) -> PendingArray:
        start = self.destination.old_length(role.path)
        offsets = role.grain is Grain.OFFSET
        parts: list[StagedFrame | Array] = [np.zeros(1, role.dtype)] if offsets and start == 0 else []
        values_before = self.destination.old_length(values_path)
        for key, receipt in self.receipts.items():
            shift = values_before if offsets else 0
            parts += [StagedFrame(key, frame, shift) for frame in receipt.frames[role.path] if frame.entries]
            values_before += receipt.entries(values_path)
        return PendingArray(self.destination.repository, start, parts, role.dtype, role.shape)

    def _spec(self, field: Field, role: ArrayRole, values: PendingArray, edition: int) -> ArraySpec:
        length = values.stop
        if old := self.destination.old_arrays.get(role.path):
            return replace(old, shape=(length, *role.shape), shards=())
        codec = self._codec(field, role, values)
        if role.grain is Grain.VALUE and field.layout == "ragged":
            chunk, shard = self.geometry.ragged_array_shape(role, length / self.rows)
        elif role.grain is Grain.VALUE:
            # By the field's dtype for all its arrays, so that their chunks line up.
            chunk, shard = self.geometry.value_array_shape(length / self.rows, field.dtype)
        else:
            chunk, shard = self.geometry.small_array_shape(role, length, codec)
        if role.dtype == TEXT:
            chunk = text_chunk_rows(shard, values.characters / max(1, length))
        return array_spec(role, length, chunk, shard, codec, edition)

    def _codec(self, field: Field, role: ArrayRole, values: PendingArray) -> Codec:
        asked = self.geometry.settings.codec
        trials = [] if role.dtype == TEXT else _trial_chunks(values)
        if asked == "auto" and role.grain is Grain.VALUE and is_encoded(field):
            return NONE
        codec, _ = choose_codec("fast" if asked == "auto" else asked, trials)
        if asked == "auto" and role.grain is Grain.VALUE and field.layout == "sparse" and codec.compresses:
            return for_sparse_values(codec, trials)
        return codec

    def _tasks(self, spec: ArraySpec, values: PendingArray) -> Iterator[AssemblyTask]:
        destination = self.destination.narrowed({spec.path: spec})
        described = json.dumps(spec.zarr())
        for start, stop in spans(values.start, values.stop, spec.shard_rows):
            key = f"{PIECES}/shard-{self.fingerprint}-{derive(spec.path, start, described)}"
            yield AssemblyTask(destination, values.around(start, stop), spec, start // spec.shard_rows, key)


def _trial_chunks(values: PendingArray) -> list[Array]:
    """By position, because where frames begin depends on the memory budget."""
    if not values.stop:
        return []
    count = max(1, _TRIAL_BYTES // (values.dtype.itemsize * int(np.prod(values.shape))))
    middle = values.stop // 2 // count * count
    return [np.concatenate(list(values.read(start, min(values.stop, start + count)))) for start in sorted({0, middle})]
