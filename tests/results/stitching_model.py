"""Stitching in plain NumPy, with a whole row in memory."""

from itertools import product

import numpy as np


def stitched(sizes, origins, patches, axes):
    """``sizes`` and the columns of ``origins`` go along ``axes`` of a patch."""
    last = range(-len(axes), 0)
    patches = [np.moveaxis(patch, axes, last) for patch in patches]
    others, size = patches[0].shape[: -len(axes)], np.array(patches[0].shape[-len(axes) :])
    shape = (*others, *np.maximum(sizes, size))
    from_centre = np.indices(size).T - (size - 1) / 2
    distance, weight = (from_centre**2).sum(-1).T, np.exp(-32 * ((from_centre / size) ** 2).sum(-1)).T
    total, weights = np.zeros(shape), np.zeros(shape)
    nearest, least = np.zeros(shape, patches[0].dtype), np.full(shape, np.inf)
    for origin, patch in zip(origins, patches, strict=True):
        box = (..., *map(slice, origin, origin + size))
        total[box] += weight * patch
        weights[box] += weight
        nearest[box] = np.where(distance < least[box], patch, nearest[box])
        least[box] = np.minimum(distance, least[box])
    row = (total / weights).astype(nearest.dtype) if nearest.dtype.kind == "f" else nearest
    return np.moveaxis(row[(..., *map(slice, sizes))], last, axes)


def grid(sizes, size, strides):
    ends = np.maximum(np.subtract(sizes, size), 0)
    return np.array(list(product(*([*range(0, end, stride), end] for end, stride in zip(ends, strides)))))
