"""Finds a batch's labels: the index levels and columns that correspond to stored fields, and so may identify rows.

``row_keys.py`` joins by such labels, and ``positions.py`` checks an order against them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import column_of
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.stored.identified_rows import CALLED_AN_ID
from zarrloader.store.schema import PROVENANCE, ROW, SAMPLE, VALID, Field
from zarrloader.store.store import Store

#: A text field with longer rows holds documents. It is not read just to see whether it identifies the rows, unless it
#: is small in all.
_MOST_LABEL_BYTES, _FEW_BYTES = 1024, 16 << 20


def may_identify_rows(store: Store, field: Field) -> bool:
    """Whether a field may serve as a key.

    Added numbers, such as ranks, may be distinct too. But a column of the same name is more likely their next version,
    unless the name says that it is an id.
    """
    is_a_result = field.name in store.catalogue.added and field.kind == "number"
    return not is_a_result or bool(CALLED_AN_ID.search(field.name))


def sort_of(values: Array) -> str:
    """ "number" for numbers, and the dtype's kind for other values. Only values of the same sort can be equal."""
    return "number" if values.dtype.kind in "biuf" else values.dtype.kind


def are_equal(given: Array, stored: Array) -> Array:
    if sort_of(given) != sort_of(stored):
        return np.zeros(len(given), bool)
    return (given == stored) | ((given != given) & (stored != stored))


def _as_index(columns: Sequence[Array]) -> Any:
    import pandas

    # pandas has no index of float16, and would convert text that looks like times unless it is given the dtype.
    wide = [each.astype(np.float32) if each.dtype == np.float16 else each for each in columns]
    levels = [pandas.Index(each, dtype=TEXT if each.dtype == TEXT else None) for each in wide]
    return levels[0] if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels)


class StoredLabels:
    """A store's fields that have one value in each row. Each is read whole, when it is first needed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.fields = {
            name: field for name, field in store.fields.items() if not field.shape and field.dtype.kind != "c"
        }
        self._values: dict[str, Array] = {}
        self._indexes: dict[tuple[Field, ...], Any] = {}

    @cached_property
    def live_rows(self) -> Array:
        """The numbers of the rows that are not erased."""
        return np.delete(np.arange(self.store.rows), self.store.erased)

    def values(self, field: Field) -> Array:
        if field.name not in self._values:
            self._values[field.name] = self.store.decode(field, self.store.slice(field, 0, self.store.rows).to_dense())
        return self._values[field.name]

    def of_the_kind(self, given: Array) -> list[Field]:
        """The fields whose type could hold these values, apart from ``source_file``, ``source_row`` and long texts."""
        kinds = "iu" if given.dtype.kind in "iu" else given.dtype.kind
        return [
            field
            for field in self.fields.values()
            if ("O" if field.kind == "category" else field.dtype.kind) in kinds
            and field.name not in PROVENANCE
            and self.store.row_bytes(field) <= max(_MOST_LABEL_BYTES, _FEW_BYTES / self.store.rows)
        ]

    def _index(self, fields: Sequence[Field]) -> Any:
        if tuple(fields) not in self._indexes:
            self._indexes[tuple(fields)] = _as_index([self.values(field)[self.live_rows] for field in fields])
        return self._indexes[tuple(fields)]

    def identify(self, fields: Sequence[Field]) -> bool:
        """Whether these fields identify the rows, which means that no two rows agree in all of them."""
        return bool(self._index(fields).is_unique)

    def share_known(self, field: Field, given: Array) -> float:
        if sort_of(given) != sort_of(self.values(field)):
            return 0.0
        return float(_as_index([given]).isin(self._index([field])).mean())

    def rows_with(self, fields: Sequence[Field], keys: Sequence[Array]) -> Array:
        """The row that has each key, or -1. The fields must ``identify`` the rows."""
        if any(sort_of(given) != sort_of(self.values(field)) for field, given in zip(fields, keys)):
            return np.full(len(keys[0]), -1)
        return np.append(self.live_rows, -1)[self._index(fields).get_indexer(_as_index(keys))]


@dataclass(frozen=True)
class RowLabel:
    """A column of the data or a level of its index, together with the stored field that it corresponds to."""

    field: Field
    #: The column's name, or the level's number.
    place: str | int
    #: Whether the data gives it as an ordinary column, so that it might instead hold new values for the field.
    is_a_field: bool = False
    may_be_key: bool = True

    @property
    def title(self) -> str:
        return "index" if isinstance(self.place, int) else f"column {self.place}"

    def values(self, title: str, batch: GivenBatch) -> Array:
        """The label's values in a batch.

        Integers and their digits are converted to what the field has, because identifiers often change between the two
        on their way through files.
        """
        values = self._given(title, batch)
        if self.field.kind == "text" and values.dtype.kind in "iu":
            return values.astype(str).astype(TEXT)
        if self.field.kind == "number" and (integers := _spelt_integers(values)) is not None:
            return integers
        return values

    def _given(self, title: str, batch: GivenBatch) -> Array:
        if isinstance(self.place, int) and batch.index is not None and self.place < batch.index.nlevels:
            return level_values(batch.index, self.place)
        for column in batch.columns:
            if column.spec.name == self.place and not column.spec.shape:
                return column.read(0, column.rows).to_dense()
        raise SourceError(f"{title} lacks the {self.title}, by which the first batch names its rows.")


def level_values(index: Any, level: int) -> Array:
    column = column_of("the index", index.get_level_values(level))
    return column.read(0, column.rows).to_dense()


def as_counts(index: Any) -> Array | None:
    """An index's values if they are integers, or else None.

    Digits as text count too, as in an AnnData without names.
    """
    if index.nlevels > 1:
        return None
    values = level_values(index, 0)
    return values if values.dtype.kind in "iu" else _spelt_integers(values)


def _spelt_integers(values: Array) -> Array | None:
    are_digits = values.dtype == TEXT and all(text and text.isdecimal() and len(text) < 19 for text in values.tolist())
    return values.astype(np.int64) if are_digits else None


def labels_of(batch: GivenBatch, stored: StoredLabels) -> list[RowLabel]:
    """The batch's labels. The one that is most likely to identify the rows comes first."""
    levels = 0 if batch.index is None else batch.index.nlevels
    labels = [label for level in range(levels) if (label := _of_level(batch.index, level, stored))]
    taken = {label.field.name for label in labels if label.may_be_key}
    values = _value_names(batch)
    for spec in (column.spec for column in batch.columns if values and not column.spec.shape):
        field, is_a_field = stored.fields.get(spec.name), spec.name in values
        if field and spec.name not in taken and values != {spec.name}:
            # If a column is text and its field is not, or the other way round, it may be meant to change the field's
            # type.
            is_alike = (spec.dtype == TEXT) == (field.kind in ("text", "category"))
            may_be_key = not is_a_field or (is_alike and may_identify_rows(stored.store, field))
            labels.append(RowLabel(field, spec.name, is_a_field, may_be_key))
    return sorted(labels, key=lambda each: (each.is_a_field, each.field.dtype.kind == "f", each.field.kind != "text"))


