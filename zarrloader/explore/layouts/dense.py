"""Statistics and pictures of dense rows."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.explore.moments import Moments
from zarrloader.explore.pictures import Picture, draw_image, draw_lines, drawable
from zarrloader.rows import Rows

#: A matrix with at most so many channels, each longer than this, is taken for a recording and not for an image.
_MOST_CHANNELS = 6
_LONGEST_IMAGE_STRIP = 16


def moments(rows: Rows) -> Moments:
    values = rows.to_dense().reshape(len(rows), -1)
    wide = values.astype(np.float64)
    missing = np.isnan(wide)
    any_missing = missing.any()  # mostly there is none, and masking would cost three more passes
    count = np.full(wide.shape[1], len(wide))
    if any_missing:
        count -= missing.sum(axis=0)
        wide[missing] = 0
    mean = wide.sum(axis=0) / np.maximum(count, 1)
    wide -= mean
    if any_missing:
        wide[missing] = 0
    squares = np.einsum("ij,ij->j", wide, wide)
    return Moments(count, mean, squares, low=np.fmin.reduce(values), high=np.fmax.reduce(values))


def draw(sample: Array) -> Picture:
    sample = drawable(sample)
    few_long_channels = min(sample.shape) <= _MOST_CHANNELS and max(sample.shape) > _LONGEST_IMAGE_STRIP
    if sample.ndim == 1 or (sample.ndim == 2 and few_long_channels):
        return draw_lines(sample)
    return draw_image(sample)
