"""Checks that entries which go to their rows by position are really in that order.

The data's labels may show otherwise (see ``row_labels.py``), and so may a store that was shuffled when it was written.
``numbering.py`` runs these checks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.row_labels import (
    RowLabel,
    StoredLabels,
    are_equal,
    as_counts,
    level_values,
    renamed_identifiers,
    sort_of,
)
from zarrloader.store.schema import PADDING_ROW, ROW, SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store

BY_POSITION = "If the entries are in the store's order, pass rows=slice(None)."
_NAME_THE_ROWS = f"Name the rows with a stored identifier, as a column or as the index, or with {ROW}."

#: The names that pandas and Polars give a column that they make from an index or from row numbers.
_FORMER_INDEXES = ("index", "level_0", "Unnamed: 0", "__index_level_0__", "row_nr")


class LabelCheck:
    """Compares the data's labels with the stored values of the rows that the entries are going to."""

    def __init__(self, labels: Sequence[RowLabel], stored: StoredLabels, next_step: str) -> None:
        self._labels, self._stored, self._next_step = labels, stored, next_step
        #: For each column that may hold new values: the hashes of the values that differ, given and stored.
        self._hashes: dict[RowLabel, list[Array]] = defaultdict(list)
        self._first_difference: dict[RowLabel, str] = {}

    def check(self, title: str, batch: GivenBatch, numbers: Array) -> None:
        entries = np.flatnonzero((numbers != PADDING_ROW) & ~np.isin(numbers, self._stored.store.erased))
        for label in self._labels:
            given, stored = label.values(title, batch)[entries], self._stored.values(label.field)[numbers[entries]]
            differs = np.flatnonzero(~are_equal(given, stored))
            if not len(differs):
                continue
            first = differs[0]
            difference = (
                f"its {label.title} has {given[first]} where row {numbers[entries[first]]} "
                f"has the {label.field.name} {stored[first]}"
            )
            if not label.is_a_field:
                raise self._refusal(difference)
            self._first_difference.setdefault(label, difference)
            self._hashes[label].append(np.stack([_hashes(each[differs], stored) for each in (given, stored)]))

    def finish(self) -> None:
        """Raise if a column has the stored values in another order, which shows that the data was sorted.

        A column with different values is fine, since it replaces its field.
        """
        for label, difference in self._first_difference.items():
            hashes = np.concatenate(self._hashes[label], axis=1)
            distinct, codes = np.unique(hashes.ravel(), return_inverse=True)
            given, stored = (np.bincount(each, minlength=len(distinct)) for each in codes.reshape(2, -1))
            moved = int(np.minimum(given, stored).sum())
            # The given values may include those of erased rows, which are no longer stored, so that many may be
            # unmatched.
            if hashes.shape[1] - moved <= min(len(self._stored.store.erased), moved):
                raise self._refusal(f"{difference}, and has the stored values in another order")

    def _refusal(self, difference: str) -> UsageError:
        return UsageError(f"The data does not line up with the stored rows: {difference}. {self._next_step}")


def _hashes(values: Array, like: Array) -> Array:
    """Hashes that are equal for equal values, even if ``values`` and ``like`` have different dtypes."""
    from pandas.util import hash_array

    if sort_of(values) == sort_of(like):
        values = values.astype(np.float64 if sort_of(like) == "number" else like.dtype)
    return hash_array(values)


