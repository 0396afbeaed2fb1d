"""Reads any rows of a store as ordinary arrays, for ``repo.read`` and ``repo[rows]``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import RowError, UsageError
from zarrloader.store.store import Store
from zarrloader.text import listing


def read_rows(store: Store, rows: int | slice | Iterable[int], names: str | Iterable[str] | None) -> dict[str, Array]:
    numbers = _row_numbers(rows, store.rows)
    if len(store.erased) and len(erased := numbers[np.isin(numbers, store.erased)]):
        # Leaving these rows out would shift the others. A RowError would silently end a loop over the repository.
        raise UsageError(
            f"Rows that have been erased cannot be read: {listing(erased[:1000], 5)}. repo.erased lists them all, "
            'and repo.manifest().rows("all") the rows that are in use.'
        )
    fields = store.pick(store.fields if names is None else names)
    return {field.name: store.decode(field, store.dense(field, numbers)) for field in fields}


def index_rows(store: Store, rows: Any) -> dict[str, Any]:
    """Do what ``repo[rows]`` does. A single number gives one row's values, without a first axis."""
    if isinstance(rows, str | tuple | bool):
        raise UsageError(
            f"A repository is indexed by rows, not by {rows!r}. For some fields, use repo.read(rows, fields)."
        )
    found = read_rows(store, rows, None)
    is_one_row = isinstance(rows, int | np.integer) or getattr(rows, "shape", None) == ()
    return {name: values[0] for name, values in found.items()} if is_one_row else found


def _row_numbers(rows: Any, total: int) -> Array:
    """Turn a slice, a mask, or numbers that may count from the end, into row numbers."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(total))
    numbers = np.atleast_1d(np.asarray(list(rows) if isinstance(rows, Iterator | set) else rows))
    if numbers.dtype == bool and numbers.shape == (total,):
        return np.flatnonzero(numbers)
    if numbers.ndim > 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise UsageError("rows must be a slice, whole row numbers, or a mask with one value for each row.")
    if numbers.size and not -total <= numbers.min() <= numbers.max() < total:
        worst = numbers.max() if numbers.max() >= total else numbers.min()
        raise RowError(f"Row {worst} is out of range: the repository has the rows 0 to {total - 1}.")
    return numbers.astype(np.int64) % total
