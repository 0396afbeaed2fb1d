"""``Store``, which reads the fields of one committed state of a repository.

Loaders, manifests, statistics and exports all get their rows, categories and axes from a ``Store``.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT_BYTES, Array, spans, text_array
from zarrloader.errors import Outdated, StoreError, UsageError
from zarrloader.media import as_values
from zarrloader.rows import Ragged, Rows, as_rows
from zarrloader.storage import Storage
from zarrloader.storage.cache import Cache
from zarrloader.store.catalogue import Catalogue, read_catalogue, read_document, read_root, why_unreadable
from zarrloader.store.indexes import IndexCache
from zarrloader.store.layouts import layout_of
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import (
    PROVENANCE,
    TEXT_RUN_ROWS,
    ArraySpec,
    Field,
    categories_path,
    content_of,
    features_path,
)
from zarrloader.store.tiled_reader import open_arrays
from zarrloader.text import suggest

#: How much of a field a pass over the store holds at a time.
_SLAB_BYTES = 16 << 20
#: Texts that take at most this many stored bytes in a row are assumed to be short. The length of other texts is
#: measured in ``_TEXT_PLACES`` chunks.
_SHORT_TEXT_BYTES = 32
_TEXT_PLACES = 4


class Store:
    """One committed state of a repository's data. It never changes, and ``newest`` gives a later state."""

    def __init__(self, storage: Storage, catalogue: Catalogue, cache: Cache | None = None) -> None:
        self.storage, self.catalogue, self._cache = storage, catalogue, cache
        described = catalogue.description.fields
        self.fields = {
            name: replace(field, axes=described[name].axes) if name in described else field
            for name, field in catalogue.fields.items()
        }
        #: The arrays that have no sample axis.
        self.statics = catalogue.description.statics
        self.rows, self.id = catalogue.history[-1]
        #: The numbers of the rows that have been erased, in ascending order.
        self.erased: Array = catalogue.erasure.rows
        self._why_unreadable = partial(why_unreadable, storage, catalogue)
        shared = (cache, IndexCache(), self._why_unreadable, catalogue.erasure.replaced)
        self.arrays = open_arrays(storage, catalogue.arrays.values(), *shared)
        self._held: dict[str, Array] = {}
        self._text_bytes: dict[str, float] = {}
        self._earlier: dict[str, Store] = {}

    @property
    def cached(self) -> bool:
        return self._cache is not None

    def check_current(self) -> None:
        """Refuse to go on if the data has been changed since this state was opened."""
        root = read_root(self.storage)
        if root is None or root.get("catalogue") != self.catalogue.key:
            self.require_in_place()
            raise Outdated(f"{self.storage.url} has changed since it was opened. Open it again and retry.")

    def require_in_place(self) -> None:
        """Raise if the repository has been moved or overwritten.

        Callers ask after a failure, which that would explain.
        """
        if reason := self._why_unreadable(may_be_erased=True):
            raise StoreError(reason)

    def newest(self) -> Store:
        """The newest state of this store, with any rows and fields that have been added since it was opened."""
        try:
            catalogue = read_catalogue(self.storage)
        except StoreError:
            self.require_in_place()
            raise
        if self.catalogue.history[-1] not in catalogue.history:
            self.require_in_place()
        return self.at(catalogue)

    def at(self, catalogue: Catalogue) -> Store:
        """Another state of this store, with the same cache."""
        return self if catalogue == self.catalogue else Store(self.storage, catalogue, self._cache)

    def drop_erased_from(self, cache: Cache | None = None) -> None:
        """Remove the shards that an erase has replaced from a cache. By default, that is this store's cache."""
        if len(self.erased) and (cache := cache or self._cache):
            cache.keep_only({shard.digest for spec in self.catalogue.every_array for shard in spec.shards})

    @property
    def cache_owner(self) -> str:
        return self.catalogue.history[0].id[:16]

    def unreplaced_shards(self) -> list[str]:
        """The keys of the shards that still hold erased rows, as they do while an erase is unfinished."""
        replaced, found = self.catalogue.erasure.replaced, []
        for spec in self.catalogue.every_array if replaced else ():
            reader = ArrayReader(self.storage, spec.as_tiles, replaced=replaced)
            for number, shard in enumerate(spec.shards):
                old = replaced.get(key := spec.key(number))
                if old not in (None, shard.digest) and reader.reload(number).digest == old:
                    found.append(key)
        return found

    def place_of(self, data_id: str) -> int | None:
        """The position in the history of the snapshot with this data id, or None if there is no such snapshot."""
        return next((place for place, snapshot in enumerate(self.catalogue.history) if snapshot.id == data_id), None)

    def as_of(self, data_id: str) -> Store:
        """The store with the fields and values that it had at an earlier snapshot.

        The result also has the rows that were appended after that snapshot, up to the next change of fields.
        """
        place = self.place_of(data_id)
        assert place is not None
        key = next((earlier.key for earlier in self.catalogue.earlier if place < earlier.snapshots), None)
        if key is None:
            return self
        if key not in self._earlier:
            try:
                catalogue = Catalogue.decode(read_document(self.storage, key))
            except StoreError:
                self.require_in_place()
                raise
            self._earlier[key] = Store(self.storage, catalogue.with_shards_of(self.catalogue), self._cache)
        return self._earlier[key]

    def edition(self, name: str) -> int:
        """How many times a field has been replaced."""
        return self.specs(self.field(name))[0].edition

    def field(self, name: str) -> Field:
        if not isinstance(name, str):
            raise UsageError(f"A field is one name, not {name!r}. Give one at a time. {suggest('', self.fields)}")
        if name not in self.fields:
            raise UsageError(f"There is no field {name!r}. {suggest(name, self.fields)}")
        return self.fields[name]

    def pick(self, names: str | Iterable[str]) -> list[Field]:
        fields = map(self.field, [names] if isinstance(names, str) else names)
        return list({field.name: field for field in fields}.values())

    def training_fields(self) -> list[Field]:
        """The fields that a loader gives by default: all except text, times, ``source_file`` and ``source_row``."""
        return [f for f in self.fields.values() if f.kind not in ("text", "time") and f.name not in PROVENANCE]

    def specs(self, field: Field) -> list[ArraySpec]:
        """The field's arrays. The one with the values comes first."""
        return [self.catalogue.arrays[role.path] for role in layout_of(field).arrays]

    def stored_bytes(self, field: Field) -> int:
        return sum(spec.stored_bytes for spec in self.specs(field))

    def entries_per_row(self, field: Field) -> float:
        """The average number of entries that a row has in the field's first array, such as its non-zero values."""
        return self.specs(field)[0].shape[0] / max(1, self.rows)

    def row_bytes(self, field: Field) -> float:
        """Memory that a row takes once decoded, on average. Sparse rows stay sparse."""
        if field.kind == "text":
            return self._text_row_bytes(field)
        return layout_of(field).row_bytes(self.entries_per_row(field))

    def _text_row_bytes(self, field: Field) -> float:
        """The average memory of a text. Compression may hide that, so a few chunks are read unless texts are short."""
        (spec,) = self.specs(field)
        stored = spec.stored_bytes / max(1, self.rows)
        if stored <= _SHORT_TEXT_BYTES and spec.chunk_rows >= min(TEXT_RUN_ROWS, spec.shard_rows):
            return TEXT_BYTES
        if field.name not in self._text_bytes:
            starts = {self.rows * share // _TEXT_PLACES // spec.chunk_rows for share in range(_TEXT_PLACES)}
            chunks = (self._text_chunk(field, number * spec.chunk_rows, spec.chunk_rows) for number in starts)
            self._text_bytes[field.name] = max(stored, fmean(chunk.nbytes / len(chunk) for chunk in chunks))
        return self._text_bytes[field.name]

    def _text_chunk(self, field: Field, start: int, rows: int) -> Rows:
        return self.slice(field, start, min(self.rows, start + rows))

    def sources(self) -> dict[str, Any]:
        """The catalogue's list of sources as plain data. ``ingestion/record.py`` interprets it."""
        try:
            return read_document(self.storage, self.catalogue.sources)
        except StoreError:
            self.require_in_place()
            newest = self.newest()
            if newest is self:
                raise
        # Appends have since replaced this state's list with a longer one, so we cut that one back.
        later = newest.sources()
        ends = accumulate(source["rows"] for source in later["sources"])
        writes = 1 + next((source["recipe"] for source, end in zip(later["sources"], ends) if end >= self.rows), -1)
        own = [source for source in later["sources"] if source["recipe"] < writes]
        return later | {"sources": own, "recipes": later["recipes"][:writes]}

    def _whole(self, path: str) -> Array:
        if path not in self._held:
            self._held[path] = self.arrays[path].slice()
        return self._held[path]

    def categories(self, name: str) -> Array:
        if self.field(name).kind != "category":
            names = [field.name for field in self.fields.values() if field.kind == "category"]
            raise UsageError(f"The field {name!r} holds its values directly, not as codes. {suggest('', names)}")
        return self._whole(categories_path(name))

    def features(self, name: str) -> Array | None:
        path = features_path(self.field(name).name)
        return self._whole(path) if path in self.arrays else None

    def dimensions(self, field: Field) -> tuple[str, ...]:
        """The names of a field's dimensions in Zarr and xarray. The first is ``sample``."""
        return self.catalogue.description.dimensions(self.fields[field.name])

    def is_coordinate(self, field: Field) -> bool:
        """Whether a field labels the rows, as a field of times does."""
        known = self.catalogue.description.fields.get(field.name)
        return known is not None and known.is_coordinate

    def static(self, name: str) -> Array:
        """The values of an array without a sample axis. The result is read-only, because all callers share it."""
        if name not in self.statics:
            raise UsageError(f"There is no static array {name!r}. {suggest(name, self.statics)}")
        values = self._whole(name) if self.statics[name].shape else self.statics[name].scalar()
        values.flags.writeable = False
        return values

    def axis_labels(self, field: Field | str, axis: int | str) -> Array | None:
        """The coordinate along an axis of a sample, or else a 2-D field's feature names. Axis 0 is a sample's first."""
        field = self.field(field if isinstance(field, str) else field.name)
        dims = self.dimensions(field)[1:]
        if isinstance(axis, str):
            if axis not in (*field.axes, *dims):
                named = [each for each in field.axes if each]
                raise UsageError(f"The field {field.name} has no axis {axis!r}. {suggest(axis, named)}")
            axis = (field.axes if axis in field.axes else dims).index(axis)
        if (dim := dims[axis]) in self.statics and self.statics[dim].axes == (dim,):
            return self.static(dim)
        return self.features(field.name)

    def feature_columns(self, field: Field, columns_only: bool = False) -> dict[str, Array]:
        """The columns that describe a 2-D field's features, such as gene symbols, by their names in the sources.

        Without ``columns_only``, any other static array along the features is included too.
        """
        dims = self.dimensions(field)[1:]
        along = (each for each in self.statics.values() if len(dims) == 1 and each.axes == dims != (each.name,))
        return {each.source_name: self.static(each.name) for each in along if each.is_column or not columns_only}

    def attributes(self, name: str | None = None) -> dict[str, Any]:
        """The attributes of a field or a static array. Without a name, those of the whole data set."""
        description = self.catalogue.description
        if name is None:
            return json.loads(description.attributes)
        known = self.statics.get(name) or description.fields.get(self.field(name).name)
        return json.loads(known.attributes) if known else {}

    def decode(self, field: Field, values: Array) -> Array:
        """Replace category codes by their text, and -1 by None."""
        if field.kind != "category":
            return values
        return np.concatenate([self.categories(field.name), text_array([None])])[values]

    def with_text(self, field: Field, rows: Rows) -> Rows:
        """Stored rows in the form in which a user gives them, with categories as text and not as codes."""
        return as_rows(self.decode(field, rows.to_dense())) if field.kind == "category" else rows

    def slice(self, field: Field, start: int, stop: int) -> Rows:
        """Consecutive rows as stored."""
        return layout_of(field).slice(self.arrays, start, stop)

    def take(self, field: Field, rows: Array) -> Rows:
        """Any rows as stored."""
        return layout_of(field).take(self.arrays, rows)

    def dense(self, field: Field, rows: Array, columns: Array | None = None) -> Array:
        """Any rows as a dense array, optionally only some ``columns`` of a 2-D field.

        Rows of different sizes come as an object array, and images and sounds decoded.
        """
        if field.layout == "ragged":
            stored = self.take(field, rows)
            assert isinstance(stored, Ragged)
            return as_values(stored, content_of(field))
        if layout_of(field).addressable and columns is None:
            return self.take(field, rows).to_dense()
        shape = field.shape if columns is None else (len(columns),)
        out = np.empty((len(rows), *shape), field.dtype)
        order = np.argsort(rows, kind="stable")
        for low, high in spans(0, len(rows), self.slab_rows(field)):
            places = order[low:high]
            slab = self.take(field, rows[places])
            if columns is not None:
                slab = slab.columns(columns)
            out[places] = slab.to_dense()
        return out

    def slab_rows(self, field: Field, size: int = _SLAB_BYTES) -> int:
        """How many rows, in whole chunks, decode to about ``size`` bytes."""
        if layout_of(field).addressable:
            spec = self.specs(field)[0]
            return max(1, size // spec.chunk_memory) * spec.chunk_rows
        step = self.catalogue.chunk_rows
        return max(1, int(size / self.row_bytes(field) / step)) * step

    def slabs(self, field: Field, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Rows]]:
        """Consecutive rows, a few MB at a time. Each slab comes with the number of its first row."""
        for low, high in spans(start, self.rows if stop is None else stop, self.slab_rows(field)):
            yield low, self.slice(field, low, high)
