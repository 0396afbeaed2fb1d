"""Statistics and pictures of sparse rows. The zeros are counted, never expanded."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.explore.moments import Moments
from zarrloader.explore.pictures import Picture, draw_spikes, drawable
from zarrloader.rows import Csr, Rows


def moments(rows: Rows) -> Moments:
    assert isinstance(rows, Csr)
    width = rows.width
    zeros = len(rows) - np.bincount(rows.indices, minlength=width)
    valid = ~np.isnan(rows.data)
    columns, values = rows.indices[valid], rows.data[valid]
    count = zeros + np.bincount(columns, minlength=width)
    wide = values.astype(np.float64)
    mean = np.bincount(columns, wide, width) / np.maximum(count, 1)
    squares = np.bincount(columns, (wide - mean[columns]) ** 2, width) + zeros * mean**2

    # The extremes start from any value that the feature has, and stay NaN if it has none.
    any_value = np.full(width, np.nan if values.dtype.kind == "f" else 0, values.dtype)
    any_value[columns] = values
    any_value[zeros > 0] = 0
    low, high = any_value, any_value.copy()
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    return Moments(count, mean, squares, low, high)


def draw(sample: Array) -> Picture:
    return draw_spikes(drawable(sample).reshape(-1))
