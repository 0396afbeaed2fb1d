"""Reads arrays that have two sample axes, as with ``--sample-axis 0,1``.

One axis runs over series, such as trajectories, and the other over their steps. Ingest stores a row for each step of
each series. ``merge_axes`` does that for an array with both axes, and ``RepeatedRows`` for an array that lacks one or
both.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import copy
from functools import cache
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, Box
from zarrloader.sources.boxes import BoxAccess, BoxReadable, BoxReader
from zarrloader.sources.dense import Concatenated, Derived, Stored, read_whole, shared_reader
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, SampleValues, read_dense
from zarrloader.sources.transpose import (
    RANDOM_BAND_BYTES,
    FilledBox,
    band_reader,
    boxes_of_whole_chunks,
    rows_from_boxes,
)
from zarrloader.sources.values import as_field_values, byte_count, reverse_sample_axes
from zarrloader.sources.views import DataView

#: Short series and small steps are read together up to this size.
_BAND_BYTES = 4 << 20


def merge_axes(data: Data, series: int, steps: int) -> Data:
    """Merge the axes ``series`` and ``steps`` into a new first axis, which has all the steps of one series in turn."""
    rest = (length for axis, length in enumerate(data.shape) if axis not in (series, steps))
    shape = (data.shape[series] * data.shape[steps], *rest)
    if isinstance(data, Stored) and not data.fortran and (series, steps) == (0, 1):
        return Stored(data.extent, data.offset, shape, data.stored, dtype=data.dtype)
    if isinstance(data, Concatenated) and series == 0:
        if not data.stacked:
            return Concatenated([merge_axes(part, series, steps) for part in data.parts], stacked=False)
        if steps == 1:
            return Concatenated(data.parts, stacked=False)
    # A view that keeps each value in its place is applied after the merge, so the array can still be read in parts.
    if isinstance(data, DataView) and not data.axes and data.shape == data.inner.shape:
        outer = copy(data)
        outer.inner, outer.shape = merge_axes(outer.inner, series, steps), shape
        return outer
    if isinstance(data, Derived) and max(series, steps) < len(data.parts[0].shape):
        derived = copy(data)
        derived.parts, derived.shape = [merge_axes(part, series, steps) for part in data.parts], shape
        return derived
    return _MergedAxes(data, series, steps, shape)


class _BandPlan(NamedTuple):
    """Says in which portions an array with merged axes is read.

    ``series`` and ``steps`` are axes in the file's order.
    """

    boxes: BoxAccess
    series: int
    steps: int
    #: The number of series that are read together.
    block: int
    #: The number of steps in one read, if a single series can be read step by step. Otherwise 0.
    steps_at_once: int


class _MergedAxes(DataView):
    """The general case of ``merge_axes``, for arrays whose rows do not already lie in the merged order."""

    def __init__(self, inner: Data, series: int, steps: int, shape: tuple[int, ...]) -> None:
        super().__init__(inner, shape)
        self._series, self._steps, self._length = series, steps, inner.shape[steps]

    @property
    def text_width(self) -> int:
        return self.inner.text_width

    def _boxes(self) -> BoxAccess:
        data = self.inner
        if isinstance(data, BoxReadable) and data.dtype != TEXT:
            return data.boxes()
        # Other arrays are read a whole series at a time, or one step of all series at a time if that is much smaller.
        count, size = data.shape[self._series], byte_count(data.shape, data.dtype)
        is_long = size > count * RANDOM_BAND_BYTES and self._length > count
        along = self._steps if is_long and data.access(self._steps, False) is not Access.WHOLE else self._series

        def open_boxes(file: OpenSource) -> BoxReader:
            read = data.reader(file, along)
            return lambda box: np.moveaxis(read_dense(read, box[along].start, box[along].stop), 0, along)

        chunk = tuple(1 if axis == along else length for axis, length in enumerate(data.shape))
        return BoxAccess(data.shape, chunk, data.dtype, open_boxes)

    def _bands(self) -> _BandPlan:
        boxes = self._boxes()
        series, steps = (len(boxes.shape) - 1 - axis if boxes.reverse else axis for axis in (self._series, self._steps))
        count, step_bytes = boxes.shape[series], max(1, byte_count(self.shape[1:], boxes.stored))
        block = count if boxes.forward_only and series else boxes.chunk[series]
        block = min(count, block * max(1, _BAND_BYTES // max(1, block * self._length * step_bytes)))
        least = boxes.chunk[steps]
        if block > 1 or boxes.forward_only or (least > 1 and least * step_bytes > RANDOM_BAND_BYTES):
            return _BandPlan(boxes, series, steps, block, 0)
        return _BandPlan(boxes, series, steps, block, least * max(1, _BAND_BYTES // (least * step_bytes)))

    def access(self, axis: int, remote: bool) -> Access:
        bands = self._bands()
        if axis or (remote and bands.series):
            return Access.WHOLE
        is_one_block = bands.block == self.inner.shape[self._series]
        block_bytes = bands.block * self._length * byte_count(self.shape[1:], self.dtype)
        if bands.boxes.forward_only or (not bands.steps_at_once and block_bytes > RANDOM_BAND_BYTES):
            return Access.WHOLE if is_one_block else Access.STREAM
        is_boxed = isinstance(self.inner, BoxReadable)
        return Access.RANDOM if is_boxed else self.inner.access(self._series, remote)

    def nearest_start(self, row: int) -> int:
        bands = self._bands()
        can_skip = isinstance(self.inner, BoxReadable) and not bands.boxes.forward_only
        return row - row % (bands.block * self._length) if can_skip else 0

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == 0
        bands = self._bands()
        if bands.series and file.size > file.budget // 4:  # each series is spread over the file
            file.download()
        read_stored = (_read_step_by_step if bands.steps_at_once else _read_series_together)(file, bands)

        def read(start: int, stop: int) -> Array:
            values = np.asarray(read_stored(start, stop))
            values = reverse_sample_axes(values) if bands.boxes.reverse else values
            return values if values.dtype == self.dtype == TEXT else as_field_values(values, self.dtype)

        return read


def _box(bands: _BandPlan, series: slice, steps: slice) -> Box:
    box = [slice(0, length) for length in bands.boxes.shape]
    box[bands.series], box[bands.steps] = series, steps
    return tuple(box)


def _read_step_by_step(file: OpenSource, bands: _BandPlan) -> RowReader:
    """Make a reader that loads a few steps of one series at a time."""
    read_box, length = bands.boxes.open(file), bands.boxes.shape[bands.steps]

    def band_of(row: int) -> tuple[int, int]:
        first = row - row % length % bands.steps_at_once
        return first, min(first + bands.steps_at_once, row - row % length + length)

    def load(start: int, stop: int) -> Array:
        series, step = divmod(start, length)
        values = read_box(_box(bands, slice(series, series + 1), slice(step, step + stop - start)))
        return np.moveaxis(values, (bands.series, bands.steps), (0, 1))[0]

    return band_reader(load, band_of)


def _read_series_together(file: OpenSource, bands: _BandPlan) -> RowReader:
    """Make a reader for series whose values are interleaved in the file.

    It reads a group of series once, and puts their rows in order through a temporary file if memory is short.
    """
    boxes, merged = bands.boxes, (bands.series, bands.steps)
    read_box, spill = boxes.open(file), cache(file.spill)
    count, length = boxes.shape[bands.series], boxes.shape[bands.steps]
    rest = tuple(size for axis, size in enumerate(boxes.shape) if axis not in merged)
    current: dict[int, RowReader] = {}

    def filled_boxes(first: int, size: int) -> Iterator[FilledBox]:
        def read(box: Box) -> Array:
            own = slice(first + box[bands.series].start, first + box[bands.series].stop)
            return read_box((*box[: bands.series], own, *box[bands.series + 1 :]))

        shape = (*boxes.shape[: bands.series], size, *boxes.shape[bands.series + 1 :])
        within = bands.steps + (bands.steps < bands.series)  # where the axis of steps is once the series come first
        for box, values in boxes_of_whole_chunks(
            read, shape, boxes.chunk, boxes.stored, bands.series, file.budget // 3
        ):
            steps, others = box[within], (*box[1:within], *box[within + 1 :])
            values = np.moveaxis(values, within, 1)
            has_all_steps = values.shape[1] == length
            for number, part in enumerate([values.reshape(-1, *values.shape[2:])] if has_all_steps else values):
                row = (box[0].start + number) * length + steps.start
                yield (slice(row, row + len(part)), *others), part

    def read(start: int, stop: int) -> SampleValues:
        first = start // length // bands.block * bands.block
        if first not in current:
            current.clear()
            size = min(bands.block, count - first)
            current[first] = rows_from_boxes(
                file, lambda: filled_boxes(first, size), (size * length, *rest), boxes.stored, spill
            )
        return current[first](start - first * length, min(stop - first * length, bands.block * length))

    return read


class RepeatedRows(DataView):
    """Repeats the entries of an array that lacks one of the two sample axes, or both.

    Each entry along ``axis`` fills ``times`` consecutive rows. After the last entry the first comes again, until there
    are ``rows`` rows.
    """

    def __init__(self, inner: Data, axis: int, times: int, rows: int) -> None:
        super().__init__(inner, (rows, *inner.shape[:axis], *inner.shape[axis + 1 :]))
        self._axis, self._times, self._length = axis, times, (inner.shape or (1,))[axis]
        self.elements = inner.elements
        if inner.nonzeros is not None:
            self.nonzeros = math.ceil(inner.nonzeros * rows / max(1, self._length))

    @property
    def _is_held(self) -> bool:
        """Whether the array is small enough to be read whole."""
        is_dense = self.nonzeros is None and self.elements is None
        return is_dense and byte_count(self.inner.shape, self.dtype) <= _BAND_BYTES

    def access(self, axis: int, remote: bool) -> Access:
        if axis:
            return Access.WHOLE
        return Access.RANDOM if self._is_held else self.inner.access(self._axis, remote)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == 0
        if self._is_held:
            values = np.moveaxis(np.atleast_1d(read_whole(file, self.inner)), self._axis, 0)
            return lambda start, stop: values[np.arange(start, stop) // self._times % self._length]
        read_inner, rows_in_round = shared_reader(file, self.inner, self._axis), self._times * self._length

        def read(start: int, stop: int) -> SampleValues:
            within = start % rows_in_round
            entries = np.arange(within, min(rows_in_round, within + stop - start)) // self._times
            found = read_inner(int(entries[0]), int(entries[-1]) + 1)
            entries -= entries[0]
            return found[entries[entries < len(found)]]

        return read
