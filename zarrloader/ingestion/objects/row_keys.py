"""The stored rows that a data frame's index, or one of its columns, names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.objects.columns import Column, column_of
from zarrloader.ingestion.objects.containers import Batch
from zarrloader.store.schema import PROVENANCE, ROW, SAMPLE, Field
from zarrloader.store.store import Store
from zarrloader.text import notice


class RowKey:
    """``column`` is None for the index. ``field`` is None where the key has row numbers."""

    def __init__(self, column: str | None, field: str | None = None, stored: Any = None) -> None:
        self.column, self._field, self._stored = column, field, stored

    def numbered(self, title: str, batch: Batch) -> Batch:
        """The batch with ``_row`` in place of the key."""
        keys = _values(batch, self.column)
        if keys is None:
            raise SourceError(f"{title} lacks {self.column or 'the index'}, by which the first batch names its rows.")
        rows = keys if self._field is None else self._stored.get_indexer(keys)
        if self._field is not None and len(unknown := keys[rows < 0]):
            raise SourceError(
                f"{title} names the {self._field} {unknown[:1].tolist()[0]!r}, which no row has. Correct it."
            )
        others = [column for column in batch.columns if column.spec.name != self.column]
        return batch._replace(columns=[*others, column_of(ROW, rows)])


def find_key(first: Batch, store: Store) -> RowKey | None:
    """For data that has no ``_row``. Going by position would give sorted rows one another's values."""
    index = first.index
    if index is not None and index.name in (ROW, SAMPLE) and index.dtype.kind in "iu":
        return RowKey(None)
    for column, field in _candidates(first, store):
        keys = _values(first, column)
        stored = _identifiers(store, field)
        if keys is None or stored is None:
            continue
        known = stored.get_indexer(keys) >= 0
        # A column with unknown values may be meant to replace the stored ones.
        if known.all() or (column is None and known.any()):
            notice(f"The data is joined by {field.name}.")
            return RowKey(column, field.name, stored)
    require_in_order(index)
    return None


def require_in_order(index: Any) -> None:
    if index is not None and index.dtype.kind in "iu" and not index.is_monotonic_increasing:
        raise UsageError(
            "The data's index is out of order, so it is not clear which row each value is for. If the index has "
            "the rows' numbers, pass rows=data.index. If the values are in the store's order, reset the index."
        )


def _candidates(batch: Batch, store: Store) -> Iterator[tuple[str | None, Field]]:
    fields = {
        name: field
        for name, field in store.fields.items()
        if not field.shape and field.dtype.kind in "Oiu" and name not in PROVENANCE
    }
    if batch.index is not None and batch.index.name in fields:
        yield None, fields[batch.index.name]
    elif batch.index is not None and batch.index.nlevels == 1 and batch.index.dtype.kind in "OUT":
        yield from ((None, field) for field in fields.values() if field.kind != "number")
    if batch.is_a_table and len(batch.columns) > 1:
        yield from ((name, fields[name]) for column in batch.columns if (name := column.spec.name) in fields)


def _values(batch: Batch, name: str | None) -> Array | None:
    column: Column | None
    if name is None:
        column = None if batch.index is None else column_of("the index", batch.index)
    else:
        column = next((each for each in batch.columns if each.spec.name == name), None)
    return None if column is None or column.spec.shape else column.read(0, column.rows).to_dense()


def _identifiers(store: Store, field: Field) -> Any:
    """As a ``pandas.Index``, unless a value comes twice."""
    import pandas

    values = store.decode(field, store.dense(field, np.arange(store.rows)))
    index = pandas.Index(values, dtype=TEXT if values.dtype == TEXT else None)
    return index if index.is_unique else None
