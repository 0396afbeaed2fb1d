"""``RepositoryStream``, which offers the rows of some repositories to ``writing`` as a row stream."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.casting import Cast
from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.rows import Dense, Rows
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.store.large_rows import large_rows_apart, take_or_stream
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.writing.stream import SLAB_BYTES, SLAB_SHARE, SeekableStream, Slab, StoredField, Workload

_EXACT = Cast(advice=" exactly, its type in the repository that is written. Make the types agree.")
#: Reads here are larger than usual slabs, because each read decodes the chunks at its two ends only to use a part.
_MOST_READ_BYTES = 4 * SLAB_BYTES


class StoreRange(NamedTuple):
    """Some rows of the store with the number ``store``.

    They are ``rows`` consecutive ones from ``first`` on, or if ``members`` is set, those members, counted from
    ``first``.
    """

    store: int
    first: int
    rows: int
    members: RowSet | None = None

    def numbers(self, start: int, stop: int) -> Array:
        return self.first + (np.arange(start, stop) if self.members is None else self.members.rows()[start:stop])


class SourceRepository(NamedTuple):
    store: Store
    #: The number to add to this store's codes of ``source_file``.
    shift: int


class RepositoryStream(SeekableStream):
    """The rows of ``runs``, one run after another. A shuffle keeps each row within its run."""

    def __init__(
        self, origins: Sequence[SourceRepository], runs: Sequence[Sequence[StoreRange]], fingerprint: str
    ) -> None:
        self._origins, self._runs = origins, runs
        self._ranges = [part for run in runs for part in run]
        self._offsets = offsets_of([part.rows for part in self._ranges])
        self._fingerprint = derive(fingerprint, *(origin.store.id for origin in origins))

    @property
    def rows(self) -> int:
        return int(self._offsets[-1])

    @property
    def workload(self) -> Workload:
        return Workload(remote=any(origin.store.storage.remote for origin in self._origins))

    @property
    def shuffle_barriers(self) -> list[int]:
        return offsets_of([sum(part.rows for part in run) for run in self._runs])[1:-1].tolist()

    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> _RepositoryPortion:
        first, last = (np.searchsorted(self._offsets, [start, stop - 1], side="right") - 1).tolist()
        ranges, before = self._ranges[first : last + 1], int(self._offsets[first])
        origins = {part.store: self._origins[part.store] for part in ranges}
        return _RepositoryPortion(fields, origins, ranges, start - before, stop - before, memory)

    def fingerprint(self, start: int, stop: int) -> str:
        return self._fingerprint


@dataclass(frozen=True)
class _RepositoryPortion:
    fields: Sequence[StoredField]
    origins: Mapping[int, SourceRepository]
    ranges: Sequence[StoreRange]
    #: The range of rows to read, counted from the start of the first of ``ranges``.
    start: int
    stop: int
    memory: int

    def slabs(self) -> Generator[Slab, None, None]:
        before = 0
        for part in self.ranges:
            origin = self.origins[part.store]
            numbers = part.numbers(max(0, self.start - before), min(part.rows, self.stop - before))
            for low, high in spans(0, len(numbers), self._step(origin.store)):
                stop_if_abandoned()
                for some in large_rows_apart(origin.store, origin.store.fields.values(), numbers[low:high]):
                    yield {field.name: _read(origin, field, some) for field in self.fields}
            before += part.rows

    def _step(self, store: Store) -> int:
        size = int(min(_MOST_READ_BYTES, self.memory * SLAB_SHARE))
        by_average = int(size // sum(field.row_bytes for field in self.fields))
        texts = [field for field in store.fields.values() if field.kind == "text"]
        return max(1, min([by_average, *(store.slab_rows(field, size // len(texts)) for field in texts)]))


def _read(origin: SourceRepository, wanted: StoredField, numbers: Array) -> Rows:
    store, name = origin.store, wanted.name
    if name not in store.fields:
        return wanted.layout.missing(len(numbers))
    field = store.fields[name]
    rows = take_or_stream(store, field, numbers)
    if name == SOURCE_FILE:
        return Dense(rows.to_dense() + origin.shift)
    rows = store.with_text(field, rows)
    if rows.dtype != wanted.spec.dtype:
        rows = rows.converted(lambda values: _EXACT.apply(values, wanted.spec.dtype, f"{store.storage.url}: in {name}"))
    return wanted.layout.adopt(rows)
