"""Dense arrays that the formats are built from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from zarrloader.arrays import TEXT, Array, DType, offsets_of, spans
from zarrloader.sources.file import Extent, OpenSource
from zarrloader.sources.protocol import MOST_HEADER_BYTES, Access, Data, RowReader, read_dense
from zarrloader.sources.transpose import Tile, from_tiles
from zarrloader.sources.values import byte_count, plain, plain_dtype

#: Up to this many stretches a slab, reading each directly beats transposing through a temporary file.
_MOST_STRIDES = 256


def read_whole(file: OpenSource, data: Data) -> Array:
    """All of an array, as one dense sample."""
    if not math.prod(data.shape):
        return np.zeros(data.shape, data.dtype)
    if not data.shape:
        return read_dense(data.reader(file, 0), 0, 1).reshape(())
    axis = min(range(len(data.shape)), key=lambda axis: data.access(axis, True))
    if isinstance(data, Stored) and data.fortran:
        axis = len(data.shape) - 1
    rows = read_dense(data.reader(file, axis), 0, data.shape[axis])
    return np.moveaxis(rows, 0, axis) if axis else rows


def read_small(file: OpenSource, data: Data, what: str) -> Array:
    """An array that is needed to describe the file."""
    if byte_count(data.shape, data.dtype) > MOST_HEADER_BYTES:
        raise file.damaged(f"{what} is larger than the limit of {MOST_HEADER_BYTES >> 20} MB")
    return read_whole(file, data)


class Inline(Data):
    """Values that were read along with the header."""

    def __init__(self, values: Array) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        values = np.moveaxis(np.atleast_1d(self.values), axis, 0)
        return lambda start, stop: values[start:stop]


class Stored(Data):
    """Values that lie end to end in an extent, in C or Fortran order."""

    def __init__(
        self,
        extent: Extent,
        offset: int,
        shape: tuple[int, ...],
        stored: DType,
        fortran: bool = False,
        dtype: DType | None = None,
    ) -> None:
        self.extent, self.offset, self.shape, self.stored, self.fortran = (extent, offset, shape, stored, fortran)
        self.dtype = plain_dtype(stored) if dtype is None else dtype

    def share(self) -> float:
        # A narrower stored type is compression too.
        narrow = 1 if self.dtype == TEXT else self.stored.itemsize / max(1, self.dtype.itemsize)
        return narrow * min(1.0, self.extent.stored / max(1, self.extent.size))

    def _around(self, axis: int) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        """The axes that vary slower than ``axis`` in the file, its length, and those that vary faster."""
        shape = self.shape or (1,)
        before, after = shape[:axis], shape[axis + 1 :]
        return (after[::-1], shape[axis], before[::-1]) if self.fortran else (before, shape[axis], after)

    def access(self, axis: int, remote: bool) -> Access:
        strides = math.prod(self._around(axis)[0])
        if self.extent.seekable and strides <= (1 if remote else _MOST_STRIDES):
            return Access.RANDOM
        return Access.STREAM if strides == 1 else Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        slower, count, faster = self._around(axis)
        strides, width, size = math.prod(slower), math.prod(faster), self.stored.itemsize

        def flat(first: int, number: int) -> Array:
            raw = file.read(self.extent, self.offset + first * width * size, number * width * size)
            return raw.view(self.stored) if size else np.zeros(number * width, self.stored)

        def tiles() -> Iterator[Tile]:
            most = max(1, file.budget // 2 // max(1, width * size))
            for low, high in spans(0, strides, max(1, most // count)):
                for start, stop in spans(0, count, most):
                    values = flat(low * count + start, (high - low) * (stop - start))
                    yield ((slice(start, stop), slice(low, high)), values.reshape(high - low, -1, width).swapaxes(0, 1))

        def strided(start: int, stop: int) -> Array:
            parts = [flat(i * count + start, stop - start).reshape(stop - start, width) for i in range(strides)]
            return parts[0] if strides == 1 else np.stack(parts, axis=1)

        whole = self.access(axis, file.remote) == Access.WHOLE
        inner: Any = from_tiles(file, tiles, (count, strides, width), self.stored) if whole else strided

        def read(start: int, stop: int) -> Array:
            rows = inner(start, stop)
            rows = rows.reshape(len(rows), *slower, *faster)
            if self.fortran:
                rows = rows.transpose(0, *range(rows.ndim - 1, 0, -1))
            return rows if self.dtype.names else plain(rows, self.dtype)

        return read


class Derived(Data):
    """An array computed, value by value, from arrays of the same leading shape."""

    def __init__(self, parts: Sequence[Data], dtype: DType, tail: tuple[int, ...] = ()) -> None:
        self.parts, self.dtype, self.shape = parts, dtype, (*parts[0].shape, *tail)

    def combine(self, *values: Array) -> Array:
        raise NotImplementedError

    def share(self) -> float:
        return self.parts[0].share()

    def access(self, axis: int, remote: bool) -> Access:
        if axis >= max(1, len(self.parts[0].shape)):
            return Access.WHOLE
        return max(part.access(axis, remote) for part in self.parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis >= max(1, len(self.parts[0].shape)):
            return Inline(read_small(file, self, "an array inside a record")).reader(file, axis)
        readers = [shared_reader(file, part, axis) for part in self.parts]
        return lambda start, stop: self.combine(*(read_dense(r, start, stop) for r in readers))


def shared_reader(file: OpenSource, data: Data, axis: int) -> RowReader:
    """A reader that repeats its last answer, so that fields cut from one array decode it once."""

    def make() -> RowReader:
        inner = data.reader(file, axis)
        last: list[Any] = [0, 0, None]

        def read(start: int, stop: int) -> Any:
            if not last[0] <= start < last[1]:
                last[2] = None
                rows = inner(start, stop)
                last[:] = start, start + len(rows), rows
            return last[2][start - last[0] : stop - last[0]]

        return read

    return file.shared((data, axis), make)


class Member(Derived):
    """One member of records, or several like ones side by side."""

    def __init__(self, records: Data, names: str | list[str]) -> None:
        member = records.dtype[names if isinstance(names, str) else names[0]]
        tail = member.shape if isinstance(names, str) else (len(names),)
        super().__init__([records], plain_dtype(member.base), tail)
        self.names = names

    def combine(self, *values: Array) -> Array:
        picked = values[0][self.names]
        return plain(picked if isinstance(self.names, str) else structured_to_unstructured(picked), self.dtype)


def members(records: Data, prefix: str = "") -> Iterator[tuple[str, Data]]:
    for name in records.dtype.names or ():
        member = Member(records, name)
        if member.dtype.names:
            yield from members(member, f"{prefix}{name}.")
        else:
            yield prefix + name, member


class Complex(Derived):
    def __init__(self, real: Data, imaginary: Data) -> None:
        super().__init__([real, imaginary], np.result_type(real.dtype, np.complex64))

    def combine(self, *values: Array) -> Array:
        out = np.empty(values[0].shape, self.dtype)
        out.real, out.imag = values
        return out


class Joined(Data):
    """Arrays end to end along their first axis, or, when ``stacked``, one for each index of a new one."""

    def __init__(self, parts: Sequence[Data], stacked: bool) -> None:
        self.parts, self.stacked, self.dtype = parts, stacked, parts[0].dtype
        self.offsets = offsets_of([1 if stacked else part.shape[0] for part in parts])
        self.shape = (int(self.offsets[-1]), *parts[0].shape[0 if stacked else 1 :])

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if axis else max(part.access(0, remote) for part in self.parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis:
            return Inline(read_small(file, self, "a joined array that is read across")).reader(file, axis)
        current: dict[int, RowReader] = {}

        def read(start: int, stop: int) -> Any:
            if self.stacked:
                return np.stack([read_whole(file, part) for part in self.parts[start:stop]])
            number = int(np.searchsorted(self.offsets, start, side="right")) - 1
            if number not in current:
                current.clear()
                current[number] = self.parts[number].reader(file, 0)
            first, end = self.offsets[number : number + 2].tolist()
            return current[number](start - first, min(stop, end) - first)

        return read
