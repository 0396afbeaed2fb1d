"""Blends the results for overlapping patches into a whole row, or into any box of it. This module does no I/O.

Floats are averaged with weights that fall off towards a patch's edges. Other values come from the nearest patch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType, lengths_of, spans, whole_box

#: The weights follow a Gaussian. A patch is this many of its standard deviations wide, as in nnU-Net.
_DEVIATIONS_IN_A_PATCH = 8


class Overlap(NamedTuple):
    """The part that one patch and a box have in common, as slices of each."""

    patch: int
    in_patch: Box
    in_box: Box
    #: The patch's weights along each axis on which other patches overlap it too. They are shaped to broadcast.
    weights: tuple[Array, ...]


class _AxisOverlap(NamedTuple):
    """An overlap along one axis."""

    place: int
    in_patch: slice
    in_box: slice
    weights: Array | None = None


@dataclass(frozen=True)
class Covering:
    """The grid of patches that covers one row. Along an axis that is not patched, one patch spans the whole row."""

    shape: tuple[int, ...]
    patch_shape: tuple[int, ...]
    dtype: DType
    #: For each axis: where the patches begin, in ascending order, and the difference between two neighbours' numbers.
    origins: tuple[Array, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(
        cls, sizes: Iterable[int], origins: Array, axes: tuple[int, ...], patch_shape: tuple[int, ...], dtype: DType
    ) -> Covering:
        """``sizes`` are the row's sizes along ``axes``.

        ``origins`` has a line for each patch of the grid, in C order.
        """
        along = {axis: np.unique(column) for axis, column in zip(axes, origins.T)}
        counts, sizes_by_axis = [len(each) for each in along.values()], dict(zip(axes, sizes))
        assert math.prod(counts) == len(origins), "the patches are no grid"
        steps = {axis: math.prod(counts[place + 1 :]) for place, axis in enumerate(axes)}
        every_axis = range(len(patch_shape))
        return cls(
            tuple(int(sizes_by_axis.get(axis, patch_shape[axis])) for axis in every_axis),
            patch_shape,
            dtype,
            tuple(along.get(axis, np.zeros(1, np.int64)) for axis in every_axis),
            tuple(steps.get(axis, 0) for axis in every_axis),
        )

    def cell(self, patch: int) -> Box:
        """The box from a patch's origin up to the origins of the next patches. No later patch overlaps that box."""
        box = []
        for origins, step, size in zip(self.origins, self.steps, self.shape):
            place = patch // step % len(origins) if step else 0
            box.append(slice(int(origins[place]), int(origins[place + 1]) if place + 1 < len(origins) else size))
        return tuple(box)

    def overlaps(self, box: Box) -> Iterator[Overlap]:
        """The patches that overlap a box.

        Their order and weights are the same for any box, so a value is always blended to exactly the same bits.
        """
        along = _weighted if self.dtype.kind in "fc" else _nearest
        for stretches in product(*map(along, self.origins, self.patch_shape, box)):
            places, in_patch, in_box, weights = zip(*stretches)
            shaped = (
                each.reshape(-1, *[1] * (len(box) - 1 - axis)) for axis, each in enumerate(weights) if each is not None
            )
            yield Overlap(sum(map(int.__mul__, places, self.steps)), in_patch, in_box, tuple(shaped))

    def blend_rows(self, patches: Array, count: int) -> Array:
        """Blend ``count`` whole rows at once. ``patches`` has all the patches of each row in turn."""
        patches, box = patches.reshape(count, -1, *self.patch_shape), whole_box(self.shape)
        given = ((each, patches[:, each.patch][:, *each.in_patch]) for each in self.overlaps(box))
        return self.blend(box, given, count)

    def blend(self, box: Box, given: Iterable[tuple[Overlap, Array]], *rows: int) -> Array:
        """Blend one box.

        ``given`` has each of the box's ``overlaps`` in turn, with the patch's values in that overlap.
        """
        shape = (*rows, *lengths_of(box))
        latest, mean = np.empty(shape, self.dtype), np.zeros(shape, complex if self.dtype.kind == "c" else float)
        is_set, differs = np.zeros(shape, bool), np.zeros(shape, bool)
        with np.errstate(all="ignore"):
            for (_, _, in_box, weights), values in given:
                where = (slice(None),) * len(rows) + in_box
                if weights:
                    differs[where] |= is_set[where] & (latest[where] != values)
                    is_set[where] = True
                    mean[where] += values * reduce(np.multiply, weights)
                latest[where] = values
            # A mean of equal values may be rounded to another value, so the mean is used only where the patches
            # disagree.
            if differs.any():
                np.copyto(latest, mean, "same_kind", differs & (latest == latest))
        return latest


def bands(box: Box, most_values: int) -> Iterator[Box]:
    """Cut a box into smaller ones whose values, one box after another, are those of the whole in C order."""
    shape = lengths_of(box)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most_values)
    for before in product(*(range(each.start, each.stop) for each in box[:axis])):
        for start, stop in spans(box[axis].start, box[axis].stop, most_values // math.prod(shape[axis + 1 :])):
            yield *(slice(index, index + 1) for index in before), slice(start, stop), *box[axis + 1 :]


def _reaching(origins: Array, size: int, span: slice) -> range:
    """The positions, along one axis, of the patches that overlap a span."""
    return range(*np.searchsorted(origins, [span.start - size + 1, span.stop]))


def _axis_overlap(place: int, origin: int, start: int, stop: int, span: slice) -> _AxisOverlap:
    start, stop = max(start, span.start), min(stop, span.stop)
    return _AxisOverlap(place, slice(start - origin, stop - origin), slice(start - span.start, stop - span.start))


def _nearest(origins: Array, size: int, span: slice) -> list[_AxisOverlap]:
    """Divide a span so that each value comes from the patch whose centre is nearest. The earlier patch wins a tie."""
    places = _reaching(origins, size, span)
    starts = origins[places.start : places.stop].tolist()
    edges = [span.start, *((one + other + size + 1) // 2 for one, other in pairwise(starts)), span.stop]
    stretches = (
        _axis_overlap(place, origin, *ends, span) for place, origin, ends in zip(places, starts, pairwise(edges))
    )
    return [each for each in stretches if each.in_box.start < each.in_box.stop]


def _weighted(origins: Array, size: int, span: slice) -> list[_AxisOverlap]:
    """Weight the patches along a span. A value's weights add up to 1 along each axis, and so do their products."""
    places = _reaching(origins, size, span)
    starts = origins[places.start : places.stop].tolist()
    stretches = [_axis_overlap(place, origin, origin, origin + size, span) for place, origin in zip(places, starts)]
    if len(stretches) == 1:
        return stretches
    bell = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) * _DEVIATIONS_IN_A_PATCH / size) ** 2)
    total = np.zeros(span.stop - span.start)
    for each in stretches:
        total[each.in_box] += bell[each.in_patch]
    shares = (bell[each.in_patch] / total[each.in_box] for each in stretches)
    return [each if share.min() == 1 else each._replace(weights=share) for each, share in zip(stretches, shares)]
