"""A row that is too large to hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64

from zarrloader.arrays import Array, DType, Shape, as_bytes, spans
from zarrloader.rows.base import Rows
from zarrloader.rows.dense import Dense
from zarrloader.rows.ragged import Ragged

#: A larger row is streamed wherever its source allows. Nothing that is written depends on this.
MOST_HELD_BYTES = 32 << 20
#: A streamed row is handled in runs of this share of that.
_RUN_SHARE = 1 / 8


def is_large(row_bytes: float) -> bool:
    return row_bytes > MOST_HELD_BYTES


def held_bytes(row_bytes: float) -> float:
    """How much of a row that can be streamed is in memory at a time."""
    return min(row_bytes, MOST_HELD_BYTES)


def run_values(dtype: DType) -> int:
    """The most values in a run."""
    return max(1, int(MOST_HELD_BYTES * _RUN_SHARE) // dtype.itemsize)


class Streamed(Rows):
    """One row of numbers, whose values are read anew whenever they are needed. It is alone in its slab.

    ``read`` gives arrays of any shapes that, each in C order and end to end, are the row in C order. Methods that
    have no way to stream hold the row, and then answer as ``Dense`` does, or as ``Ragged`` if the row ``is_ragged``.
    """

    __slots__ = ("_dtype", "_hash", "_read", "is_ragged", "shape")

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, read: Callable[[], Iterable[Array]], is_ragged: bool = False
    ) -> None:
        self.shape, self._dtype, self._read, self.is_ragged = shape, dtype, read, is_ragged
        self._hash: int | None = None

    def runs(self) -> Iterator[Array]:
        # Hashing on the way costs little, and saves reading the row again for its hash.
        hasher, count = xxh3_64(self.shapes.tobytes() if self.is_ragged else b""), 0
        for part in self._read():
            flat = part.reshape(-1)
            count += len(flat)
            for start, stop in spans(0, len(flat), run_values(self.dtype)):
                run = np.ascontiguousarray(flat[start:stop])
                hasher.update(as_bytes(run).data)
                yield run
        if count != math.prod(self.shape):
            raise RuntimeError(f"A row of the shape {self.shape} came with {count:,} values.")
        self._hash = hasher.intdigest()

    def hashes(self) -> Array:
        if self._hash is None:
            for _ in self.runs():
                pass
        return np.array([self._hash], np.uint64)

    def held(self) -> Rows:
        return self._in_container(self.to_dense())

    def _in_container(self, values: Array) -> Rows:
        return Ragged.from_dense(values) if self.is_ragged else Dense(values)

    def in_layout(self, is_ragged: bool) -> Streamed:
        return self if is_ragged == self.is_ragged else Streamed(self.shape, self.dtype, self._read, is_ragged)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, rows: slice | Array) -> Any:
        count = np.zeros(1)[rows].size
        if count == 1:
            return self
        return self.held()[rows] if count else self._in_container(np.zeros((0, *self.shape), self.dtype))

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def sample_shape(self) -> Shape:
        return self.shape

    @property
    def shapes(self) -> Array:
        """As ``Ragged`` has them."""
        return np.array([self.shape], np.int64)

    @property
    def nbytes(self) -> int:
        """As if it were held, so that nothing gathers further rows beside it."""
        return math.prod(self.shape) * self.dtype.itemsize

    def copy(self) -> Self:
        return self

    def followed_by(self, others: Sequence[Rows]) -> Any:
        return self.held().followed_by([rows.held() for rows in others])

    def padded(self, count: int) -> Any:
        return self if count == 1 else self.held().padded(count)

    def columns(self, wanted: Array) -> Any:
        return self.held().columns(wanted)

    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        dtype = convert(np.zeros(0, self.dtype)).dtype
        return Streamed(self.shape, dtype, lambda: map(convert, self.runs()), self.is_ragged)

    def reshaped(self, sample_shape: Shape) -> Streamed:
        return self if self.is_ragged else Streamed(sample_shape, self.dtype, self._read)

    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        out = allocate((1, *self.shape), self.dtype)
        flat, at = out.reshape(-1), 0
        for run in self.runs():
            flat[at : at + len(run)] = run
            at += len(run)
        return out

    def native(self) -> Any:
        return self.held().native()

    def row_bytes(self) -> Iterable[Any]:
        return self.held().row_bytes()
