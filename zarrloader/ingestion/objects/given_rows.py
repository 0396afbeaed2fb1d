"""Receive the values of fields that are added to a store, and find the row of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import RowError, SourceError, UsageError
from zarrloader.ingestion.objects.columns import Column, column_of, is_a
from zarrloader.ingestion.objects.containers import Batch, batches_of
from zarrloader.ingestion.objects.fitting import fitted, is_all_missing, is_blank, require_same_fields
from zarrloader.ingestion.objects.lookahead import with_settled_shapes
from zarrloader.ingestion.objects.row_keys import find_key, require_in_order
from zarrloader.ingestion.plan.agreement import fits_into
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.store.schema import PADDING_ROW, PROVENANCE, ROW, VALID
from zarrloader.store.store import Store
from zarrloader.text import plural
from zarrloader.writing.batches import slab_spans
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.spool import Spool
from zarrloader.writing.stream import Slab


@dataclass
class Given:
    specs: list[FieldSpec]
    #: How many rows have a value, and the first few of those values.
    rows: int
    first: Slab

    def require_free_names(self, store: Store, may_replace: bool) -> None:
        names = {spec.name for spec in self.specs}
        namer = Namer()
        for field in store.fields.values():
            if field.name not in (*names, *PROVENANCE):
                namer.claim(field.name, field.shape)
        for spec in self.specs:
            if (possible := namer.claim(spec.name, spec.shape)) != spec.name:
                raise UsageError(
                    f"{spec.name!r} cannot name a new field: it is reserved, is taken in another letter case, "
                    f"or is no safe name for a folder. Use another, such as {possible!r}."
                )
            if spec.name in store.fields and not may_replace:
                raise UsageError(
                    f"{store.storage.url} has the field {spec.name} already. Leave it out, choose another name, "
                    "or replace its values with replace=True (--replace)."
                )


def receive(data: Any, rows: Any, store: Store, may_replace: bool, spool: Spool) -> Given:
    """Put all of ``data`` in the spool. ``rows`` are the numbers of its rows in turn, where it has none itself."""
    batches = with_settled_shapes(batches_of(data))
    if rows is None:
        batches = _with_row_numbers(batches, store)
    first = next(batches, None)
    specs = [_spec_of(column, store) for column in _fields_of(first[1])] if first else []
    if first is None or not specs:
        raise SourceError("There are no values to add. Give at least one field, for at least one row.")
    given = Given(specs, 0, {})
    given.require_free_names(store, may_replace)
    numbering = _Numbering(store.rows, rows, is_own=any(each.spec.name == ROW for each in first[1].columns))
    for title, batch in chain([first], batches):
        for numbers, slab in _numbered_slabs(title, batch, specs, numbering):
            spool.add(numbers, slab)
            given.rows += len(numbers)
            given.first = given.first or {name: values.copy() for name, values in slab.items()}
    numbering.require_used_up()
    if not given.rows:
        raise SourceError("There are no values to add: every row is padding.")
    spool.finish()
    return given


def _with_row_numbers(batches: Iterator[tuple[str, Batch]], store: Store) -> Iterator[tuple[str, Batch]]:
    """Where the batches name their rows in some other way."""
    first = next(batches, None)
    if first is None:
        return
    has_numbers = any(column.spec.name == ROW for column in first[1].columns)
    key = None if has_numbers else find_key(first[1], store)
    for title, batch in chain([first], batches):
        yield title, key.numbered(title, batch) if key else batch


def _spec_of(column: Column, store: Store) -> FieldSpec:
    """Values that are all missing have no type of their own, so they take that of the field that they blank."""
    field = store.fields.get(column.spec.name)
    if field is not None and field.layout == "ragged":
        stored = stored_spec(store, field)
        if is_blank(column.spec) or is_all_missing(column):
            return stored
        if column.spec.shape and fits_into(column.spec, stored):
            return replace(stored, dtype=column.spec.dtype)
    if field is None or field.dtype.kind not in "fcmM" or not is_all_missing(column):
        return column.spec
    return replace(column.spec, shape=field.shape, dtype=field.dtype)


def _fields_of(batch: Batch) -> list[Column]:
    return [column for column in batch.columns if column.spec.name not in (ROW, VALID, *batch.indexes)]


def _numbered_slabs(
    title: str, batch: Batch, specs: list[FieldSpec], numbering: _Numbering
) -> Iterator[tuple[Array, Slab]]:
    by_name = {column.spec.name: column for column in _fields_of(batch)}
    require_same_fields(title, list(by_name), [spec.name for spec in specs])
    columns = [fitted(by_name[spec.name], spec, title, "the first batch") for spec in specs]
    numbers = numbering.of(title, batch)
    for start, stop in slab_spans(specs, 0, batch.rows):
        slab = {column.spec.name: column.read(start, stop) for column in columns}
        real = np.flatnonzero(numbers[start:stop] != PADDING_ROW)
        if len(real) == stop - start:
            yield numbers[start:stop], slab
        elif len(real):
            yield numbers[start:stop][real], {name: values[real] for name, values in slab.items()}


class _Numbering:
    """Gives each batch its rows' numbers: its own, or the next of those that were passed, or of all."""

    def __init__(self, total: int, rows: Any, is_own: bool) -> None:
        if is_own and rows is not None:
            raise UsageError(f"The data has {ROW}, and rows is given too. Leave one of them out.")
        self._total, self._is_own = total, is_own
        self._passed = None if rows is None else _passed_rows(rows, total)
        self._expected = total if self._passed is None else len(self._passed)
        self._used = 0
        self._seen = np.zeros(total, bool)

    def of(self, title: str, batch: Batch) -> Array:
        own = next((column for column in batch.columns if column.spec.name == ROW), None)
        if (own is not None) != self._is_own:
            raise SourceError(f"{title} does not fit the first: either every batch has {ROW}, or none.")
        if own is not None:
            numbers = _whole_numbers(own, f"{title}: {ROW}")
            _require_in_range(numbers, PADDING_ROW, self._total)
        else:
            start, self._used = self._used, self._used + batch.rows
            if self._used > self._expected:
                raise self._miscounted("at least ")
            if self._passed is None:
                return np.arange(start, self._used)
            numbers = self._passed[start : self._used]
        self._require_new(title, numbers[numbers != PADDING_ROW])
        return numbers

    def _require_new(self, title: str, numbers: Array) -> None:
        ordered = np.sort(numbers)
        repeated = np.concatenate([ordered[self._seen[ordered]], ordered[1:][ordered[1:] == ordered[:-1]]])
        if len(repeated):
            raise SourceError(
                f"{title} gives row {repeated[0]} a second time. Give each row once: "
                "take batches from one epoch of a loader without balance."
            )
        self._seen[ordered] = True

    def require_used_up(self) -> None:
        if not self._is_own and self._used != self._expected:
            raise self._miscounted("")

    def _miscounted(self, bound: str) -> SourceError:
        counted = "the repository has" if self._passed is None else "rows names"
        return SourceError(
            f"The data has {bound}{plural(self._used, 'row')}, and {counted} {self._expected:,}. Give one entry for "
            f"each, or say which rows are meant, with rows or with {ROW} in each batch."
        )