def renamed_identifiers(batch: GivenBatch, stored: StoredLabels) -> list[RowLabel]:
    """Columns that have a stored identifier's values under another name.

    Such columns are only compared and never joined by, because they might name other rows, such as each row's partner.
    """
    labels, values = [], _value_names(batch)
    for column in batch.columns:
        name = column.spec.name
        is_new = name not in stored.fields and values != {name}
        if not is_new or column.spec.shape or column.spec.dtype.kind not in "OiuM":
            continue
        given = column.read(0, column.rows).to_dense()
        # Ranks would match any identifier that merely counts the rows.
        may_be_ranks = given.dtype.kind in "iu" and given.max() <= stored.store.rows and not CALLED_AN_ID.search(name)
        if may_be_ranks or not _as_index([given]).is_unique:
            continue
        for field in stored.of_the_kind(given):
            if stored.share_known(field, given) > 0.5 and stored.identify([field]):
                labels.append(RowLabel(field, name, is_a_field=True, may_be_key=False))
    return labels


def _value_names(batch: GivenBatch) -> set[str]:
    return {column.spec.name for column in batch.columns} - {ROW, VALID, *batch.indexes, *PROVENANCE}


def _of_level(index: Any, level: int, stored: StoredLabels) -> RowLabel | None:
    """The label for a level of an index.

    It corresponds to the field of its name, or else to one that has its values.
    """
    name = index.names[level]
    if name == ROW or (name == SAMPLE and index.dtype.kind in "iu"):
        return None
    for spelling in () if name is None else (str(name), FieldNamer().claim(str(name))):
        if spelling in stored.fields:
            return RowLabel(stored.fields[spelling], level)
    given = level_values(index, level)
    are_integers = given.dtype.kind in "iu"
    if are_integers and (given == np.arange(len(given))).all():
        return None
    # Numbers may match a field by chance, so all of them must match. With text and times, some are enough.
    are_numbers = given.dtype.kind in "iuf" or as_counts(index) is not None
    shares = {field: stored.share_known(field, given) for field in stored.of_the_kind(given)}
    for field in sorted(shares, key=lambda each: -shares[each]):
        if (shares[field] == 1 if are_numbers else shares[field] > 0) and stored.identify([field]):
            # Integers without the field's name might be row numbers instead, so they are compared but not joined by.
            return RowLabel(field, level, may_be_key=not are_integers)
    return next((RowLabel(field, level) for field, share in shares.items() if share == 1 and not are_numbers), None)
