"""Measures whether two lists of samples depend on each other in any way, by their distance correlation.

``loader_order.py`` uses this to tell which rows some predictions were made from.
"""

from __future__ import annotations

import math

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.rows import Csr, Ragged, Rows, Streamed

#: The ``strength`` of independent samples is at most about a chi-squared variable with one degree of freedom. Such a
#: variable exceeds this value less than once in a million times.
BEYOND_CHANCE = 25
_MOST_COLUMNS = 2048


def as_points(rows: Rows) -> Array:
    """Reduce each row to a vector of at most ``_MOST_COLUMNS`` numbers. Rows of text stay as they are."""
    if isinstance(rows, Streamed):
        return _streamed_as_point(rows)
    if isinstance(rows, Ragged):
        means = [sample.real.astype(np.float64).mean() if sample.size else 0 for sample in rows.flat_rows()]
        return np.column_stack([rows.shapes, means])
    if isinstance(rows, Csr) and rows.width > _MOST_COLUMNS:
        rows = rows.columns(np.linspace(0, rows.width - 1, _MOST_COLUMNS).astype(np.int64))
    values = rows.to_dense()
    if values.dtype == TEXT:
        return values.copy()
    flat = values.reshape(len(values), -1)
    return flat[:, :: -(-flat.shape[1] // _MOST_COLUMNS)].real.astype(np.float64)


def _streamed_as_point(row: Streamed) -> Array:
    """The same vector that the row would give if it were in memory."""
    size = math.prod(row.shape)
    if row.is_ragged:
        return np.column_stack([row.shapes, [sum(run.real.astype(np.float64).sum() for run in row.runs()) / size]])
    step, at, parts = -(-size // _MOST_COLUMNS), 0, []
    for run in row.runs():
        parts.append(run[-at % step :: step].real.astype(np.float64))
        at += len(run)
    return np.concatenate(parts)[None]


def distances(points: Array) -> Array:
    """The distances between all pairs of points.

    They are centred, so that their mean product with the distances of independent points is zero.
    """
    if points.dtype == TEXT:
        codes = np.unique(np.array([hash(text) for text in points.tolist()]), return_inverse=True)[1]
        between = (codes[:, None] != codes).astype(np.float64)
    else:
        with np.errstate(all="ignore"):
            finite = np.nan_to_num(points, nan=0, posinf=0, neginf=0)
            scaled = np.nan_to_num((finite - finite.mean(axis=0)) / finite.std(axis=0), nan=0, posinf=0, neginf=0)
        squares = (scaled**2).sum(axis=1)
        between = np.sqrt(np.maximum(squares[:, None] + squares - 2 * scaled @ scaled.T, 0))
    count, sums = len(points), between.sum(axis=1)
    between += sums.sum() / (count - 1) / (count - 2) - (sums[:, None] + sums) / (count - 2)
    np.fill_diagonal(between, 0)
    return between


def strength(first: Array, second: Array) -> float:
    """How strongly two results of ``distances`` depend on each other: their correlation times the number of points."""
    spreads = np.vdot(first, first), np.vdot(second, second)
    if min(spreads) < 1e-3:  # all points are equally far apart, so what is left is rounding error
        return 0.0
    return float(len(first) * np.vdot(first, second) / np.sqrt(spreads[0] * spreads[1]))
