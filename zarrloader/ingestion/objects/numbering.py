"""Finds the stored row for each entry that is given to ``add_fields``.

There are three ways, and ``numbering_for`` chooses one from the first batch. The call's ``rows`` may name the rows. The
data may name them, in a column ``_row`` or by a key such as an id. Or the entries go by position, if nothing suggests
that they are in another order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import RowError, SourceError, UsageError
from zarrloader.ingestion.objects.columns import GivenColumn, column_of
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.loader_order import LoaderOrderCheck
from zarrloader.ingestion.objects.positions import LabelCheck, PositionCheck, require_in_order, require_order_of_rows
from zarrloader.ingestion.objects.python_values import is_a
from zarrloader.ingestion.objects.row_keys import RowKey, find_key, first_repeated
from zarrloader.ingestion.objects.row_labels import StoredLabels, labels_of
from zarrloader.store.schema import PADDING_ROW, ROW
from zarrloader.store.store import Store
from zarrloader.text import notice, plural
from zarrloader.writing.stream import Slab


class Numbering(ABC):
    """One way to find the rows of all the batches."""

    #: Set if the data has as many entries as the store had rows before an append. See ``GivenValues``.
    row_count_error: SourceError | None = None

    @abstractmethod
    def numbered(self, title: str, batch: GivenBatch) -> tuple[GivenBatch, Array]:
        """The batch without its key columns, and the number of each entry's row."""

    def look_at(self, numbers: Array, slab: Slab) -> None:  # noqa: B027
        """Receives the values as they are read, for checks that need them."""

    @abstractmethod
    def finish(self) -> None:
        """Raise for any problem that shows only once all the data has arrived."""


def numbering_for(
    first: GivenBatch, rows: Any, store: Store, may_replace: bool, order_check: LoaderOrderCheck
) -> Numbering:
    stored = StoredLabels(store)
    if _own_numbers(first) is not None and rows is not None and ROW not in first.indexes:
        raise UsageError(f"The data has {ROW}, and rows is given too. Leave one of them out.")
    if rows is not None:
        return _ByRowsArgument(first, _with_length(rows), stored, order_check)
    if _own_numbers(first) is not None:
        return _ByRowColumnOrKey(first, stored, None)
    labels = labels_of(first, stored)
    if key := find_key(first, labels, stored, may_replace):
        notice(f"The data is joined by {key.name}.")
        return _ByRowColumnOrKey(first, stored, key)
    return _ByPosition(PositionCheck(first, labels, stored), stored, order_check)


def _own_numbers(batch: GivenBatch) -> GivenColumn | None:
    return next((column for column in batch.columns if column.spec.name == ROW), None)


class _ByRowColumnOrKey(Numbering):
    """Each batch names its rows, in a column ``_row`` or by a key."""

    def __init__(self, first: GivenBatch, stored: StoredLabels, key: RowKey | None) -> None:
        self._key, self._seen = key, np.zeros(stored.store.rows, bool)
        # Any identifiers are checked too. They disagree with row numbers that come from another repository, or from a
        # data frame that was renumbered.
        labels = [] if key else [each for each in labels_of(first, stored) if each.may_be_key]
        identifiers = [each for each in labels if each.field.dtype.kind != "f" and stored.identify([each.field])]
        self._labels = LabelCheck(identifiers, stored, f"Leave out either that or {ROW}.")

    def numbered(self, title: str, batch: GivenBatch) -> tuple[GivenBatch, Array]:
        batch = self._key.numbered(title, batch) if self._key else batch
        own = _own_numbers(batch)
        if own is None:
            raise _mixed(title)
        numbers = _whole_numbers(own, f"{title}: {ROW}")
        _require_in_range(numbers, PADDING_ROW, len(self._seen))
        _require_new(title, numbers, self._seen)
        self._labels.check(title, batch, numbers)
        return batch, numbers

    def finish(self) -> None:
        self._labels.finish()


class _ByRowsArgument(Numbering):
    """The argument ``rows`` names the rows."""

    def __init__(self, first: GivenBatch, rows: Any, stored: StoredLabels, order_check: LoaderOrderCheck) -> None:
        self._store, self._order_check = stored.store, order_check
        self._means_position = isinstance(rows, slice) and rows == slice(None)
        self._numbers, self._is_a_mask = _passed_rows(rows, stored)
        self._used, self._seen = 0, np.zeros(stored.store.rows, bool)
        self._open_from = (rows.start or 0) if isinstance(rows, slice) and rows.stop is None else None
        if self._is_a_mask and len(rows) < stored.store.rows:
            self.row_count_error = _miscounted(
                f"a mask for {len(rows):,} of the {stored.store.rows:,} rows", stored.store
            )
        labels = [] if self._means_position else labels_of(first, stored)
        labels = [each for each in labels if each.may_be_key]
        self._labels = LabelCheck(
            labels, stored, "Leave rows out to join by those labels, or give only the new values, in the order of rows."
        )
        is_paired = is_a(rows, "pandas", "Series") and first.index is not None and rows.index.equals(first.index)
        self._index_is_free = not (self._means_position or is_paired or any(each.place == 0 for each in labels))
        if is_a(rows, "pandas", "Series") and not self._is_a_mask and _is_reordered(rows.index, first.index):
            raise UsageError("rows and the data have their index in different orders. Take both from one frame.")

    def numbered(self, title: str, batch: GivenBatch) -> tuple[GivenBatch, Array]:
        if _own_numbers(batch) is not None and ROW not in batch.indexes:
            raise _mixed(title)
        start, self._used = self._used, self._used + batch.rows
        if self._used > len(self._numbers):
            raise self._miscounted("at least ")
        numbers = self._numbers[start : self._used]
        _require_new(title, numbers, self._seen)
        self._labels.check(title, batch, numbers)
        if self._is_a_mask:
            require_in_order(batch.index, "The data's")
        elif self._index_is_free and batch.index is not None:
            require_order_of_rows(batch.index, self._numbers, start)
        # Checked at once, since a model may take hours over the other batches.
        if not start and not self._means_position:
            self._order_check.require_order(numbers[:1])
        return batch, numbers

    def look_at(self, numbers: Array, slab: Slab) -> None:
        if not self._means_position:
            self._order_check.keep(numbers, slab)

    def finish(self) -> None:
        if self._used != len(self._numbers):
            self.row_count_error = self._miscounted("")
            if not (self._open_from is not None and _once_had(self._store, self._open_from + self._used)):
                raise self.row_count_error
        self._labels.finish()
        if not self._means_position:
            self._order_check.require_order(self._numbers[: self._used])
        self._order_check.check_values()

    def _miscounted(self, bound: str) -> SourceError:
        return _miscounted(f"{bound}{plural(self._used, 'row')}, and rows names {len(self._numbers):,}", self._store)


