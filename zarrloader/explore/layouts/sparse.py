"""Computes the moments of sparse rows, and draws a sparse sample. The moments count the zeros without making them."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, deviations, is_long_integer
from zarrloader.explore.moments import Moments
from zarrloader.explore.pictures import Picture, draw_spikes, drawable
from zarrloader.rows import Csr, Rows


def moments(rows: Rows, kept: tuple[int, ...]) -> Moments:
    assert isinstance(rows, Csr)
    width, entries = (rows.width, len(rows)) if kept else (1, len(rows) * rows.width)
    columns, values = rows.indices.astype(np.intp) if kept else np.zeros(len(rows.data), np.intp), rows.data
    zeros = entries - np.bincount(columns, minlength=width)
    is_missing = np.isnan(values)
    missing = np.bincount(columns[is_missing], minlength=width)
    if missing.any():
        columns, values = columns[~is_missing], values[~is_missing]

    # The extremes start from any value that the feature has, and stay NaN if it has none.
    any_value = np.full(width, np.nan if values.dtype.kind == "f" else 0, values.dtype)
    any_value[columns] = values
    any_value[zeros > 0] = 0
    low, high = any_value, any_value.copy()
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)

    count = entries - missing
    if (is_infinite := np.isinf(values)).any():
        count -= np.bincount(columns[is_infinite], minlength=width)
        columns, values = columns[~is_infinite], values[~is_infinite]
    wide = values.astype(np.float64)
    base = np.bincount(columns, wide, width) / np.maximum(count, 1)
    wide = deviations(values, base[columns]) if is_long_integer(values.dtype) else wide - base[columns]
    rest = (np.bincount(columns, wide, width) - zeros * base) / np.maximum(count, 1)
    squares = np.bincount(columns, wide * wide, width) + zeros * base**2 - count * rest**2
    return Moments(count, missing, base, rest, np.maximum(squares, 0), low, high)


def draw(sample: Array) -> Picture:
    return draw_spikes(drawable(sample).reshape(-1))
