"""``Streamed``, the container for a single row that is too large to hold in memory, such as a volume.

Sources and stores give such a row, and the writer takes its values in runs: short flat arrays that follow one another
in C order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64

from zarrloader.arrays import Array, Box, DType, Shape, as_bytes, lengths_of, spans, whole_box
from zarrloader.rows.base import Rows
from zarrloader.rows.dense import Dense
from zarrloader.rows.ragged import Ragged

#: A larger row is streamed wherever its source allows. This limit has no effect on the bytes that are written.
MOST_HELD_BYTES = 32 << 20
#: A run has ``MOST_HELD_BYTES`` divided by this many values, so that it stays small whatever its dtype.
_HELD_BYTES_PER_RUN_VALUE = 32


def is_large(row_bytes: Any) -> Any:
    """Whether a row of this size is streamed. ``row_bytes`` may also be an array of sizes."""
    return row_bytes > MOST_HELD_BYTES


def held_bytes(row_bytes: float) -> float:
    """The size that a memory budget should assume for a row. A streamed row counts as the part of it that is held."""
    return MOST_HELD_BYTES / 2 if is_large(row_bytes) else row_bytes


def run_values() -> int:
    return max(1, MOST_HELD_BYTES // _HELD_BYTES_PER_RUN_VALUE)


def runs_of(values: Array) -> Iterator[Array]:
    """An array's values in C order, as short contiguous arrays."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return (flat[start:stop] for start, stop in spans(0, len(flat), run_values()))


class Streamed(Rows):
    """One row of numbers, whose values are read from their source again whenever they are needed.

    ``read`` gives the row's values as arrays of any shapes. Flattened and joined, those arrays are the row in C order.

    A method that cannot work on a stream first loads the whole row. It then behaves like that of ``Dense``, or like
    that of ``Ragged`` if ``is_ragged`` is set. Callers avoid this by never putting other rows beside a streamed one.
    """

    __slots__ = ("_dtype", "_hash", "_read", "_read_box", "is_ragged", "shape")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        read: Callable[[], Iterable[Array]],
        is_ragged: bool = False,
        read_box: Callable[[Box], Iterable[Array]] | None = None,
    ) -> None:
        self.shape, self._dtype, self.is_ragged = shape, dtype, is_ragged
        self._read, self._read_box = read, read_box
        self._hash: int | None = None

    @classmethod
    def of_boxes(cls, shape: tuple[int, ...], dtype: DType, read_box: Callable[[Box], Iterable[Array]]) -> Streamed:
        """Make a row from a function that reads any box of it, where a box is a slice along each axis."""
        return cls(shape, dtype, partial(read_box, whole_box(shape)), read_box=read_box)

    @classmethod
    def full(cls, shape: tuple[int, ...], dtype: DType, value: Any) -> Streamed:
        def read_box(box: Box) -> Iterator[Array]:
            for start, stop in spans(0, math.prod(lengths_of(box)), run_values()):
                yield np.full(stop - start, value, dtype)

        return cls.of_boxes(shape, dtype, read_box)

    def runs(self) -> Iterator[Array]:
        # Hashing the values as they pass costs little, and saves reading the row a second time for its hash.
        hasher, count = xxh3_64(self.shapes.tobytes() if self.is_ragged else b""), 0
        for run in chain.from_iterable(map(runs_of, self._read())):
            hasher.update(as_bytes(run).data)
            count += len(run)
            yield run
        if count != math.prod(self.shape):
            raise RuntimeError(f"A row of the shape {self.shape} came with {count:,} values.")
        self._hash = hasher.intdigest()

    def runs_between(self, start: int, stop: int) -> Iterator[Array]:
        if self._read_box is None:
            parts, at = self._read(), 0
        else:
            box = _box_around(start, stop, self.shape)
            parts, at = self._read_box(box), int(np.ravel_multi_index([part.start for part in box], self.shape))
        for run in chain.from_iterable(map(runs_of, parts)):
            if at + len(run) > start:
                yield run[max(0, start - at) : stop - at]
            if (at := at + len(run)) >= stop:
                return

    def hashes(self) -> Array:
        if self._hash is None:
            for _ in self.runs():
                pass
        return np.array([self._hash], np.uint64)

    def in_memory(self) -> Rows:
        return self._in_container(self.to_dense())

    def _in_container(self, values: Array) -> Rows:
        return Ragged.from_dense(values) if self.is_ragged else Dense(values)

    def in_layout(self, is_ragged: bool) -> Streamed:
        if is_ragged == self.is_ragged:
            return self
        return Streamed(self.shape, self.dtype, self._read, is_ragged, self._read_box)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, rows: slice | Array) -> Any:
        count = np.zeros(1)[rows].size
        if count == 1:
            return self
        return self.in_memory()[rows] if count else self._in_container(np.zeros((0, *self.shape), self.dtype))

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def sample_shape(self) -> Shape:
        return self.shape

    @property
    def shapes(self) -> Array:
        """The row's shape, in the form of ``Ragged.shapes``."""
        return np.array([self.shape], np.int64)

    @property
    def nbytes(self) -> int:
        """The size that the row would have in memory. Callers that collect rows up to a size thus stop at this one."""
        return math.prod(self.shape) * self.dtype.itemsize

    def copy(self) -> Any:
        return self.in_memory()

    def followed_by(self, others: Sequence[Rows]) -> Any:
        return self.in_memory().followed_by([rows.in_memory() for rows in others])

    def padded(self, count: int) -> Any:
        return self if count == 1 else self.in_memory().padded(count)

    def columns(self, wanted: Array) -> Any:
        return self.in_memory().columns(wanted)

    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        def through(read: Any) -> Any:
            return read and (lambda *box: map(convert, chain.from_iterable(map(runs_of, read(*box)))))

        dtype = convert(np.zeros(0, self.dtype)).dtype
        return Streamed(self.shape, dtype, through(self._read), self.is_ragged, through(self._read_box))

    def reshaped(self, sample_shape: Shape) -> Streamed:
        return self if self.is_ragged or sample_shape == self.shape else Streamed(sample_shape, self.dtype, self._read)

    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        out = allocate((1, *self.shape), self.dtype)
        flat, at = out.reshape(-1), 0
        for run in self.runs():
            flat[at : at + len(run)] = run
            at += len(run)
        return out

    def native(self) -> Any:
        return self.in_memory().native()

    def row_bytes(self) -> Iterable[Any]:
        return self.in_memory().row_bytes()


def _box_around(start: int, stop: int, shape: tuple[int, ...]) -> Box:
    """The smallest box that contains the values from ``start`` to ``stop``, and that is contiguous in C order."""
    box = list(whole_box(shape))
    for axis, (first, last) in enumerate(np.unravel_index([start, stop - 1], shape)):
        box[axis] = slice(int(first), int(last) + 1)
        if first != last:
            break
    return tuple(box)
