"""Row streams for values that this process holds in memory or generates, as ``zl.write`` and ``add_fields`` have."""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

from zarrloader.arrays import TEXT, power_of_two, spans
from zarrloader.rows.streamed import is_large
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.stream import (
    MOST_UNEVEN_ROWS,
    SLAB_BYTES,
    SeekableStream,
    SequentialStream,
    Slab,
    SlabCutter,
    StoredField,
    Workload,
    join_slabs,
    slab_rows,
)

#: A function that gives the rows from ``start`` to ``stop`` of every field, in slabs. Several threads may call it.
ReadRows = Callable[[int, int], Iterable[Slab]]


def slab_spans(specs: Sequence[FieldSpec], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a range of rows into ranges of about one slab each."""
    row_bytes = sum(spec.row_bytes for spec in specs)
    step = 1 if is_large(row_bytes) else power_of_two(SLAB_BYTES / row_bytes)
    is_uneven = any(spec.dtype == TEXT or spec.is_ragged for spec in specs)
    return spans(start, stop, min(step, MOST_UNEVEN_ROWS) if is_uneven else step)


class IterableStream(SequentialStream):
    """A stream over slabs that have the fields' shapes and dtypes already. A generator may reuse its arrays."""

    def __init__(self, slabs: Iterable[Slab]) -> None:
        self._slabs = (slab for slab in slabs if slab_rows(slab))
        #: Slabs that ``samples`` has taken from the iterator, and that are still to be written.
        self._drawn: deque[Slab] = deque()

    def samples(self, fields: Sequence[StoredField], count: int) -> list[Slab]:
        held = sum(map(slab_rows, self._drawn))
        while held < count:
            # The last slab is copied only when another is needed, so that a streamed row, which is sample enough, is
            # never loaded whole.
            if self._drawn:
                self._drawn[-1] = {name: rows.copy() for name, rows in self._drawn[-1].items()}
            if not (slab := next(self._slabs, None)):
                break
            self._drawn.append(slab)
            held += slab_rows(slab)
        first_rows = [_adopted(fields, slab) for slab in SlabCutter(iter(self._drawn)).take(count)]
        return [join_slabs(first_rows)] if first_rows else []

    def slabs(self, fields: Sequence[StoredField]) -> Generator[Slab, None, None]:
        while self._drawn:
            yield _adopted(fields, self._drawn.popleft())
        for slab in self._slabs:
            yield _adopted(fields, slab)


class InProcessStream(SeekableStream):
    """Rows that can be read in any order, but only by this process. A write of them cannot be resumed."""

    def __init__(self, rows: int, read: ReadRows) -> None:
        self._rows, self._read = rows, read
        self._fingerprint = secrets.token_hex(8)

    @property
    def rows(self) -> int:
        return self._rows

    @property
    def workload(self) -> Workload:
        return Workload()

    @property
    def shuffle_barriers(self) -> list[int]:
        return []

    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> _InProcessPortion:
        return _InProcessPortion(self._read, fields, start, stop)

    def fingerprint(self, start: int, stop: int) -> str:
        return self._fingerprint


@dataclass(frozen=True)
class _InProcessPortion:
    read: ReadRows
    fields: Sequence[StoredField]
    start: int
    stop: int

    def slabs(self) -> Generator[Slab, None, None]:
        for slab in self.read(self.start, self.stop):
            yield _adopted(self.fields, slab)


def _adopted(fields: Sequence[StoredField], slab: Slab) -> Slab:
    return {field.name: field.layout.adopt(slab[field.name]) for field in fields}
