"""Exports to NumPy's ``.npy``. A file has one field of all rows, or one sample if each row gets its own file."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import IO

import numpy as np
from numpy.lib import format as npy

from zarrloader.arrays import Array, DType, as_bytes, spans
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.selection import (
    ROW_FIELD,
    SLAB_BYTES,
    ExportedRows,
    has_nul,
    is_text,
    varies_in_size,
)
from zarrloader.rows import Dense, Rows
from zarrloader.rows.streamed import is_large
from zarrloader.store.large_rows import take_or_stream
from zarrloader.store.schema import Field, is_encoded, sample_bytes
from zarrloader.writing.row_hashes import is_missing


def obstacle(selection: ExportedRows, field: Field) -> str | None:
    return (None if selection.file_for_each_row else varies_in_size(field)) or has_nul(selection, field)


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    is_incomplete = is_text(field) and selection.survey(field).has_missing
    return obstacle(selection, field) or ("some of its texts are missing" if is_incomplete else None)


def write_array(file: IO[bytes], shape: tuple[int, ...], dtype: DType, portions: Iterable[Array]) -> None:
    npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    for values in portions:
        # Texts are converted a few at a time, because each takes as much memory as the longest.
        for start, stop in spans(0, len(values), max(1, SLAB_BYTES // dtype.itemsize)):
            file.write(as_bytes(values[start:stop].astype(dtype, copy=False)).data)


def shape_of(selection: ExportedRows, sample_shape: tuple[int, ...] = ()) -> tuple[int, ...]:
    return sample_shape if selection.file_for_each_row else (selection.count, *sample_shape)


def write_field(file: IO[bytes], selection: ExportedRows, field: Field) -> None:
    """Write a field as one array. Text gets a fixed width, since objects would be pickled. Missing text is empty."""
    stored = selection.store.fields.get(field.name, field)
    if field.layout == "ragged":
        sample = _only_sample(selection, field)
        write_array(file, sample.sample_shape, sample.dtype, sample.runs())
    elif is_text(field):
        texts = (np.where(is_missing(values), "", values) for values in selection.values(field))
        write_array(file, shape_of(selection), np.dtype(f"U{max(1, selection.survey(field).longest)}"), texts)
    elif field.layout == "dense" and is_large(sample_bytes(field.shape, stored.dtype)):
        rows = (take_or_stream(selection.store, stored, row[None]) for row in chain.from_iterable(selection.numbers()))
        write_array(file, shape_of(selection, field.shape), field.dtype, (run for row in rows for run in row.runs()))
    else:
        write_array(file, shape_of(selection, field.shape), field.dtype, selection.values(field))


def _only_sample(selection: ExportedRows, field: Field) -> Rows:
    (row,) = selection.values(ROW_FIELD)
    if not is_encoded(field):
        return take_or_stream(selection.store, field, row)
    (sample,) = selection.store.dense(field, row)
    return Dense(np.zeros((1, 0), np.uint8) if sample is None else sample[None])  # None is a missing image or sound


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    write_field(file, selection, *selection.fields)


FORMAT = ExportFormat(_obstacle, _write, has_mark=False, holds_one_field=True)
