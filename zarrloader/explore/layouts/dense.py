"""Computes the moments of dense rows, and draws a dense sample."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from zarrloader.arrays import Array, deviations, is_long_integer
from zarrloader.explore.moments import Moments
from zarrloader.explore.pictures import Picture, draw_image, draw_lines, drawable
from zarrloader.rows import Rows

#: A matrix is drawn as a recording, and not as an image, if its short side is at most the first of these numbers and
#: its long side is above the second.
_MOST_CHANNELS = 6
_LONGEST_IMAGE_STRIP = 16
#: The float64 copy of this many values stays in the processor's cache.
_VALUES_AT_A_TIME = 1 << 17
_LONG_RUN = 32


def moments(rows: Rows, kept: tuple[int, ...]) -> Moments:
    """``kept`` has the axes of a sample that keep separate statistics, in ascending order. The others are pooled."""
    values = rows.to_dense()
    last = [axis + 1 for axis in kept]
    first = [axis for axis in range(values.ndim) if axis not in last]
    features = math.prod(values.shape[axis] for axis in last)
    # NumPy is quick only along a long run of memory: that of the features, or else that of one feature's values.
    if features >= _LONG_RUN and first[-1] < last[0]:
        table = values.reshape(-1, features)
    else:
        table = np.ascontiguousarray(values.transpose(last + first)).reshape(features, -1).T
    parts = max(1, len(table) // max(_LONG_RUN, _VALUES_AT_A_TIME // features))
    return reduce(Moments.merged, map(_of_columns, np.array_split(table, parts)))


def _of_columns(values: Array) -> Moments:
    """The moments of each column of a 2-D array."""
    is_time = values.dtype.kind in "mM"
    wide = values.astype(np.float64)
    count, missing = np.full(wide.shape[1], len(wide)), np.zeros(wide.shape[1], np.int64)
    sums, left_out = wide.sum(axis=0), None
    if is_time or not np.isfinite(sums).all():  # masking costs several passes, and is seldom needed
        left_out = ~np.isfinite(values if is_time else wide)
        count -= np.count_nonzero(left_out, axis=0)
        missing += np.count_nonzero(np.isnan(values), axis=0)
    # NumPy compares float16 slowly.
    compared = wide if values.dtype == np.float16 else values
    least, greatest = (np.minimum, np.maximum) if left_out is None else (np.fmin, np.fmax)
    low, high = (extreme.reduce(compared).astype(values.dtype, copy=False) for extreme in (least, greatest))
    if left_out is not None:
        np.copyto(wide, 0, where=left_out)
        sums = wide.sum(axis=0)
    base, rest = sums / np.maximum(count, 1), np.zeros(len(sums))
    if is_time or (is_long_integer(values.dtype) and max(-int(low.min()), int(high.max())) > 2**53):
        wide = deviations(values, base)
    else:
        wide -= base
    if left_out is not None:
        np.copyto(wide, 0, where=left_out)
    if values.dtype.itemsize > 4:
        rest = wide.sum(axis=0) / np.maximum(count, 1)
    squares = np.maximum(np.einsum("ij,ij->j", wide, wide) - count * rest * rest, 0)
    return Moments(count, missing, base, rest, squares, low, high)


def draw(sample: Array) -> Picture:
    sample = drawable(sample)
    few_long_channels = min(sample.shape) <= _MOST_CHANNELS and max(sample.shape) > _LONGEST_IMAGE_STRIP
    if sample.ndim == 1 or (sample.ndim == 2 and few_long_channels):
        return draw_lines(sample)
    return draw_image(sample)