class _ByPosition(Numbering):
    """Nothing names the rows, so the entries must be in the store's order."""

    def __init__(self, check: PositionCheck, stored: StoredLabels, order_check: LoaderOrderCheck) -> None:
        self._check, self._store, self._order_check = check, stored.store, order_check
        #: A loader skips erased rows, so values that come from a loader have no entries for them.
        self._numbers = stored.live_rows if order_check.yields_every_row() else np.arange(stored.store.rows)
        self._used = 0
        self._batch_rows: list[int] = []

    def numbered(self, title: str, batch: GivenBatch) -> tuple[GivenBatch, Array]:
        if _own_numbers(batch) is not None:
            raise _mixed(title)
        self._order_check.yields_every_row()
        start, self._used = self._used, self._used + batch.rows
        if self._used > len(self._numbers):
            raise self._miscounted("at least ")
        self._batch_rows.append(batch.rows)
        self._check.check(title, batch, self._numbers[start : self._used])
        return batch, self._numbers[start : self._used]

    def look_at(self, numbers: Array, slab: Slab) -> None:
        self._order_check.keep(numbers, slab)

    def finish(self) -> None:
        self._order_check.yields_every_row()
        if self._used != len(self._numbers):
            self.row_count_error = self._miscounted("")
            if not _once_had(self._store, self._used):
                raise self.row_count_error
        self._check.finish()
        self._order_check.check_batch_count(len(self._batch_rows), self._batch_rows[0])
        self._order_check.check_values()

    def _miscounted(self, bound: str) -> SourceError:
        counts = f"{bound}{plural(self._used, 'row')}, and the repository has {len(self._numbers):,}"
        return _miscounted(counts, self._store)


def _is_reordered(index: Any, other: Any) -> bool:
    return other is not None and len(index) == len(other) and not index.equals(other) and index.isin(other).all()


def _once_had(store: Store, rows: int) -> bool:
    return any(snapshot.rows == rows for snapshot in store.catalogue.history)


def _miscounted(counts: str, store: Store) -> SourceError:
    erased = ' For all but the erased rows, pass rows=repo.manifest().rows("all").' if len(store.erased) else ""
    return SourceError(
        f"The data has {counts}. Give one entry for each, or say which rows are meant: with {ROW} in each batch, "
        f"or with rows, as in rows=data.index.{erased}"
    )


def _mixed(title: str) -> SourceError:
    return SourceError(
        f"{title} and the first batch differ in whether they have {ROW}. Give it in every batch, or in none."
    )


def _require_new(title: str, numbers: Array, seen: Array) -> None:
    if (again := first_repeated(numbers, seen)) is not None:
        raise SourceError(
            f"{title} gives row {again} a second time. Give each row once: "
            "take batches from one epoch of a loader without balance."
        )


def _passed_rows(rows: Any, stored: StoredLabels) -> tuple[Array, bool]:
    """The row numbers that ``rows`` stands for, as in ``Repository.read``, and whether it was a mask."""
    total = stored.store.rows
    if isinstance(rows, slice):
        return np.arange(*rows.indices(total)), False
    column = column_of("rows", rows)
    if column.spec.dtype == bool and _once_had(stored.store, column.rows) and not column.spec.shape:
        if is_a(rows, "pandas", "Series"):
            mask = GivenBatch([column], index=rows.index)
            require_in_order(rows.index, "The mask's")
            labels = LabelCheck(labels_of(mask, stored), stored, "Put the mask in the store's order.")
            labels.check("rows", mask, np.arange(column.rows))
        return np.flatnonzero(column.read(0, column.rows).to_dense()), True
    numbers = _whole_numbers(column, "rows")
    _require_in_range(numbers, -total, total)
    return numbers % total, False


def _with_length(rows: Any) -> Any:
    if isinstance(rows, set):
        raise UsageError("rows is a set, which has no order to match the values'. Give a list.")
    if isinstance(rows, slice) or hasattr(rows, "__len__"):
        return rows
    return list(rows) if isinstance(rows, Iterator) else [rows]


def _whole_numbers(column: GivenColumn, what: str) -> Array:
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
