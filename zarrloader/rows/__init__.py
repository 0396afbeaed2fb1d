"""Containers for some rows of one field, all with the methods of ``Rows``."""

from collections.abc import Sequence

from zarrloader.arrays import TEXT, Array
from zarrloader.rows.base import Rows
from zarrloader.rows.csr import Csr
from zarrloader.rows.dense import Dense, Text
from zarrloader.rows.ragged import Encoded, Ragged
from zarrloader.rows.streamed import Streamed

__all__ = ["Csr", "Dense", "Encoded", "Ragged", "Rows", "Streamed", "Text", "as_ragged", "as_rows", "concatenate"]


def as_rows(values: Array | Rows) -> Rows:
    """An array whose first axis runs over rows, in its container. Nothing is copied."""
    if isinstance(values, Rows):
        return values
    return Text(values) if values.dtype == TEXT else Dense(values)


def as_ragged(rows: Rows, axes: int) -> Rows:
    """Rows of one shape gain or lose axes of length 1: MATLAB's cells add some in front, and it drops the last."""
    if isinstance(rows, Ragged):
        return rows
    shape = rows.sample_shape[-axes:]
    shape = (*shape, *[1] * (axes - len(shape)))
    if isinstance(rows, Streamed):
        return rows.reshaped(shape).in_layout(is_ragged=True)
    return Ragged.from_dense(rows.to_dense().reshape(len(rows), *shape))


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Rows of one kind, end to end. A single part is not copied."""
    first, *others = parts
    return first.followed_by([rows.in_memory() for rows in others]) if others else first
