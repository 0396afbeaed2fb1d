"""Arrays that rearrange another array as it is read: they transpose, cut or pad it, or add missing rows or columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.casting import Cast
from zarrloader.rows import Csr
from zarrloader.sources.dense import shared_reader
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, SampleValues, read_dense

#: Stands for a column that a file lacks.
ABSENT = -1
_EXACT = Cast(advice=", which it needs to hold NaN. Ask for integers, and so zeros, with --dtype.")
_EXACT_BESIDE_GAPS = Cast(advice=", which it needs for the times that it lacks. Give all files the same times.")


class DataView(Data):
    """The base of arrays that are read from ``inner``, and that cost as much to read.

    ``axes`` gives the axis of ``inner`` for each axis of the view. It is empty if they are the same.
    """

    def __init__(self, inner: Data, shape: tuple[int, ...], axes: Sequence[int] = ()) -> None:
        self.inner, self.shape, self.dtype = inner, shape, inner.dtype
        self.axes = axes

    @property
    def holds_lock(self) -> bool:
        return self.inner.holds_lock

    def stored_fraction(self) -> float:
        return self.inner.stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        return self.inner.access(self.axes[axis] if self.axes else axis, remote)


class Reoriented(DataView):
    """Reverses the axes in ``backwards``, and then puts all the axes in the given ``order``."""

    def __init__(self, inner: Data, order: Sequence[int], backwards: Sequence[int]) -> None:
        super().__init__(inner, tuple(inner.shape[axis] for axis in order), order)
        self._backwards = tuple(backwards)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        along, count = self.axes[axis], self.shape[axis]
        read_inner = self.inner.reader(file, along)

        def read(start: int, stop: int) -> Array:
            if along in self._backwards:
                start, stop = count - stop, count - start
            values = np.moveaxis(read_dense(read_inner, start, stop), 0, along)
            return np.moveaxis(np.flip(values, self._backwards).transpose(self.axes), axis, 0)

        return read


class FillPadded(DataView):
    """Extends an array to a larger shape with a fill value."""

    def __init__(self, written: Data, shape: tuple[int, ...], fill: Any) -> None:
        super().__init__(written, shape)
        self._fill = fill

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_written, written_rows = self.inner.reader(file, axis), self.inner.shape[axis]
        sample_shape = (*self.shape[:axis], *self.shape[axis + 1 :])

        def read(start: int, stop: int) -> Array:
            out = np.full((stop - start, *sample_shape), self._fill, self.dtype)
            if start < written_rows:
                values = read_dense(read_written, start, min(stop, written_rows))
                out[tuple(map(slice, values.shape))] = values
            return out

        return read


class WithMissingRows(DataView):
    """Spreads an array's entries along ``axis`` to the rising ``places`` among ``count``.

    The other entries are missing.
    """

    def __init__(self, inner: Data, axis: int, places: Array, count: int) -> None:
        super().__init__(inner, (*inner.shape[:axis], count, *inner.shape[axis + 1 :]))
        self._axis, self._places = axis, places
        if inner.dtype.kind in "biu":
            self.dtype = np.result_type(inner.dtype, np.float32)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == self._axis
        read_inner = shared_reader(file, self.inner, axis)

        def read(start: int, stop: int) -> Array:
            out = np.full((stop - start, *self.shape[:axis], *self.shape[axis + 1 :]), None, self.dtype)
            first, end = np.searchsorted(self._places, [start, stop]).tolist()
            if first < end:
                values = _EXACT_BESIDE_GAPS.apply(read_dense(read_inner, first, end), self.dtype, file.source.url)
                out[self._places[first:end] - start] = values
            return out

        return read


class RowRange(DataView):
    """The ``count`` entries from ``first`` on along ``axis``. It can be read only along that axis."""

    def __init__(self, inner: Data, axis: int, first: int, count: int) -> None:
        super().__init__(inner, (*inner.shape[:axis], count, *inner.shape[axis + 1 :]))
        self._axis, self._first = axis, first

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == self._axis
        read_inner = shared_reader(file, self.inner, axis)
        return lambda start, stop: read_inner(self._first + start, self._first + stop)


class WithAbsentColumns(DataView):
    """A matrix of samples by features that also has the features which its file lacks. These are NaN or zero.

    ``columns`` has the position of each feature in ``inner``, or ``ABSENT``. The samples of ``inner`` run along
    ``axis``, and the view can only be read along its first axis.
    """

    def __init__(self, inner: Data, axis: int, columns: Sequence[int], with_nan: bool) -> None:
        super().__init__(inner, (inner.shape[axis], len(columns)), (axis, 1 - axis))
        self.columns, self.with_nan, self.nonzeros = columns, with_nan, inner.nonzeros
        if with_nan:
            self.dtype = np.result_type(inner.dtype, np.float16 if inner.dtype.kind == "f" else np.float32)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_inner = shared_reader(file, self.inner, self.axes[0])
        columns = np.array(self.columns)
        present = np.flatnonzero(columns != ABSENT)
        taken, width = columns[present], len(columns)

        def read(start: int, stop: int) -> SampleValues:
            rows = read_inner(start, stop)
            if isinstance(rows, Csr):
                rows = rows.columns(taken)
                return Csr(rows.data, present[rows.indices].astype(np.int32), rows.indptr, width)
            assert isinstance(rows, np.ndarray)
            out = np.full((len(rows), width), np.nan if self.with_nan else 0, self.dtype)
            out[:, present] = _EXACT.apply(rows[:, taken], self.dtype, f"In {file.source.url}")
            return out

        return read
