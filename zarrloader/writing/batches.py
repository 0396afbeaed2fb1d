"""A row stream from batches that a program holds or generates."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.rows import Rows, as_rows
from zarrloader.text import format_shape, listing
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.stream import SequentialStream, Slab, SlabCutter, StoredField, join_slabs, slab_rows


class IterableStream(SequentialStream):
    """Each batch has the same number of rows of every field. A generator may reuse its arrays."""

    def __init__(self, specs: Sequence[FieldSpec], batches: Iterable[Mapping[str, Array | Rows]]) -> None:
        checked = (_checked(specs, batch, number) for number, batch in enumerate(batches))
        self._batches = (slab for slab in checked if slab_rows(slab))
        #: Batches that were drawn as samples, and are still to be written.
        self._drawn: deque[Slab] = deque()

    def samples(self, fields: Sequence[StoredField], count: int) -> list[Slab]:
        while sum(map(slab_rows, self._drawn)) < count and (slab := next(self._batches, None)):
            self._drawn.append({name: rows.copy() for name, rows in slab.items()})
        first_rows = [_adopted(fields, slab) for slab in SlabCutter(iter(self._drawn)).take(count)]
        return [join_slabs(first_rows)] if first_rows else []

    def slabs(self, fields: Sequence[StoredField]) -> Generator[Slab, None, None]:
        while self._drawn:
            yield _adopted(fields, self._drawn.popleft())
        for slab in self._batches:
            yield _adopted(fields, slab)


def _adopted(fields: Sequence[StoredField], slab: Slab) -> Slab:
    return {field.name: field.layout.adopt(slab[field.name]) for field in fields}


def _checked(specs: Sequence[FieldSpec], batch: Mapping[str, Array | Rows], number: int) -> Slab:
    names = [spec.name for spec in specs]
    if batch.keys() != set(names):
        raise SourceError(f"Batch {number} has the fields {listing(batch)}. Every batch needs {listing(names)}.")
    slab = {name: as_rows(batch[name]) for name in names}
    for spec in specs:
        rows = slab[spec.name]
        if (rows.sample_shape, rows.dtype) != (spec.shape, spec.dtype):
            raise SourceError(
                f"In batch {number}, a sample of {spec.name} is {format_shape(rows.sample_shape)} {rows.dtype}. "
                f"Make it {format_shape(spec.shape)} {spec.dtype}."
            )
        if len(rows) != slab_rows(slab):
            raise SourceError(
                f"Batch {number} has {slab_rows(slab):,} rows of {names[0]} and {len(rows):,} of {spec.name}. "
                "Give every field one entry for each row."
            )
    return slab
