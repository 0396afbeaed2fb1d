"""Containers that hold some rows of one field in memory: dense, text, sparse, ragged or streamed.

All of them have the methods of ``Rows``, so the code that writes or reads a store seldom asks which one it has.
"""

from collections.abc import Sequence

from zarrloader.arrays import TEXT, Array
from zarrloader.rows.base import Rows
from zarrloader.rows.csr import Csr
from zarrloader.rows.dense import Dense, Text
from zarrloader.rows.ragged import Encoded, Ragged
from zarrloader.rows.streamed import Streamed

__all__ = ["Csr", "Dense", "Encoded", "Ragged", "Rows", "Streamed", "Text", "as_ragged", "as_rows", "concatenate"]


def as_rows(values: Array | Rows) -> Rows:
    """Wrap an array whose first axis runs over rows in ``Dense`` or ``Text``. Nothing is copied."""
    if isinstance(values, Rows):
        return values
    return Text(values) if values.dtype == TEXT else Dense(values)


def as_ragged(rows: Rows, axes: int) -> Rows:
    """Turn rows of one shape into ragged rows with ``axes`` axes.

    Axes of length 1 are dropped in front or added at the end, because MATLAB adds such axes in front of a cell's arrays
    and drops trailing ones.
    """
    if isinstance(rows, Ragged):
        return rows
    shape = rows.sample_shape[-axes:]
    shape = (*shape, *[1] * (axes - len(shape)))
    if isinstance(rows, Streamed):
        return rows.reshaped(shape).in_layout(is_ragged=True)
    return Ragged.from_dense(rows.to_dense().reshape(len(rows), *shape))


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Join rows of one kind end to end. If there is only one part, that part is returned without a copy."""
    first, *others = parts
    return first.followed_by([rows.in_memory() for rows in others]) if others else first
