"""Joins the data of ``add_fields`` to the stored rows by a key, such as a column of ids or an index of times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.objects.columns import column_of
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.row_labels import RowLabel, StoredLabels, are_equal, level_values
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.store.schema import PADDING_ROW, PROVENANCE, ROW, SAMPLE
from zarrloader.text import notice, plural

#: The most fields in a key that needs several, as one of a patient and a visit does.
_MOST_KEY_FIELDS = 6


class RowKey(Protocol):
    """Something in the data that names each entry's row."""

    #: What messages call the key.
    name: str

    def numbered(self, title: str, batch: GivenBatch) -> GivenBatch:
        """The batch without the key's columns, and with ``_row`` as its last column."""


def find_key(first: GivenBatch, labels: Sequence[RowLabel], stored: StoredLabels, may_replace: bool) -> RowKey | None:
    """Find a key for data that has no column ``_row``. The result is None if its labels do not identify stored rows."""
    names = [] if first.index is None else list(first.index.names)
    if ROW in names:
        return _RowNumbers(names.index(ROW))
    if names == [SAMPLE] and first.index.dtype.kind in "iu":
        _require_one_meaning_of_sample(first, stored)
        return _RowNumbers(0)
    usable = [label for label in labels if label.may_be_key and label.field.name not in PROVENANCE]
    origin = [label for label in labels if label.field.name in PROVENANCE]
    several = (usable[:count] for count in range(2, min(len(usable), _MOST_KEY_FIELDS) + 1))
    for key in (*([label] for label in usable), origin, *several):
        if key and _is_a_key(key, first, stored, may_replace):
            return _StoredKey(key, stored)
    return None


def _require_one_meaning_of_sample(first: GivenBatch, stored: StoredLabels) -> None:
    """Raise if an index named ``sample`` could mean two things.

    ``to_xarray`` uses that name for row numbers. But a Dataset that was written may have had a ``sample`` of its own,
    which is stored under another name.
    """
    field = stored.fields.get(FieldNamer().claim(SAMPLE))
    if field is None or any(column.spec.name == field.name for column in first.columns):
        return
    if not are_equal(stored.live_rows, stored.values(field)[stored.live_rows]).all():
        raise UsageError(
            f"The data's {SAMPLE} may have row numbers, or values of the field {field.name}, and those differ. "
            f"Rename it to {ROW} or to {field.name}."
        )


def _is_a_key(key: Sequence[RowLabel], first: GivenBatch, stored: StoredLabels, may_replace: bool) -> bool:
    others = {column.spec.name for column in first.columns} - {label.place for label in key}
    fields = [label.field for label in key]
    if not others - {*first.indexes, *PROVENANCE} or not stored.identify(fields):
        return False
    rows = stored.rows_with(fields, [label.values("The data", first) for label in key])
    known = rows >= 0
    if not any(label.is_a_field for label in key):
        return bool(known.any())
    if not may_replace:
        return bool(known.mean() > 0.5)
    # With replace=True, the columns may be new values for their fields, and not a key. New values either are unlike the
    # stored ones, or match them only in their own rows.
    if not known.all() and (len(key) > 1 or (rows == np.arange(len(rows)))[known].all()):
        return False
    return len(np.unique(rows[known])) * 2 > len(rows)


def _with_rows(batch: GivenBatch, rows: Array, in_place_of: Sequence[str | int] = ()) -> GivenBatch:
    others = [column for column in batch.columns if column.spec.name not in (ROW, *in_place_of)]
    return batch._replace(columns=[*others, column_of(ROW, rows)])


class _RowNumbers:
    """A key that is a level of the index with the rows' numbers."""

    def __init__(self, level: int) -> None:
        self.name, self._level = "the row numbers in its index", level

    def numbered(self, title: str, batch: GivenBatch) -> GivenBatch:
        if batch.index is None or batch.index.names[self._level : self._level + 1] not in ([ROW], [SAMPLE]):
            raise SourceError(f"{title} lacks the index, by which the first batch names its rows.")
        return _with_rows(batch, level_values(batch.index, self._level))


class _StoredKey:
    """A key of labels whose stored fields have a different combination of values in every row."""

    def __init__(self, key: Sequence[RowLabel], stored: StoredLabels) -> None:
        self._key, self._stored = key, stored
        self.name = " and ".join(label.field.name for label in key)
        self._seen = np.zeros(stored.store.rows, bool)
        self._unknown = 0

    def numbered(self, title: str, batch: GivenBatch) -> GivenBatch:
        keys = [label.values(title, batch) for label in self._key]
        rows = self._stored.rows_with([label.field for label in self._key], keys)

        def spelt(entry: int) -> str:
            return " and ".join(repr(each[entry]) if each.dtype.hasobject else str(each[entry]) for each in keys)

        # An erased row has lost its key, so there may be as many unknown keys as there are erased rows.
        unknown, erased = np.flatnonzero(rows < 0), len(self._stored.store.erased)
        if len(unknown) and not self._unknown and len(unknown) <= erased:
            notice(f"Entries whose {self.name} no row has are taken to be for the {plural(erased, 'erased row')}.")
        self._unknown += len(unknown)
        if self._unknown > erased:
            raise SourceError(
                f"{title} names the {self.name} {spelt(unknown[0])}, which no row has. Correct it or leave it "
                "out. If the entries are in the store's order, pass rows=slice(None)."
            )
        if (again := first_repeated(rows, self._seen)) is not None:
            raise SourceError(
                f"{title} names the {self.name} {spelt(np.flatnonzero(rows == again)[0])} a second time. "
                "Give each row once: a merge repeats a row for each match."
            )
        return _with_rows(batch, rows, [label.place for label in self._key])


def first_repeated(rows: Array, seen: Array) -> int | None:
    """A row that comes twice or is marked in ``seen``, if there is one.

    All ``rows`` are then marked, apart from padding.
    """
    ordered = np.sort(rows[rows != PADDING_ROW])
    repeated = np.concatenate([ordered[seen[ordered]], ordered[1:][ordered[1:] == ordered[:-1]]])
    seen[ordered] = True
    return int(repeated[0]) if len(repeated) else None
