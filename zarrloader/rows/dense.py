"""``Dense`` and ``Text``, the containers for rows that all have one shape and so fit in one NumPy array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, as_bytes
from zarrloader.rows.base import Rows


class Dense(Rows):
    """Numbers or times. The first axis of ``values`` runs over the rows."""

    __slots__ = ("values",)
    blank: ClassVar[Any] = 0

    def __init__(self, values: Array) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.values[rows])

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    def copy(self) -> Self:
        return type(self)(self.values.copy())

    def followed_by(self, others: Sequence[Self]) -> Self:
        return type(self)(np.concatenate([part.values for part in (self, *others)]))

    def padded(self, count: int) -> Self:
        if len(self) == count:
            return self
        out = np.empty((count, *self.values.shape[1:]), self.dtype)
        out[: len(self)] = self.values
        out[len(self) :] = self.blank
        return type(self)(out)

    def columns(self, wanted: Array) -> Self:
        return type(self)(self.values.take(wanted, axis=1))

    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        values = convert(self.values)
        return Text(values) if values.dtype == TEXT else Dense(values)

    def reshaped(self, sample_shape: tuple[int, ...]) -> Self:
        return type(self)(self.values.reshape(len(self), *sample_shape))

    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        return self.values

    def native(self) -> Array:
        return self.values

    def row_bytes(self) -> Iterable[Any]:
        return as_bytes(self.values).reshape(len(self), -1)

    def cut(self, sizes: Sequence[int]) -> list[Any]:
        if len(sizes) == 1:
            return [self.values]
        if min(sizes) == max(sizes):  # NumPy makes equal views several times faster than slicing does
            return list(self.values.reshape(len(sizes), sizes[0], *self.values.shape[1:]))
        return super().cut(sizes)


class Text(Dense):
    """One ``str`` in each row, or None where the text is missing."""

    __slots__ = ()
    blank = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(map(sys.getsizeof, self.values.flat))

    def row_bytes(self) -> Iterable[Any]:
        return (ascii(value).encode() for value in self.values.tolist())
