"""Checks a loader's option ``weights``, and reads it into the ``WeightTable`` that epochs are drawn from."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import scalar_field, scalar_slabs
from zarrloader.manifest.split_view import SplitView
from zarrloader.order.weights import WeightTable
from zarrloader.store.schema import ROW, SAMPLE
from zarrloader.text import format_shape, plural

_REAL_NUMBERS = "biuf"


def checked_weights(weights: Any, split: SplitView) -> str | Array | None:
    """The option as a field's name, or as a new array with a weight for each row number."""
    if weights is None or isinstance(weights, str):
        return weights
    rows = split.manifest.opened.rows
    if (series := _as_series(weights)) is not None:
        return _by_index(series, split, rows)
    values = np.asarray(weights)
    if values.dtype.kind not in _REAL_NUMBERS or values.ndim != 1:
        raise UsageError(
            f"weights must be a field's name or one number for each row, not {format_shape(values.shape)} "
            f"{values.dtype}. For the same share of every class, use balance."
        )
    if len(values) not in (rows, split.manifest.document.data.rows):
        raise UsageError(
            f"weights has {len(values):,} values, and the repository has {rows:,} rows. Give one for every row, "
            "in whichever split it is."
        )
    return values.copy()


def _as_series(weights: Any) -> Any:
    """The weights as a pandas Series, if they are one or are a DataArray with a coordinate. Otherwise None."""
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if xarray and isinstance(weights, xarray.DataArray) and weights.ndim == 1 and weights.indexes:
        return weights.to_series()
    return weights if pandas and isinstance(weights, pandas.Series) else None


def _by_index(series: Any, split: SplitView, rows: int) -> Array:
    """Match a Series to the rows by its index. Rows that it lacks get NaN, and must not be in the split."""
    index = series.index
    remedy = f"Index it by {ROW}, or pass weights.to_numpy() if it has a value for every row, in store order."
    if index.name not in (None, ROW, SAMPLE) or index.dtype.kind not in "iu" or index.hasnans:
        named = "" if index.name is None else f" {index.name!r}"
        raise UsageError(f"weights is matched by its index, and the index{named} does not hold row numbers. {remedy}")
    if series.dtype.kind not in _REAL_NUMBERS:
        raise UsageError(f"weights must hold numbers, not {series.dtype}. To draw every class equally, use balance.")
    numbers = index.to_numpy(np.int64)
    if len(outside := numbers[(numbers < 0) | (numbers >= rows)]):
        raise UsageError(f"The index of weights has {outside[0]:,}, and the rows are 0 to {rows - 1:,}. {remedy}")
    if not index.is_unique:
        raise UsageError(f"The index of weights has row {index[index.duplicated()][0]:,} more than once. {remedy}")
    is_lacking = split.members.mask(0, rows)
    is_lacking[numbers] = False
    if is_lacking.any():
        raise UsageError(
            f"The index of weights lacks {plural(int(is_lacking.sum()), 'row')} of {split.name!r}, such as row "
            f"{is_lacking.argmax():,}. Give each a weight, with {ROW} as the index."
        )
    values = np.full(rows, np.nan)
    values[numbers] = series.to_numpy(np.float64, na_value=np.nan)
    return values


def weight_table(split: SplitView, weights: str | Array) -> WeightTable:
    members = split.members
    values = _of_field(split, weights) if isinstance(weights, str) else weights[: members.end].astype(np.float64)
    if len(values) < members.end:
        raise UsageError(f"weights has {len(values):,} values, too few for {split.ref}. Give one for every row.")
    values[~members.mask(0, members.end)] = 0
    unusable = ~np.isfinite(values) | (values < 0)
    if unusable.any():
        row = int(unusable.argmax())
        raise UsageError(
            f"In weights, row {row:,} has {values[row]}. Give every row of {split.name!r} a finite weight of 0 or more."
        )
    numbers = split.numbers
    values = split.by_number(values)[: numbers.end]
    values[~numbers.mask(0, numbers.end)] = 0
    if not values.any():
        raise UsageError(
            f"In weights, every row of {split.name!r} has 0, so none can be drawn. Give some rows a weight above 0."
        )
    return WeightTable(numbers, split.order.block_rows, values)


def _of_field(split: SplitView, name: str) -> Array:
    field = scalar_field(split.store, name)
    if field.kind != "number":
        raise UsageError(f"weights needs numbers, and {name!r} holds none. To draw its values equally, use balance.")
    values = np.empty(split.members.end)
    for rows, slab in scalar_slabs(split.store, field, 0, len(values)):
        values[rows] = slab
    return values
