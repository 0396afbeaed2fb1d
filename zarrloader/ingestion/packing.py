"""Plan the shards that can be written only once all rows have been seen: vocabularies, sparse and small fields."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, spans, text_array
from zarrloader.ingestion.bridge import sparse_paths
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.geometry import small_shape, sparse_shape
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.pieces import PIECES, Frame
from zarrloader.ingestion.plan import Plan
from zarrloader.ingestion.tasks import MOST_CATEGORIES, PackTask, Stream
from zarrloader.sampling.keys import derive
from zarrloader.storage import Storage
from zarrloader.store.codecs import choose_codec
from zarrloader.store.schema import (
    CODES,
    SOURCE_FILE,
    ArraySpec,
    Field,
    Kind,
    categories_path,
    dimensions,
    features_path,
)
from zarrloader.store.store import Store
from zarrloader.text import natural_key

_KINDS: dict[str, Kind] = {"O": "text", "m": "time", "M": "time"}


@dataclass(frozen=True)
class Packing:
    """``footers`` are those of the row tasks' pieces, in row order. ``digest`` names the whole ingest."""

    plan: Plan
    options: Options
    storage: Storage
    target: Storage
    base: Store | None
    footers: dict[str, Any]
    digest: str

    def settle(self, field: FieldPlan) -> tuple[Field, dict[str, ArraySpec], list[PackTask]]:
        """The field as its rows have shown it to be, its arrays that are not written yet, and their tasks."""
        vocabulary = self._vocabulary(field)
        if vocabulary is None:
            settled = Field(field.name, field.shape, field.dtype, field.layout, _KINDS.get(field.dtype.kind, "number"))
        else:
            settled = Field(field.name, field.shape, CODES, field.layout, "category")
        specs, tasks = {}, []
        for path, values, dims in self._streams(field, vocabulary):
            spec = specs[path] = self._spec(field, path, values, dims)
            for start, stop in spans(values.start, values.stop, spec.shard_rows):
                key = f"{PIECES}/pack-{self.digest}-{derive(path, start, repr(spec))}"
                part = values.within(start, stop)
                tasks.append(PackTask(self.target, part, spec, start // spec.shard_rows, self._old(path), key))
        return settled, specs, tasks

    def _old(self, path: str) -> ArraySpec | None:
        return self.base.catalogue.arrays.get(path) if self.base else None

    def _start(self, path: str) -> int:
        return old.shape[0] if (old := self._old(path)) else 0

    def _streams(
        self, field: FieldPlan, vocabulary: tuple[str, ...] | None
    ) -> Iterator[tuple[str, Stream, tuple[str, ...]]]:
        """Each array's path, new values and dimension names."""
        name = field.name
        for path, texts, dim in (
            (categories_path(name), vocabulary, f"{name}_category"),
            (features_path(name), None if self.base else field.features or None, f"{name}_feature"),
        ):
            if texts is not None:
                start = self._start(path)
                yield path, Stream(self.storage, start, [text_array(texts[start:])], TEXT), (dim,)
        if field.layout == "sparse":
            data, indices, indptr = sparse_paths(name)
            bases = np.cumsum([self._start(data), *(footer["nonzeros"][name] for footer in self.footers.values())])
            yield data, self._frames(data, field.dtype), ("nonzero",)
            yield indices, self._frames(indices, field.index_dtype), ("nonzero",)
            yield indptr, self._frames(indptr, np.dtype(np.int64), bases), ("offset",)
        elif not field.direct:
            values = self._frames(name, field.dtype)
            values = replace(values, shape=field.shape, vocabulary=vocabulary if field.dtype == TEXT else None)
            yield name, values, dimensions(Field(name, field.shape, field.dtype))

    def _frames(self, path: str, dtype: DType, bases: Array | None = None) -> Stream:
        """``bases`` turns each piece's sparse offsets into the store's."""
        start = self._start(path)
        parts: list[Frame | Array] = [np.zeros(1, np.int64)] if bases is not None and not start else []
        for i, (key, footer) in enumerate(self.footers.items()):
            base = 0 if bases is None else int(bases[i])
            parts += [Frame(key, offset, size, n, base) for offset, size, n in footer["frames"][path] if n]
        return Stream(self.storage, start, parts, dtype)

    def _spec(self, field: FieldPlan, path: str, values: Stream, dims: tuple[str, ...]) -> ArraySpec:
        shape, options = (values.stop, *values.shape), self.options
        if old := self._old(path):
            return replace(old, shape=shape, shards=())
        dtype = values.dtype if values.vocabulary is None else CODES
        wanted = "fast" if options.codec == "auto" else options.codec
        codec = choose_codec(wanted, _samples(values))[0]
        if dims == ("nonzero",):
            # LZ4's slower encoder makes counts a quarter smaller, and no slower to decode.
            codec = replace(codec, name="lz4hc") if wanted == "fast" and codec.compresses else codec
            chunk_rows, shard_rows = sparse_shape(self.plan, values.stop, field.dtype.itemsize, options)
        else:
            chunk_rows, shard_rows = small_shape(self.plan, shape, dtype, codec, options)
        return ArraySpec(path, shape, dtype, dims, chunk_rows, shard_rows, codec)

    def _vocabulary(self, field: FieldPlan) -> tuple[str, ...] | None:
        """Every category in code order, if the field is one of categories. Old codes never change."""
        if field.name != SOURCE_FILE and (field.dtype != TEXT or field.kind == "text"):
            return None
        old = list(self.base.categories(field.name)) if self.base else []
        if field.name == SOURCE_FILE:
            return (*old, *(source.name.encode(errors="backslashreplace").decode() for source in self.plan.sources))
        found: set[str] = set()
        for footer in self.footers.values():
            found.update(footer["texts"][field.name])
            if field.kind is None and len(found) > min(MOST_CATEGORIES, max(32, 0.9 * self.plan.stop)):
                return None
        return tuple(dict.fromkeys([*old, *field.categories, *sorted(found, key=natural_key)]))


def _samples(values: Stream) -> list[Array]:
    """By position, because where frames begin depends on the memory budget."""
    count = max(1, (64 << 10) // max(1, values.dtype.itemsize * int(np.prod(values.shape))))
    starts = {0, values.stop // 2 // count * count} if values.stop else set()
    return [np.concatenate(list(values.read(start, min(values.stop, start + count)))) for start in sorted(starts)]