def _passed_rows(rows: Any, total: int) -> Array:
    """As ``Repository.read`` takes them."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(total))
    column = column_of("rows", rows if hasattr(rows, "__len__") and not isinstance(rows, set) else _listed(rows))
    if column.spec.dtype == bool and column.rows == total and not column.spec.shape:
        require_in_order(rows.index if is_a(rows, "pandas", "Series") else None)
        return np.flatnonzero(column.read(0, total).to_dense())
    numbers = _whole_numbers(column, "rows")
    _require_in_range(numbers, -total, total)
    return numbers % total


def _listed(rows: Any) -> list[Any]:
    if isinstance(rows, set):
        raise UsageError("rows is a set, which has no order to match the values'. Give a list.")
    return list(rows) if isinstance(rows, Iterator) else [rows]


def _whole_numbers(column: Column, what: str) -> Array:
    if column.spec.shape or column.spec.dtype.kind not in "iu":
        raise UsageError(f"{what} must be row numbers, one for each entry.")
    numbers = column.read(0, column.rows).to_dense()
    return (
        np.minimum(numbers, np.iinfo(np.int64).max).astype(np.int64)
        if numbers.dtype == np.uint64
        else numbers.astype(np.int64)
    )


def _require_in_range(numbers: Array, least: int, total: int) -> None:
    if len(outside := numbers[(numbers < least) | (numbers >= total)]):
        raise RowError(f"Row {outside[0]} is out of range: the last row is {total - 1}.")
