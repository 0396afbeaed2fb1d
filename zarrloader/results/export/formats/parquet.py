"""Exports to Parquet. The first column has the row numbers, and each field has a further one."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from zarrloader.arrays import Array, Shape, offsets_of
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.selection import (
    ROW_FIELD,
    SLAB_BYTES,
    ExportedRows,
    has_complex_numbers,
    has_odd_times,
    stays_sparse,
)
from zarrloader.rows import Csr, Dense, Ragged, Rows
from zarrloader.storage.marks import BLANK_MARK
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import ROW, Field, content_of

_ROW_GROUP_BYTES = 2 * SLAB_BYTES
#: Every row group repeats its dictionary. So with more categories than this, a group lists only those that it uses.
_MOST_DECLARED_CATEGORIES = 1 << 15
_MOST_ROW_VALUES = 2**31 - 1


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    is_huge = math.prod(size or 1 for size in field.shape) > _MOST_ROW_VALUES and not stays_sparse(field)
    return has_complex_numbers(field) or has_odd_times(field) or ("its samples are too large" if is_huge else None)


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    fields = [ROW_FIELD, *selection.fields]
    converters = {field.name: _converter(selection, field) for field in fields}
    schema = pa.schema(_column(selection, field, converters[field.name]) for field in fields)
    # Only scalars get statistics and dictionaries. Statistics of lists would only fill the footer, which stays in
    # memory until the end. And Arrow abandons a growing dictionary only between rows, so the dictionary of one large
    # sample would take many times the sample's size.
    scalars = [field.name for field in fields if not field.shape]
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=scalars, write_statistics=scalars) as writer:
        waiting: list[Any] = []
        for slab in selection.slabs(fields, expanded=[field for field in fields if not stays_sparse(field)]):
            waiting.append(pa.record_batch([converters[name](rows) for name, rows in slab.items()], schema=schema))
            if sum(batch.nbytes for batch in waiting) > _ROW_GROUP_BYTES - SLAB_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting.clear()
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))
        writer.add_key_value_metadata({"zarrloader": BLANK_MARK.decode()})


def _column(selection: ExportedRows, field: Field, convert: Callable[[Rows], Any]) -> Any:
    features = None if field.name == ROW else selection.store.features(field.name)
    described = {"features": json.dumps(features.tolist())} if features is not None else {}
    described |= {"width": str(field.shape[0])} if stays_sparse(field) else {}
    no_rows = Dense(np.zeros(0, field.dtype)) if field.kind == "category" else layout_of(field).empty()
    return pa.field(field.name, convert(no_rows).type, metadata=described or None)


def _converter(selection: ExportedRows, field: Field) -> Callable[[Any], Any]:
    if field.kind == "category":
        if len(selection.store.categories(field.name)) > _MOST_DECLARED_CATEGORIES:
            return lambda rows: pa.array(selection.decoded(field, rows), pa.string()).dictionary_encode()
        texts, new_codes = selection.categories(field)
        return partial(_categorical, pa.array(texts, pa.string()), new_codes)
    if field.kind == "text":
        return lambda rows: pa.array(rows.to_dense(), pa.large_string())
    if content_of(field):
        return partial(_binary, field.kind != "bytes")
    if field.layout == "ragged":
        return partial(_ragged, field.shape)
    return _sparse if stays_sparse(field) else _dense


def _categorical(dictionary: Any, new_codes: Array, rows: Rows) -> Any:
    codes = new_codes[rows.to_dense()]
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), dictionary)


def _binary(empty_is_missing: bool, rows: Ragged) -> Any:
    """Images and sounds are exported as the bytes of their files."""
    blobs = [None if empty_is_missing and not len(row) else row.tobytes() for row in rows.flat_rows()]
    return pa.array(blobs, pa.large_binary())


def _flat(values: Array) -> Any:
    if values.dtype.kind in "mM":
        unit = np.datetime_data(values.dtype)[0]
        values = values.astype(f"{values.dtype.kind}8[{unit if unit in ('ms', 'us', 'ns') else 's'}]", copy=False)
    return pa.array(values.reshape(-1))


def _dense(rows: Rows) -> Any:
    values = rows.to_dense()
    # Other readers of Parquet expect null, not NaN, for a missing value.
    if values.ndim == 1 and values.dtype.kind == "f":
        return pa.array(values, mask=np.isnan(values))
    column = _flat(values)
    for size in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _ragged(shape: Shape, rows: Ragged) -> Any:
    column = _flat(rows.values)
    for axis in reversed(range(len(shape))):
        lengths = np.repeat(rows.shapes[:, axis], rows.shapes[:, :axis].prod(axis=1))
        column = pa.LargeListArray.from_arrays(offsets_of(lengths), column)
    return column


def _sparse(rows: Csr) -> Any:
    parts = (rows.indices.astype(np.int32, copy=False), rows.data)
    lists = [pa.LargeListArray.from_arrays(rows.indptr.astype(np.int64, copy=False), pa.array(each)) for each in parts]
    return pa.StructArray.from_arrays(lists, ["indices", "values"])


FORMAT = ExportFormat(_obstacle, _write)
