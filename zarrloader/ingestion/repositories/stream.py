"""The rows of some repositories, as the stream that ``writing`` takes."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.casting import Cast
from zarrloader.order.keys import derive
from zarrloader.order.rowset import RowSet
from zarrloader.rows import Dense, Rows, as_rows
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.store.large_rows import large_rows_apart, take_or_stream
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.writing.stream import SLAB_BYTES, SLAB_SHARE, SeekableStream, Slab, StoredField, Workload

_EXACT = Cast(advice=" exactly, its type in the repository that is written. Make the types agree.")
#: Reads are larger than slabs usually are, because each decodes the chunks at its ends in part only.
_MOST_READ_BYTES = 4 * SLAB_BYTES


class Stretch(NamedTuple):
    """Some rows of one store, from ``first`` on: consecutive ones, or the ``members`` counted from there."""

    store: int
    first: int
    rows: int
    members: RowSet | None = None

    def numbers(self, start: int, stop: int) -> Array:
        return self.first + (np.arange(start, stop) if self.members is None else self.members.rows()[start:stop])


class Origin(NamedTuple):
    store: Store
    #: Added to its codes of ``source_file``.
    shift: int


class StoredRows(SeekableStream):
    def __init__(self, origins: Sequence[Origin], runs: Sequence[Sequence[Stretch]], fingerprint: str) -> None:
        self._origins, self._runs = origins, runs
        self._stretches = [stretch for run in runs for stretch in run]
        self._offsets = offsets_of([stretch.rows for stretch in self._stretches])
        self._fingerprint = derive(fingerprint, *(origin.store.id for origin in origins))

    @property
    def rows(self) -> int:
        return int(self._offsets[-1])

    @property
    def workload(self) -> Workload:
        return Workload(remote=any(origin.store.storage.remote for origin in self._origins))

    @property
    def shuffle_barriers(self) -> list[int]:
        return offsets_of([sum(stretch.rows for stretch in run) for run in self._runs])[1:-1].tolist()

    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> _StoredPortion:
        first, last = (np.searchsorted(self._offsets, [start, stop - 1], side="right") - 1).tolist()
        stretches, before = self._stretches[first : last + 1], int(self._offsets[first])
        origins = {stretch.store: self._origins[stretch.store] for stretch in stretches}
        return _StoredPortion(fields, origins, stretches, start - before, stop - before, memory)

    def fingerprint(self, start: int, stop: int) -> str:
        return self._fingerprint


@dataclass(frozen=True)
class _StoredPortion:
    fields: Sequence[StoredField]
    origins: Mapping[int, Origin]
    stretches: Sequence[Stretch]
    #: Counted from the first stretch's first row.
    start: int
    stop: int
    memory: int

    def slabs(self) -> Generator[Slab, None, None]:
        before = 0
        for stretch in self.stretches:
            origin = self.origins[stretch.store]
            numbers = stretch.numbers(max(0, self.start - before), min(stretch.rows, self.stop - before))
            for low, high in spans(0, len(numbers), self._step(origin.store)):
                stop_if_abandoned()
                for some in large_rows_apart(origin.store, origin.store.fields.values(), numbers[low:high]):
                    yield {field.name: _read(origin, field, some) for field in self.fields}
            before += stretch.rows

    def _step(self, store: Store) -> int:
        size = int(min(_MOST_READ_BYTES, self.memory * SLAB_SHARE))
        by_average = int(size // sum(field.row_bytes for field in self.fields))
        texts = [field for field in store.fields.values() if field.kind == "text"]
        return max(1, min([by_average, *(store.slab_rows(field, size // len(texts)) for field in texts)]))


def _read(origin: Origin, wanted: StoredField, numbers: Array) -> Rows:
    store, name = origin.store, wanted.name
    if name not in store.fields:
        return wanted.layout.missing(len(numbers))
    field = store.fields[name]
    rows = take_or_stream(store, field, numbers)
    if name == SOURCE_FILE:
        return Dense(rows.to_dense() + origin.shift)
    if field.kind == "category":
        rows = as_rows(store.decode(field, rows.to_dense()))
    if rows.dtype != wanted.spec.dtype:
        rows = rows.converted(lambda values: _EXACT.apply(values, wanted.spec.dtype, f"{store.storage.url}: in {name}"))
    return wanted.layout.adopt(rows)
