"""Reads stored rows without ever holding a very large one whole. Such a row is given as ``Streamed``.

The code that copies, compares or exports stored rows reads them through this module.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from zarrloader.arrays import Array, Box, lengths_of, spans
from zarrloader.rows import Rows, Streamed
from zarrloader.rows.streamed import is_large
from zarrloader.store.boxes import RowBoxes
from zarrloader.store.chunked import ChunkedArray
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.store.store import Store
from zarrloader.store.tiled_reader import TiledReader

_ARRAY_KINDS = ("number", "time")


def slabs_of_rows(store: Store, field: Field, rows: Array) -> Iterator[tuple[slice, Rows]]:
    """The values of some rows, a bounded number at a time. Each slab comes with its slice of ``rows``."""
    for low, high in spans(0, len(rows), store.slab_rows(field)):
        for some in large_rows_apart(store, [field], rows[low:high]):
            yield slice(low, low := low + len(some)), take_or_stream(store, field, some)


def large_rows_apart(store: Store, fields: Iterable[Field], rows: Array) -> list[Array]:
    """Split ``rows`` into consecutive groups, so that every large row is in a group of its own.

    The size of a slab is based on a field's average row, which says nothing about a single large row of a ragged field.
    """
    alone = np.zeros(len(rows), bool)
    for field in fields:
        if len(rows) > 1 and field.layout == "ragged" and field.kind in _ARRAY_KINDS:
            values, offsets, *_ = store.specs(field)
            starts, stops = store.arrays[offsets.path].row_ranges(rows)
            alone |= is_large((stops - starts) * values.row_bytes)
    return np.split(rows, np.flatnonzero(alone[:-1] | alone[1:]) + 1)


def take_or_stream(store: Store, field: Field, rows: Array) -> Rows:
    """Like ``store.take``, but if ``rows`` is one large row, return it as ``Streamed``."""
    if len(rows) == 1 and (shape := shape_if_large(store, field, row := int(rows[0]))):
        reader, (start, stop) = store.arrays[store.specs(field)[0].path], _entries(store, field, row)
        read = partial(reader.runs if isinstance(reader, TiledReader) else reader.slabs, start, stop)
        return Streamed(shape, field.dtype, read, is_ragged=field.layout == "ragged")
    if len(rows) and (np.diff(rows) == 1).all():
        return store.slice(field, int(rows[0]), int(rows[-1]) + 1)
    return store.take(field, rows)


def shape_if_large(store: Store, field: Field, row: int) -> tuple[int, ...] | None:
    """The row's shape if the row should be streamed. The result is None if it is small, or can only be read whole."""
    if field.kind not in _ARRAY_KINDS or not (field.layout == "ragged" or store.specs(field)[0].tile):
        return None
    shape = field.shape
    if field.layout == "ragged":
        shape = tuple(RaggedLayout(field).shapes(store.arrays, row, row + 1)[0].tolist())
    return shape if is_large(sample_bytes(shape, field.dtype)) else None


def row_in_chunks(store: Store, field: Field, row: int) -> ChunkedArray | None:
    """A row as an array of which any box can be read.

    That is possible if the row is stored in tiles, or if only its first axis varies. Otherwise the result is None.
    """
    reader = store.arrays[store.specs(field)[0].path]
    if isinstance(reader, TiledReader):
        shape = tuple(reader.shapes[row].tolist())
        return ChunkedArray(shape, reader.spec.tile, field.dtype, partial(_read_box, reader, row))
    if field.layout != "ragged" or RaggedLayout(field).has_shapes:
        return None
    (start, stop), entry = _entries(store, field, row), field.shape[1:]

    def read(box: Box) -> Array:
        return reader.slice(start + box[0].start, start + box[0].stop)

    return ChunkedArray((stop - start, *entry), (1, *entry), field.dtype, read)


def _entries(store: Store, field: Field, row: int) -> list[int]:
    """Where a row begins and ends in the field's first array."""
    is_ragged = field.layout == "ragged"
    return store.arrays[store.specs(field)[1].path].slice(row, row + 2).tolist() if is_ragged else [row, row + 1]


def _read_box(reader: TiledReader, row: int, box: Box) -> Array:
    out, sizes = np.empty(lengths_of(box), reader.spec.dtype), np.array([lengths_of(box)])
    boxes = RowBoxes(np.array([[part.start for part in box]]), sizes, sizes, np.zeros(1, np.int64))
    reader.read_into(out, reader.boxes_in_chunks(np.array([row]), boxes))
    return out
