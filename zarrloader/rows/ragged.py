"""``Ragged`` and ``Encoded``, the containers for rows that differ in size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from zarrloader.arrays import Array, DType, Shape, expand_ranges, object_array, offsets_of
from zarrloader.rows.base import Rows

#: If rows have more values than this on average, copying row by row is quicker than indexing value by value.
_LONG_ROW = 64


@dataclass(frozen=True)
class Ragged(Rows):
    """Rows of different shapes, whose values lie end to end in one flat array. A missing row is an empty one."""

    values: Array
    #: Where each row begins in ``values``, followed by where the last row ends.
    offsets: Array
    #: The shape of each row, as a matrix with a column for each axis.
    shapes: Array

    @classmethod
    def of(cls, samples: Sequence[Array], dtype: DType, axes: int) -> Ragged:
        shapes = np.array([sample.shape for sample in samples], np.int64).reshape(len(samples), axes)
        flat = [sample.reshape(-1) for sample in samples if sample.size]
        values = np.concatenate(flat, dtype=dtype, casting="unsafe") if flat else np.zeros(0, dtype)
        return Ragged(values, offsets_of(shapes.prod(axis=1)), shapes)

    @classmethod
    def with_gaps(cls, samples: Sequence[Array | None], dtype: DType, shape: Shape) -> Ragged:
        """Like ``of``, but a sample may be None. Such a row gets the length 0 along the axes that vary."""
        missing = np.zeros([size or 0 for size in shape], dtype)
        return cls.of([missing if sample is None else sample for sample in samples], dtype, len(shape))

    @classmethod
    def of_bytes(cls, blobs: Sequence[bytes]) -> Ragged:
        values = np.frombuffer(b"".join(blobs), np.uint8)
        return cls.of_entries(values, offsets_of([len(blob) for blob in blobs]))

    @classmethod
    def of_entries(cls, entries: Array, offsets: Array) -> Ragged:
        """Make rows that differ only along their first axis. Row i is ``entries[offsets[i] : offsets[i + 1]]``."""
        shapes = np.empty((len(offsets) - 1, entries.ndim), np.int64)
        shapes[:, 0] = offsets[1:] - offsets[:-1]
        shapes[:, 1:] = entries.shape[1:]
        return Ragged(entries.reshape(-1), offsets * math.prod(entries.shape[1:]), shapes)

    @classmethod
    def from_dense(cls, dense: Array) -> Ragged:
        shapes = np.tile(np.array(dense.shape[1:], np.int64), (len(dense), 1))
        return Ragged(dense.reshape(-1), np.arange(len(dense) + 1) * math.prod(dense.shape[1:]), shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, rows: slice | Array) -> Self:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            low, high = self.offsets[start], self.offsets[stop]
            return type(self)(self.values[low:high], self.offsets[start : stop + 1] - low, self.shapes[start:stop])
        starts = self.offsets[:-1][rows]
        return self._gathered(starts, self.offsets[1:][rows] - starts, self.shapes[rows])

    def _gathered(self, starts: Array, counts: Array, shapes: Array) -> Self:
        offsets = offsets_of(counts)
        if offsets[-1] <= _LONG_ROW * len(counts):
            return type(self)(self.values[expand_ranges(starts, counts)], offsets, shapes)
        parts = [self.values[start:stop] for start, stop in zip(starts.tolist(), (starts + counts).tolist())]
        return type(self)(np.concatenate(parts), offsets, shapes)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes + self.shapes.nbytes

    @property
    def sample_shape(self) -> Shape:
        return tuple(int(sizes[0]) if len(sizes) and (sizes == sizes[0]).all() else None for sizes in self.shapes.T)

    def copy(self) -> Self:
        return type(self)(self.values.copy(), self.offsets.copy(), self.shapes.copy())

    def followed_by(self, others: Sequence[Self]) -> Self:
        parts = (self, *others)
        return type(self)(
            np.concatenate([part.values for part in parts]),
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.shapes for part in parts]),
        )

    def padded(self, count: int) -> Self:
        more = (0, count - len(self))
        return type(self)(self.values, np.pad(self.offsets, more, "edge"), np.pad(self.shapes, (more, (0, 0))))

    def cropped(self, axis: int, most: int) -> Ragged:
        """Keep only the first ``most`` entries of each row along an axis."""
        if self.shapes[:, axis].max(initial=0) <= most:
            return self
        if axis:
            first = (slice(None),) * axis + (slice(most),)
            return Ragged.of([sample[first] for sample in self.samples()], self.dtype, self.shapes.shape[1])
        shapes = self.shapes.copy()
        shapes[:, 0] = np.minimum(shapes[:, 0], most)
        return self._gathered(self.offsets[:-1], shapes.prod(axis=1), shapes)

    def columns(self, wanted: Array) -> Self:
        raise TypeError("Rows of different sizes have no columns.")

    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        return replace(self, values=convert(self.values))

    def reshaped(self, sample_shape: Shape) -> Rows:
        """Return the rows unchanged, because each ragged row has a shape of its own."""
        return self

    def runs(self) -> Iterator[Array]:
        yield self.values

    def flat_rows(self) -> list[Array]:
        return [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def samples(self) -> list[Array]:
        rows = self.flat_rows()
        if self.shapes.shape[1] == 1:
            return rows
        return [row.reshape(shape) for row, shape in zip(rows, self.shapes.tolist())]

    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        """This works only if the rows happen to have one shape."""
        if None in (shape := self.sample_shape):
            raise ValueError("its samples differ in shape")
        return self.values.reshape(len(self), *shape)

    def native(self) -> Array:
        return object_array(self.samples())

    def row_bytes(self) -> Iterable[Any]:
        shapes = self.shapes.astype(np.int64, copy=False)
        return (shape.tobytes() + row.tobytes() for shape, row in zip(shapes, self.flat_rows()))


class Encoded(Ragged):
    """Images or sounds, held as the bytes of their files.

    ``shapes`` has the shape that each file decodes to, padded with zeros to the same number of axes for all.
    """

    def samples(self) -> list[Array]:
        return self.flat_rows()