class PositionCheck:
    """The checks for data that names no rows, and is given without ``rows``."""

    def __init__(self, first: GivenBatch, labels: Sequence[RowLabel], stored: StoredLabels) -> None:
        self._stored = stored
        self._known_levels = sum(isinstance(label.place, int) for label in labels)
        self._shuffled_from = _first_shuffled_row(stored.store)
        self._labels = LabelCheck(
            [*labels, *renamed_identifiers(first, stored)], stored, f"{_NAME_THE_ROWS} {BY_POSITION}"
        )
        self._last_label: Any = None
        self._each_counts_from_zero = True

    def check(self, title: str, batch: GivenBatch, numbers: Array) -> None:
        self._labels.check(title, batch, numbers)
        if batch.index is not None and self._known_levels < batch.index.nlevels:
            self._check_unknown_index(batch.index, numbers)
        for column in batch.columns if len(batch.columns) > 1 else ():
            if column.spec.name in _FORMER_INDEXES and column.spec.name not in self._stored.fields:
                _require_rising(column)
        if numbers[-1] >= self._shuffled_from:
            raise UsageError(
                f"{self._stored.store.storage.url} was shuffled when it was written, so an entry's position may count "
                f"in the store or in its sources. {_NAME_THE_ROWS} For the order of the sources, give the columns "
                f"{SOURCE_ROW} and, if there were several, {SOURCE_FILE}. {BY_POSITION}"
            )

    def finish(self) -> None:
        self._labels.finish()

    def _check_unknown_index(self, index: Any, numbers: Array) -> None:
        """Raise unless an index that matches no field is harmless: it only counts the entries, or is a rising time."""
        counts = as_counts(index)
        self._each_counts_from_zero &= counts is not None and bool((counts == np.arange(len(counts))).all())
        if self._each_counts_from_zero:
            self._last_label = len(index) - 1
            return
        if counts is not None:
            is_plain = index.name is None or bool((counts == numbers).all())
            index = counts
        else:
            is_an_axis = index.nlevels == 1 and level_values(index, 0).dtype.kind in "fmM"
            has_times = any(field.kind == "time" for field in self._stored.fields.values())
            is_plain = bool(self._known_levels) or (is_an_axis and not has_times)
        try:
            rises = (index[1:] > index[:-1]).all() and (self._last_label is None or index[0] > self._last_label)
        except TypeError:
            rises = False
        self._last_label = index[-1]
        if not (rises and is_plain):
            problem = "matches no stored field" if rises else "is out of order, and matches no stored field"
            as_numbers = "If the index has the rows' numbers, pass rows=data.index. " if counts is not None else ""
            raise UsageError(
                f"The data's index {problem}, so it is not clear which row each value is for. "
                f"{as_numbers}{_NAME_THE_ROWS} {BY_POSITION}"
            )


def _require_rising(column: GivenColumn) -> None:
    if column.spec.shape or column.spec.dtype.kind not in "iu":
        return
    values = column.read(0, column.rows).to_dense()
    if (values[1:] < values[:-1]).any() and len(np.unique(values)) == len(values):
        raise UsageError(
            f"The data's column {column.spec.name} looks like an index from before it was sorted. "
            f"If that has the rows' numbers, rename it to {ROW}. {BY_POSITION}"
        )


def _first_shuffled_row(store: Store) -> int:
    """The first row that came before the previous row in the sources. If there is none, the number of rows."""
    last_file, last_place = np.int64(-1), np.int64(-1)
    for start, slab in store.slabs(store.fields[SOURCE_ROW]):
        rows = np.setdiff1d(np.arange(start, start + len(slab)), store.erased, assume_unique=True)
        files = np.append(last_file, store.arrays[SOURCE_FILE].slice(start, start + len(slab))[rows - start])
        places = np.append(last_place, slab.to_dense()[rows - start])
        # A file that holds several splits appears once for each, and continues where it stopped. That is no shuffle.
        steps_back = np.where(np.diff(files) == 0, np.diff(places) < 0, (np.diff(files) < 0) & (places[1:] == 0))
        if steps_back.any():
            return int(rows[np.argmax(steps_back)])
        last_file, last_place = files[-1], places[-1]
    return store.rows


def require_in_order(index: Any, what: str) -> None:
    """Raise if an index of integers is out of order. A mask always names its rows in the store's order."""
    if index is not None and index.dtype.kind in "iu" and not index.is_monotonic_increasing:
        raise UsageError(
            f"{what} index is out of order, and a mask names rows in the store's order. Sort it by its index, "
            "or give rows as numbers, one for each entry."
        )


def require_order_of_rows(index: Any, rows: Array, start: int) -> None:
    """Raise if a batch's index contradicts ``rows``, from whose position ``start`` on the batch takes its rows.

    It does so if it has the same row numbers in another order, or shows that the data was sorted.
    """
    counts, numbers, places = as_counts(index), rows[start : start + len(index)], np.arange(len(index))
    if counts is None or any(np.array_equal(counts, each) for each in (numbers, places, start + places)):
        return
    was_sorted = (counts[1:] < counts[:-1]).any() and (numbers[1:] > numbers[:-1]).all()
    if np.isin(counts, rows).all() or (was_sorted and len(np.unique(counts)) == len(counts)):
        raise UsageError(
            "The data's index has another order than rows, so it is not clear which row each value is for. If the "
            "index has row numbers, pass rows=data.index. If the entries are in the order of rows, give plain arrays."
        )
